"""What every format says about one layer's tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.checkpoint.config.scheme import Scheme
from quantdock.checkpoint.store.tensors import Header
from quantdock.errors import QuantdockError
from quantdock.weight import AFFINE, Weight

WORDS = (torch.int32, torch.uint32)
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class Geometry(NamedTuple):
    bits: int
    group_size: int  # at most in_features
    out_features: int
    in_features: int

    @property
    def groups(self) -> int:
        return -(-self.in_features // self.group_size)


@dataclass(frozen=True)
class StoredLayer:
    """One layer's tensors by suffix, with what the config states about it."""

    headers: Mapping[str, Header]
    load: Callable[[str], Tensor]
    bits: int | None
    group_size: int | None
    variant: str = ""  # GPTQ's zero-point convention, RotorQuant's rotation or EXL3's codebook
    scheme: Scheme | None = None

    def matrix(self, suffix: str) -> tuple[int, ...]:
        shape = self.headers[suffix].shape
        if len(shape) != 2 or 0 in shape:
            raise QuantdockError(f"{suffix} has shape {list(shape)}; expected a matrix")
        return shape

    def expect(self, suffix: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> None:
        header = self.headers[suffix]
        if header.dtype not in dtypes:
            raise QuantdockError(f"{suffix} is {header.dtype}; expected {dtypes[0]}")
        if header.shape != shape:
            raise QuantdockError(
                f"{suffix} has shape {list(header.shape)}, but the config and the other tensors "
                f"imply {list(shape)}"
            )

    def stated_group_size(self, in_features: int, groups: int) -> int:
        """The config's group size, or else the one that gives ``groups`` equal groups."""
        if self.group_size is not None:
            return in_features if self.group_size == -1 else min(self.group_size, in_features)
        if in_features % groups:
            raise QuantdockError(
                f"{groups} groups do not divide {in_features} inputs: state group_size in the "
                "config"
            )
        return in_features // groups

    def whole_group_size(self, in_features: int, groups: int) -> int:
        """The same, for a format that has no short last group."""
        if in_features % (size := self.stated_group_size(in_features, groups)):
            raise QuantdockError(f"its {in_features} inputs do not make whole groups of {size}")
        return size


@dataclass(frozen=True)
class Format:
    title: str
    required: tuple[str, ...]
    measure: Callable[[StoredLayer], Geometry]  # checks every shape and type
    read: Callable[[StoredLayer, Geometry], Weight]
    optional: tuple[str, ...] = ()
    # For a format that can stand beside others in one file: whether a layer's tensors are of it.
    recognises: Callable[[Mapping[str, Header]], bool] | None = None
    decoding: int = AFFINE
    check: Callable[[StoredLayer], None] = lambda _: None  # once ``measure`` has settled a scheme
    # Each input's group, where the file says.
    group_index: Callable[[StoredLayer, Geometry], Tensor | None] = lambda *_: None

    @property
    def suffixes(self) -> tuple[str, ...]:
        return self.required + self.optional


def checked_scales(scales: Tensor) -> Tensor:
    """Finite, contiguous, and in float16 whenever that loses nothing."""
    if not scales.isfinite().all():
        raise QuantdockError(
            "its scales hold NaN or infinity: the file is damaged or the quantizer diverged"
        )
    narrow = scales.half()
    return (narrow if torch.equal(narrow.to(scales.dtype), scales) else scales).contiguous()


def affine_refusals(weight: Weight, lowest_zero: int) -> list[str]:
    """Why a weight cannot be stored with zero points from ``lowest_zero`` to the highest code."""
    if weight.layout.has_floats:
        return ["it holds floats, which only compressed-tensors and dense can"]
    if weight.layout.is_exl3:
        return ["it holds EXL3's trellis codes, which only dense can"]
    if weight.zeros is None or weight.rotation is not None:
        return ["rotated codebook weights have no integer zero points"]
    reasons = []
    if weight.columns != weight.in_features:
        reasons.append("its groups are of uneven sizes")
    highest = (1 << weight.bits) - 1
    if int(weight.zeros.min()) < lowest_zero:
        reasons.append("it has zero points of 0, on which v1 readers disagree (gptq_v2 holds them)")
    if int(weight.zeros.max()) > highest:
        reasons.append(
            f"it has zero points of {highest + 1}, above the range of {weight.bits} bits"
        )
    return reasons
