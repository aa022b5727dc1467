"""What every format says about one layer's tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantdock.checkpoint.config.scheme import Scheme
from quantdock.checkpoint.store import damage
from quantdock.checkpoint.store.tensors import Header
from quantdock.errors import DamagedFile, QuantdockError
from quantdock.weight import AFFINE, FLOAT_NAMES, Weight, held_bits

WORDS = (torch.int32, torch.uint32)
FLOATS = (torch.float16, torch.bfloat16, torch.float32)

_NEGLIGIBLE = 1e-3  # a weight below this may stand for a pruned one


class Geometry(NamedTuple):
    bits: int
    group_size: int  # at most in_features
    out_features: int
    in_features: int

    @property
    def groups(self) -> int:
        return -(-self.in_features // self.group_size)

    def weight(self, codes: Tensor, scales: Tensor, **parts: Any) -> Weight:
        return Weight(self.bits, self.group_size, self.in_features, codes, scales, **parts)


@dataclass(frozen=True)
class StoredLayer:
    """One layer's tensors by suffix, with what the config states about it."""

    headers: Mapping[str, Header]
    load: Callable[[str], Tensor]
    scheme: Scheme
    variant: str = ""  # GPTQ's zero-point convention, or RotorQuant's rotation

    @property
    def group_size(self) -> int | None:
        return self.scheme.group_size or None

    def expect_bits(self, bits: int) -> None:
        if self.scheme.bits and self.scheme.bits != bits:
            raise QuantdockError(
                f"the config says {self.scheme.bits} bits, but the tensors' shapes say {bits}"
            )

    def one_of(self, suffixes: Sequence[str]) -> str:
        """Of the names that writers give one tensor, the usual ones first."""
        if len(found := [suffix for suffix in suffixes if suffix in self.headers]) == 1:
            return found[0]
        held = f"both {' and '.join(found)}" if found else f"no {' or '.join(suffixes[:2])}"
        raise QuantdockError(f"it has {held}")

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
    """All that a reader must know of one way to store a layer. Tensors go by their suffixes."""

    title: str
    required: tuple[str, ...]  # the codes come first
    measure: Callable[[StoredLayer], Geometry]  # checks every shape and type
    read: Callable[[StoredLayer, Geometry], Weight]
    optional: tuple[str, ...] = ()
    scales: tuple[str, ...] = ("scales",)  # those that multiply the codes
    decoding: int = AFFINE
    held_bits: Callable[[int], int] = held_bits
    width: Callable[[StoredLayer, Geometry], float] = lambda _, geometry: geometry.bits  # stored
    type_name: Callable[[StoredLayer], str] | None = None  # where that says more than a width
    # For a format that can stand beside others in one file: whether a layer's tensors are of it.
    recognises: Callable[[Mapping[str, Header]], bool] | None = None
    # The same, in a file whose config names no method.
    resembles: Callable[[Mapping[str, Header]], bool] = lambda _: False
    needs_config: bool = False
    check_model: Callable[[Mapping[str, Any]], None] = lambda _: None  # given its config.json
    check: Callable[[StoredLayer, Geometry], None] = lambda *_: None  # once a scheme is settled
    # Each input's group, where the file says.
    group_index: Callable[[StoredLayer, Geometry], Tensor | None] = lambda *_: None
    pads_to: int = 1  # both sizes, without recording the true ones
    keeps_token_rows: bool = False  # an embedding as it is, and not as a layer on one-hot tokens
    # Whether a layer is an embedding that stays packed, though its name lacks TOKEN_ROWS.
    has_token_rows: Callable[[Mapping[str, Header]], bool] = lambda _: False
    has_groups: bool = True
    describes_zero_points: bool = True

    @property
    def suffixes(self) -> tuple[str, ...]:
        return self.required + self.optional

    @property
    def has_floats(self) -> bool:
        return self.decoding in FLOAT_NAMES

    def check_scales(self, layer: StoredLayer, *, may_be_dead: bool) -> None:
        for suffix in (each for each in self.scales if each in layer.headers):
            damage.check_scales(suffix, layer.load(suffix), may_be_dead=may_be_dead)

    def read_checked(self, layer: StoredLayer, geometry: Geometry, *, may_be_dead: bool) -> Weight:
        """``read``, unless the values show damage. It loads each tensor more than once."""
        self.check_scales(layer, may_be_dead=may_be_dead)
        weight = self.read(layer, geometry)
        for suffix in (each for each, header in layer.headers.items() if len(header.shape) > 1):
            if (zeros := damage.zero_blocks(tensor := layer.load(suffix))) is None:
                continue
            is_integer_codes = suffix == self.required[0] and not self.has_floats
            if is_integer_codes and self._changes_weights(layer, geometry, weight, zeros):
                raise DamagedFile(f"its {suffix} has a range of zeros: {damage.WAY_OUT}")
            damage.check_zero_rows(suffix, tensor)
        return weight

    def _changes_weights(
        self, layer: StoredLayer, geometry: Geometry, weight: Weight, zeros: Tensor
    ) -> bool:
        """Whether these blocks of the codes decode to anything. Other bytes show where they go."""
        other = layer.load(codes := self.required[0]).clone(memory_format=torch.contiguous_format)
        damage.blocks(other)[zeros] = 0x7B  # changes every code, and is finite as a scale
        probe = replace(layer, load=lambda suffix: other if suffix == codes else layer.load(suffix))
        decoded = weight.decode()
        is_there = decoded != self.read(probe, geometry).decode()
        return bool((is_there & (decoded.abs() > _NEGLIGIBLE)).any())


def narrowed(scales: Tensor) -> Tensor:
    """Contiguous, and in float16 whenever that loses nothing."""
    narrow = scales.half()
    return (narrow if torch.equal(narrow.to(scales.dtype), scales) else scales).contiguous()


def affine_refusals(weight: Weight, lowest_zero: int) -> list[str]:
    """Why a weight cannot be stored with zero points from ``lowest_zero`` to the highest code."""
    if weight.offsets is not None:
        return ["it has real offsets, not integer zero points, which only dense can hold"]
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
