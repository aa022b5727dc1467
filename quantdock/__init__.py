"""Serve low-bit models correctly and fast. Only the names in ``__all__`` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantdock.errors import CheckpointWarning, QuantdockError

if TYPE_CHECKING:
    from quantdock.layers.loading import load_linear
    from quantdock.modeling import load_model

__version__ = "0.3.0"
__all__ = ["CheckpointWarning", "QuantdockError", "load_linear", "load_model"]

# Engines import this package in every process, so torch waits until it is needed.
_LAZY = {"load_linear": "quantdock.layers.loading", "load_model": "quantdock.modeling"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
