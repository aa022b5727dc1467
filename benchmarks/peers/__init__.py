"""Other projects' kernels and quantizers, for comparison."""
