"""Applies quantdock's dtype, attention and overflow plan to vLLM."""
