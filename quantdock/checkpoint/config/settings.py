"""Until its users import this from its new home."""

from quantdock.checkpoint.config.dialects.gptq import QUANT_METHODS

__all__ = ["QUANT_METHODS"]
