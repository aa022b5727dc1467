"""Applies quantdock's dtype, attention and overflow plan to vLLM."""

from vllm_plugin.planning.patches import install

__all__ = ["install"]
