"""Random packed weights, for testing a kernel."""

from quantdock.weight.synthetic import random_weight

__all__ = ["random_weight"]
