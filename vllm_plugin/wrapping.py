"""The one way in which the plugin patches vLLM."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, patch: Callable[..., Any]) -> None:
    """Route ``owner.name`` through ``patch``, which gets the original first. Safe to repeat."""
    original = getattr(owner, name)
    applied = getattr(original, "quantdock_patches", ())
    if patch in applied:
        return

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return patch(original, *args, **kwargs)

    patched.quantdock_patches = (*applied, patch)  # type: ignore[attr-defined]
    unbound = isinstance(inspect.getattr_static(owner, name), classmethod | staticmethod)
    setattr(owner, name, staticmethod(patched) if unbound else patched)
