"""The GPU kernel's weight layout, and its inverse. csrc/decoders reads it.

A tile is 16 rows by 128 columns, in eight steps of 16 columns. In each step a lane of a warp owns
the eight codes of its tensor-core A fragment, and keeps them in the eight nibbles of a word:

- 4 bits: one word a step. 8 bits: eight words of low nibbles, then eight of high ones.
- 2 bits: two steps share a word, in the low and the high halves of its nibbles.
- 3 bits: three steps take a word each, and a fourth takes the top bit of each of their nibbles.
- 5 and 6 bits: eight words of low nibbles, then the high bits. Those of a byte's two codes lie in
  the same byte of a later word, by step and then by nibble.

Scales and zero points lie apart: for each group of each tile, 16 scales, then 16 zero points
unless its format has none, or 16 offsets. byte_scales.py and factors.py describe two smaller
forms. A trellis has none, and its own order of codes: see trellis.cuh and exl3.cuh.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantdock.weight import (
    AFFINE,
    EXL3_AND_A_HALF,
    EXL3_HASHES,
    INTEGER_LEVELS,
    MXFP4,
    NVFP4,
    OFFSETS,
    TRELLIS,
    WIDE_LEVELS,
    Layout,
    Weight,
)
from quantdock.weight.floats import MXFP4_GROUP

TILE_ROWS, TILE_COLUMNS, STEP_COLUMNS = 16, 128, 16
_CODES_AT_ONCE = 1 << 25  # bounds the scratch memory


class Encoding(NamedTuple):
    """All that decoding a tile depends on."""

    bits: int
    decoding: int
    group: int  # columns under one stored scale
    scale_type: torch.dtype
    symmetric: int = 0
    factor_bits: int = 0  # see factors.py

    @classmethod
    def of(cls, layout: Layout, scale_type: torch.dtype, *storage: int) -> "Encoding":
        return cls(layout.bits, layout.decoding, stored_group(layout), scale_type, *storage)

    @property
    def fields(self) -> int:
        """The real numbers of a group."""
        return 1 + (self.decoding == OFFSETS)

    @property
    def is_fp4(self) -> bool:
        return self.decoding in (NVFP4, MXFP4)

    @property
    def has_groups(self) -> bool:
        return self.decoding != TRELLIS and self.decoding not in EXL3_HASHES

    @property
    def zero_type(self) -> torch.dtype:
        return torch.int16 if self.bits == 8 else torch.uint8

    @property
    def code_bytes(self) -> int:
        half_bits = 2 * self.bits + (self.decoding == EXL3_AND_A_HALF)
        return TILE_ROWS * TILE_COLUMNS * half_bits // 16

    @property
    def group_bytes(self) -> int:
        if not self.has_groups:
            return 0
        groups = TILE_COLUMNS // self.group
        if self.factor_bits:
            return TILE_ROWS * self.fields * (groups * self.factor_bits // 8 + 2)
        scale_bytes = 1 if self.is_fp4 else self.scale_type.itemsize
        zero_bytes = self.zero_type.itemsize * (self.decoding == AFFINE and not self.symmetric)
        return groups * TILE_ROWS * (self.fields * scale_bytes + zero_bytes)


def stored_group(layout: Layout) -> int:
    """Groups that do not lie within one tile are stored as repeated narrower ones."""
    widest = MXFP4_GROUP if layout.decoding in (NVFP4, MXFP4) else TILE_COLUMNS
    is_whole = layout.has_trellis or layout.group_size >= layout.columns
    return widest if is_whole else math.gcd(layout.group_size, widest)


def stored_sources(layout: Layout, device: torch.device) -> Tensor:
    """The weight's group for each stored one of a row of tiles."""
    columns = tile_counts(layout)[1] * TILE_COLUMNS
    starts = torch.arange(0, columns, stored_group(layout), device=device)
    return starts.clamp(max=layout.columns - 1) // layout.group_size


