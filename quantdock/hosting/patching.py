"""Changes to an engine that has no hook for them, as rows of a table that can be checked.

A patch whose target has moved or changed is left out, which turns off only what needs it.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from quantdock.errors import QuantdockError

Original = Callable[..., Any]  # what a replacement stands in front of


@dataclass(frozen=True)
class Patch:
    target: str  # module:attribute
    replacement: Callable[..., Any]  # is called with the original first
    features: tuple[str, ...]  # what stops working without it, in a user's words
    reason: str
    parameters: tuple[str, ...] = ()  # of the target, that the replacement relies on
    # If the replacement redoes the target's work: whether the target, given, still does the same.
    agrees: Callable[[Original], bool] | None = None

    def probe(self) -> str | None:
        """How the target differs from what we expect, or None if it does not."""
        if (difference := probe(self.target, self.parameters)) or self.agrees is None:
            return difference
        with contextlib.suppress(Exception):
            if self.agrees(getattr(*locate(self.target))):
                return None
        return f"has changed what {self.target} does"

    def apply(self) -> None:
        wrap(*locate(self.target), self.replacement)


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Safe to repeat."""
    original = getattr(owner, name)
    applied = getattr(original, "quantdock_patches", ())
    if replacement in applied:
        return

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    patched.quantdock_patches = (*applied, replacement)  # type: ignore[attr-defined]
    unbound = isinstance(inspect.getattr_static(owner, name), classmethod | staticmethod)
    setattr(owner, name, staticmethod(patched) if unbound else patched)


def locate(target: str) -> tuple[Any, str]:
    """The module or class that holds ``module:attribute``, and its name there."""
    module, _, path = target.partition(":")
    *parents, name = path.split(".")
    return functools.reduce(getattr, parents, import_module(module)), name


def probe(target: str, parameters: Iterable[str] = ()) -> str | None:
    try:
        found = getattr(*locate(target))
    except (ImportError, AttributeError):
        return f"has no {target}"
    for parameter in parameters:
        if not callable(found) or parameter not in inspect.signature(found).parameters:
            return f"has no parameter {parameter} in {target}"
    return None


@dataclass
class Features:
    """Which features this process has lost, and why."""

    engine: str
    versions: str  # that we support
    lost: dict[str, str] = field(default_factory=dict)

    def lose(self, features: Iterable[str], difference: str) -> None:
        for feature in features:
            self.lost.setdefault(feature, difference)

    def refusal(self, feature: str) -> str | None:
        if (difference := self.lost.get(feature)) is None:
            return None
        return (
            f"{feature} is off, because this {self.engine} {difference}: "
            f"quantdock supports {self.engine} {self.versions}"
        )

    def require(self, feature: str) -> None:
        if refusal := self.refusal(feature):
            raise QuantdockError(refusal)
