"""Reaching TGI's Python server, which may not be installed, without importing it early."""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

PACKAGE = "text_generation_server"


def tgi_module(name: str) -> Any:
    return import_module(f"{PACKAGE}.{name}")


def named_arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name, however TGI passed them."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments
