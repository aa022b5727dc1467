"""Less time between the kernels of a step."""
