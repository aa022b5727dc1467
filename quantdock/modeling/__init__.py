"""Transformers models on packed weights. Importing this changes nothing for other models."""

from quantdock.modeling.loader import load_model

__all__ = ["load_model"]