def tile_counts(layout: Layout) -> tuple[int, int]:
    return -(-layout.out_features // TILE_ROWS), -(-layout.columns // TILE_COLUMNS)


def _fragment_order(layout: Layout) -> tuple[int, ...]:
    """From (tile row, upper rows, lane / 4, tile column, step, upper columns, lane % 4, odd).

    To (tile row, tile column, lane / 4, lane % 4, step, nibble). Masks take pairs from a
    word's two halves, and the byte permutes of integer levels take them from neighbouring nibbles.
    A trellis's columns are (stream, place, lane % 4, odd), and its words are its places.
    """
    if layout.decoding == TRELLIS:
        return 0, 3, 2, 6, 5, 4, 7, 1
    has_levels = layout.decoding in (INTEGER_LEVELS, WIDE_LEVELS)
    return (0, 3, 2, 6, 4, *((5, 1, 7) if has_levels else (7, 5, 1)))


def _tile_axes(layout: Layout) -> tuple[int, ...]:
    within = (2, 8) if layout.decoding == TRELLIS else (8, 2)
    return -1, 2, 8, tile_counts(layout)[1], *within, 4, 2


def in_loads(lanes: Tensor, bits: int) -> Tensor:
    """From [tiles, 32 lanes, bytes], so that a warp's widest loads are contiguous."""
    return lanes.unflatten(-1, (-1, 8 if bits % 2 else 16)).transpose(1, 2)


def from_loads(packed: Tensor, bits: int) -> Tensor:
    loads = packed.view(packed.shape[:2].numel(), -1, 32, 8 if bits % 2 else 16)
    return loads.transpose(1, 2).flatten(2)


def _fold(steps: Tensor, bits: int) -> Tensor:
    """Codes [..., 8 steps, 8] to nibbles [..., 2 * bits words, 8]."""
    if bits == 2:
        return steps[..., 0::2, :] | steps[..., 1::2, :] << 2
    if bits == 3:
        fours = steps.unflatten(-2, (2, 4))
        words = [fours[..., i, :] | (fours[..., 3, :] >> i & 1) << 3 for i in range(3)]
        return torch.stack(words, -2).flatten(-3, -2)
    if bits in (5, 6):
        # [..., later word, its low or high nibbles, step, byte, which of its codes]
        high = (steps >> 4).unflatten(-1, (4, 2)).unflatten(-3, (-1, 2, 2 // (bits - 4)))
        joined = (high << _high_places(steps, bits)).sum((-3, -1), dtype=torch.uint8)
        return torch.cat([steps & 15, joined.transpose(-1, -2).flatten(-2)], -2)
    return torch.cat([steps & 15, steps >> 4], -2) if bits == 8 else steps


def _high_places(like: Tensor, bits: int) -> Tensor:
    """[step, 1, nibble]: where the high bits of a byte's two codes lie in a nibble."""
    return torch.arange(0, 4, bits - 4, dtype=torch.uint8, device=like.device).view(-1, 1, 2)


def _unfold(words: Tensor, bits: int) -> Tensor:
    if bits == 2:
        return torch.stack([words & 3, words >> 2], -2).flatten(-3, -2)
    if bits == 3:
        threes = words.unflatten(-2, (2, 3))
        low, middle, high = (threes >> 3).split(1, -2)
        return torch.cat([threes & 7, low | middle << 1 | high << 2], -2).flatten(-3, -2)
    if bits in (5, 6):
        joined = words[..., 8:, :].unflatten(-1, (4, 2)).transpose(-1, -2)[..., None, :, None]
        high = joined >> _high_places(words, bits) & (1 << bits - 4) - 1
        return words[..., :8, :] | high.reshape(*words.shape[:-2], 8, 8) << 4
    return words[..., :8, :] | words[..., 8:, :] << 4 if bits == 8 else words


def padded_codes(codes: Tensor, bits: int) -> Tensor:
    """To whole tiles' width, with the code that is nearest to zero in most formats."""
    return pad(codes, (0, -codes.shape[1] % TILE_COLUMNS), value=1 << (bits - 1))


def pack_codes(weight: Weight) -> Tensor:
    """uint8 [tile rows, tile columns, code_bytes]."""
    layout, bits = weight.layout, weight.bits
    rows, units = tile_counts(layout)
    packed = weight.codes.new_empty(rows, units, TILE_ROWS * TILE_COLUMNS * bits // 8)
    step = max(1, _CODES_AT_ONCE // (units * TILE_COLUMNS * TILE_ROWS))
    for target, codes in zip(packed.split(step), weight.codes.split(step * TILE_ROWS), strict=True):
        codes = pad(padded_codes(codes, bits), (0, 0, 0, -len(codes) % TILE_ROWS))
        parts = codes.reshape(_tile_axes(layout))
        steps = parts.permute(_fragment_order(layout)).reshape(-1, 32, 8, 8)
        nibbles = _fold(steps, bits)
        lanes = (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).flatten(-2)
        target.copy_(in_loads(lanes, bits).reshape(target.shape))
    return packed


def pack_dense(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and groups of a 16-bit matrix: each step is its fragments, and every scale is one."""
    outputs, inputs = matrix.shape
    padded = pad(matrix, (0, -inputs % TILE_COLUMNS, 0, -outputs % TILE_ROWS))
    parts = padded.reshape(len(padded) // TILE_ROWS, 2, 8, -1, 8, 2, 4, 2)
    codes = parts.permute(0, 3, 4, 2, 6, 5, 1, 7).flatten(2).contiguous().view(torch.uint8)
    scales = matrix.new_ones(*codes.shape[:2], TILE_ROWS, dtype=torch.float16)
    return codes, pad(scales.view(torch.uint8), (0, TILE_ROWS))


def unpack_codes(packed: Tensor, layout: Layout) -> Tensor:
    rows, units = tile_counts(layout)
    lanes = from_loads(packed, layout.bits).unflatten(-1, (-1, 4))
    steps = _unfold(torch.stack([lanes & 15, lanes >> 4], -1).flatten(-2), layout.bits)
    order, axes = _fragment_order(layout), _tile_axes(layout)
    parts = steps.reshape([axes[i] for i in order]).permute([order.index(i) for i in range(8)])
    codes = parts.reshape(rows * TILE_ROWS, units * TILE_COLUMNS)
    return codes[: layout.out_features, : layout.columns].contiguous()


def pack_groups(weight: Weight, encoding: Encoding) -> Tensor:
    """uint8 [tile rows, tile columns, group_bytes]. A lane's rows, r and r + 8, are neighbours."""
    rows, units = tile_counts(weight.layout)
    sources = stored_sources(weight.layout, weight.codes.device)

    def arrange(values: Tensor) -> Tensor:
        values = pad(values[:, sources], (0, 0, 0, -len(values) % TILE_ROWS))
        return values.reshape(rows, 2, 8, -1).permute(0, 3, 2, 1).flatten().view(torch.uint8)

    fields = [weight.scales.to(encoding.scale_type)]
    if weight.offsets is not None:
        fields.append(weight.offsets.to(encoding.scale_type))
    elif weight.zeros is not None and not encoding.symmetric:
        fields.append(weight.zeros.to(encoding.zero_type))
    groups = [arrange(field).view(rows, len(sources), -1) for field in fields]
    return torch.cat(groups, -1).view(rows, units, -1)


def unpack_groups(packed: Tensor, layout: Layout, encoding: Encoding) -> dict[str, Tensor]:
    """The fields of a ``Weight`` that are stored."""
    starts = torch.arange(0, layout.columns, layout.group_size, device=packed.device)
    groups = packed.view(len(packed), -1, encoding.group_bytes * encoding.group // TILE_COLUMNS)
    groups, scale_type = groups[:, starts // encoding.group], encoding.scale_type

    def restore(field: Tensor, dtype: torch.dtype) -> Tensor:
        values = field.flatten().view(dtype).view(len(packed), -1, 8, 2).permute(0, 3, 2, 1)
        return values.reshape(-1, len(starts))[: layout.out_features].contiguous()

    scales, rest = groups.tensor_split([TILE_ROWS * scale_type.itemsize], 2)
    found = {"scales": restore(scales, scale_type)}
    if layout.decoding == OFFSETS:
        found["offsets"] = restore(rest, scale_type)
    elif rest.numel():
        found["zeros"] = restore(rest, encoding.zero_type).short()
    return found
