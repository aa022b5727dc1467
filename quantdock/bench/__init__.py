"""Measuring this machine: what `quantdock bench` and the benchmarks share."""
