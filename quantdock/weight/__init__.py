"""The one in-memory weight that every format is read into and every kernel is packed from.

Shapes throughout the project: M tokens, N outputs, K columns of codes, G groups. Matrices are
[N, K], like ``nn.Linear.weight``. A layer computes::

    y = rotation(gather(x)) @ decode(codes).T

Codes take a byte each here, so a ``Weight`` lives only between a file and a kernel.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.weight.rotation import Rotation

NO_ROTATION, BUTTERFLY, SMALL_BLOCKS = range(3)

# Gaussian Lloyd-Max levels moved to odd integers, which int8, fp16 and bf16 all hold exactly.
_POSITIVE_LEVELS = {2: (5, 17), 3: (3, 9, 17, 27), 4: (3, 9, 15, 21, 29, 37, 47, 63)}
MAX_LEVEL = 63


def gaussian_codebook(bits: int) -> Tensor:
    positive = _POSITIVE_LEVELS[bits]
    levels = [-level for level in reversed(positive)] + list(positive)
    return torch.tensor(levels, dtype=torch.int8, device="cpu")


class Layout(NamedTuple):
    """A weight without its numbers. All integers, so that it can pass through an operator."""

    bits: int
    group_size: int
    out_features: int
    in_features: int
    columns: int  # K: more than in_features where a gather pads
    has_codebook: int
    has_gather: int
    rotation: int  # NO_ROTATION, BUTTERFLY or SMALL_BLOCKS


def gather_inputs(x: Tensor, gather: Tensor) -> Tensor:
    """Index the last axis, where -1 stands for a zero."""
    return torch.nn.functional.pad(x, (0, 1))[..., gather]


@dataclass(frozen=True, eq=False)
class Weight:
    """A code decodes to ``(code - zero) * scale`` or ``codebook[code] * scale`` of its group."""

    bits: int
    group_size: int  # at most K; the last group may be short
    in_features: int
    codes: Tensor  # uint8 [N, K]
    scales: Tensor  # [N, G]; float16 unless the file's values need bfloat16 or float32
    zeros: Tensor | None = None  # int16 [N, G]: true zero points, 0 to 2**bits inclusive
    codebook: Tensor | None = None  # int8 [2**bits]: ascending, symmetric, odd, within MAX_LEVEL
    gather: Tensor | None = None  # int32 [K]: the input that each column reads; -1 reads zero
    rotation: Rotation | None = None  # shares group_size

    @property
    def out_features(self) -> int:
        return self.codes.shape[0]

    @property
    def columns(self) -> int:
        return self.codes.shape[1]

    @property
    def layout(self) -> Layout:
        rotation = NO_ROTATION
        if self.rotation is not None:
            rotation = BUTTERFLY if self.rotation.kind == "butterfly" else SMALL_BLOCKS
        return Layout(
            self.bits,
            self.group_size,
            self.out_features,
            self.in_features,
            self.columns,
            int(self.codebook is not None),
            int(self.gather is not None),
            rotation,
        )

    def decode(self) -> Tensor:
        """The float32 [N, K] matrix that multiplies the transformed input."""
        codes = self.codes
        if short := -self.columns % self.group_size:
            codes = torch.nn.functional.pad(codes, (0, short))
        codes = codes.unflatten(1, (-1, self.group_size))
        if self.codebook is not None:
            levels = self.codebook.float()[codes.int()]
        else:
            assert self.zeros is not None
            levels = codes.float().sub_(self.zeros[..., None])
        return levels.mul_(self.scales[..., None]).flatten(1)[:, : self.columns]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The equivalent dense [N, in_features] weight, rounded once."""
        dense = self.decode()
        if self.rotation is not None:
            dense = self.rotation.to_input_basis(dense)
        if self.gather is not None:
            dense = dense[:, self.column_of_input()]
        return dense.to(dtype).contiguous()

    def column_of_input(self) -> Tensor:
        """The inverse of ``gather``, int64 [in_features]."""
        if self.gather is None:
            return torch.arange(self.in_features, device=self.codes.device)
        return self.gather.argsort()[self.columns - self.in_features :]

    def to(self, device: torch.device | str) -> Weight:
        names = ("codes", "scales", "zeros", "codebook", "gather", "rotation")
        present = {name: part for name in names if (part := getattr(self, name)) is not None}
        return replace(self, **{name: part.to(device) for name, part in present.items()})
