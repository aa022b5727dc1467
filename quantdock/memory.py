"""Amounts of memory: as people write them, and as much as this process may still take."""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import psutil
from pydantic import BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError

from quantdock.errors import QuantdockError

if TYPE_CHECKING:
    import torch

MOUNT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, for cgroup v2 and v1: the limit, the use, and the part of it that is only cache.
_NAMES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _plain_size(size: Any) -> Any:
    """pydantic reads as much of a size as it understands, which makes 1 of 1,5GB."""
    if not isinstance(size, str):
        return size
    size = re.sub(r"(?<=\d)[,_](?=\d{3}(\D|$))", "", size.strip())
    if not re.fullmatch(r"(?i)\d*\.?\d+\s*([kmgt]i?b?|b)?", size):
        raise ValueError("should be a size such as 75MB, 4.5GB or 8GiB")
    return re.sub(r"(?i)(?<=[kmgti])$", "b", size)


Size = Annotated[ByteSize, BeforeValidator(_plain_size), Field(gt=0)]


def size_text(count: float) -> str:
    """In decimal units, as the hub shows them."""
    power = min(4, max(1, int(math.log10(max(1, count))) // 3))
    return f"{count / 1000**power:,.{1 + (power > 2)}f} {' kMGT'[power]}B"


def parse_size(size: object, setting: str) -> int:
    try:
        return int(TypeAdapter(Size).validate_python(size))
    except ValidationError:
        raise QuantdockError(f"{setting} is {size!r}, not a size such as 4.5GB or 8GiB") from None


def free_bytes(device: torch.device) -> int:
    import torch

    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_host_bytes()


def free_host_bytes() -> int:
    """psutil alone would give the machine's, and not a container's."""
    return max(0, min([psutil.virtual_memory().available, *_room_under_each_limit()]))


def release_freed_memory() -> None:
    """glibc keeps the holes that decoding and gradients leave, which add up block by block."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _room_under_each_limit() -> Iterator[int]:
    """Any group above ours can limit us too."""
    lines = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []
    for _, controller, group in (line.split(":", 2) for line in lines):
        if controller not in _NAMES:
            continue
        limit, use, cache = _NAMES[controller]
        own = Path(group.lstrip("/"))
        for folder in (MOUNT / controller / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # no such group here, or the limit is "max"
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield room + int(counts.get(cache, 0))
