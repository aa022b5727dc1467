"""Compiling and launching, for every CUDA kernel."""
