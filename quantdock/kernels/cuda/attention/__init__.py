"""Attention over a low-bit KV cache. csrc/attention has the kernels."""
