"""vLLM's layers on our kernels."""
