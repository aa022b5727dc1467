"""Typed access to a file's metadata, which remembers the keys that nobody has asked for."""

import math
import reprlib
from typing import Any

import numpy as np

from quantdock.checkpoint.store.gguf.header import Contents
from quantdock.errors import QuantdockError

REQUIRED: Any = object()
_LARGEST_COUNT = 1 << 31


class Metadata:
    """Of the keys that begin with ``prefix``. A default stands for a key that is absent."""

    def __init__(self, contents: Contents, prefix: str) -> None:
        self.tensors, self._prefix = contents.tensors, f"{prefix}."
        own = (key for key in contents.metadata if key.startswith(self._prefix))
        self._values = {key.removeprefix(self._prefix): contents.metadata[key] for key in own}
        self._asked: set[str] = set()

    def count(self, key: str, default: Any = REQUIRED) -> Any:
        """Above zero if it is required. Otherwise, zero also gives the default."""
        value, least = self._get(key, int, default), int(default is REQUIRED)
        if key in self._values and not least <= value < _LARGEST_COUNT:
            raise self.invalid(key)
        return value or default

    def index(self, key: str, size: int, default: int = -1) -> int | None:
        """Converters write a number out of range for none."""
        value = self._get(key, int, default)
        return value if 0 <= value < size else None

    def real(self, key: str, default: Any = REQUIRED) -> Any:
        """In the fewest digits that give the same float32: 1e-05 again."""
        value = self._get(key, int | float, default)
        if key in self._values and not (math.isfinite(value) and abs(value) < 1e38):
            raise self.invalid(key)
        return float(str(np.float32(value))) if key in self._values else value

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, int, default))

    def text(self, key: str, default: Any = REQUIRED) -> Any:
        return self._get(key, str, default)

    def texts(self, key: str, default: Any = REQUIRED) -> Any:
        return self._get(key, list, default)

    def numbers(self, key: str, length: int, default: Any = REQUIRED) -> Any:
        values = self._get(key, np.ndarray, default)
        if key in self._values and len(values) != length:
            raise QuantdockError(f"{self._prefix}{key} has {len(values)} numbers, not {length}")
        return values.tolist() if key in self._values else values

    def has_tensor(self, name: str) -> bool:
        """In any block."""
        return any(each.endswith(f".{name}") or each == name for each in self.tensors)

    def unasked(self) -> list[str]:
        """Without those that say zero or nothing."""
        others = (key for key in self._values if key not in self._asked)
        return [self._prefix + key for key in others if np.any(self._values[key])]

    def ignore(self, *keys: str) -> None:
        self._asked.update(keys)

    def invalid(self, key: str) -> QuantdockError:
        value = self._values[key]
        shown = reprlib.repr(value[:8].tolist() if isinstance(value, np.ndarray) else value)
        return QuantdockError(f"{self._prefix}{key} is {shown}, which is not supported")

    def _get(self, key: str, kind: Any, default: Any) -> Any:
        self._asked.add(key)
        if key not in self._values:
            if default is REQUIRED:
                raise QuantdockError(f"its metadata lacks {self._prefix}{key}")
            return default
        if not isinstance(self._values[key], kind):
            raise self.invalid(key)
        return self._values[key]
