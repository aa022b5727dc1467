"""Who serves a model: quantdock, or vLLM alone."""
