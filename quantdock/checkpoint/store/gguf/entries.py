"""Tensors that are read on demand, and the ways to move their numbers without changing any."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantdock.checkpoint.store.gguf.header import StoredTensor
from quantdock.errors import DamagedFile, QuantdockError, UnsupportedFormat
from quantdock.weight import blocks, grids

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True, eq=False)
class Entry:
    """Blocks never cross rows, so rows move as bytes."""

    stored: StoredTensor  # that it comes from
    kind: str
    shape: tuple[int, ...]  # in weights
    load: Callable[[], Tensor]  # floats, or the bytes of blocks along the last axis
    inputs: Tensor | None = None  # of blocks: the stored column of each input
    halves: tuple[Entry, ...] = ()  # whose rows take turns in it

    @classmethod
    def of(cls, stored: StoredTensor) -> Entry:
        if not any(stored.kind in each for each in (FLOATS, blocks.TYPES, grids.TYPES)):
            raise UnsupportedFormat(
                f"{stored.name} has the type {stored.kind}, which is not read: take another file"
            )
        return cls(stored, stored.kind, stored.shape, lambda: _read(stored))

    @property
    def is_packed(self) -> bool:
        return self.kind not in FLOATS

    def expect(self, *shape: int) -> Entry:
        if shape != self.shape:
            raise QuantdockError(
                f"{self.stored.name} is {list(self.shape)}, but the metadata implies {list(shape)}"
            )
        return self

    def changed(self, change: Callable[[Tensor], Tensor], *shape: int) -> Entry:
        """Decoded first, if it is packed."""
        dense = self.decoded()
        return replace(dense, shape=shape or self.shape, load=lambda: change(dense.load()))

    def decoded(self) -> Entry:
        def decode() -> Tensor:
            data = self.load()
            weight = grids.from_any_blocks(self.kind, data.view(-1, data.shape[-1]))
            return weight.decode().reshape(self.shape)

        return replace(self, kind="F32", load=decode) if self.is_packed else self

    def with_rows(self, order: Tensor) -> Entry:
        return replace(self, load=lambda: self.load()[order])

    def with_inputs(self, order: Tensor) -> Entry:
        if self.is_packed:
            return replace(self, inputs=order)
        return self.changed(lambda matrix: matrix[:, order])

    def experts(self) -> list[Entry]:
        """Of a stack as it is stored, or of two interleaved. Each reads only its own bytes."""
        if self.halves:
            pairs = zip(*(half.experts() for half in self.halves), strict=True)
            return [first.interleaved(second, 0) for first, second in pairs]
        whole, size = self.stored, self.stored.nbytes // self.shape[0]
        places = range(whole.offset, whole.offset + whole.nbytes, size)
        return [Entry.of(whole._replace(shape=whole.shape[1:], offset=each)) for each in places]

    def interleaved(self, other: Entry, axis: int) -> Entry:
        if other.expect(*self.shape).kind != self.kind:
            raise UnsupportedFormat(
                f"{self.stored.name} is {self.kind} and {other.stored.name} is {other.kind}, but "
                "this model holds them as one layer: take another file"
            )

        def load() -> Tensor:
            return torch.stack([self.load(), other.load()], axis + 1).flatten(axis, axis + 1)

        shape = tuple(size * (2 if i == axis else 1) for i, size in enumerate(self.shape))
        return replace(self, shape=shape, load=load, halves=(self, other))


def _read(stored: StoredTensor) -> Tensor:
    """Not mapped, because mapped pages would count as memory."""
    shape = *stored.shape[:-1], stored.row_bytes
    data = torch.empty(math.prod(shape), dtype=torch.uint8, device="cpu")
    try:
        with stored.path.open("rb") as file:
            file.seek(stored.offset)
            count = file.readinto(data.numpy().data)
    except OSError as error:
        raise QuantdockError(f"{stored.path}: {error.strerror}") from error
    if count < len(data):
        raise DamagedFile(f"{stored.path} ends inside {stored.name}: copy the file again")
    return data.view(shape).view(FLOATS.get(stored.kind, torch.uint8))
