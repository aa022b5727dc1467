"""A weight as the single buffer that ``native/layer.h`` describes, and back."""

import math
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantdock.errors import QuantdockError
from quantdock.kernels.cpu import fields
from quantdock.kernels.cpu.fields import FLOAT_TYPES
from quantdock.kernels.cpu.library import library
from quantdock.kernels.cpu.scales import MULTIPLES, NIBBLE_MULTIPLES, HeldScales
from quantdock.kernels.reference import pack_transform
from quantdock.weight import AFFINE, OFFSETS, SMALL_BLOCKS, TRELLIS, Layout, Weight
from quantdock.weight.packing import round_up
from quantdock.weight.rotation import TAPS

TILE, BLOCK = 16, 32
_CACHE_LINE = 64
_HEADER_BYTES = 192


def streamed_bytes(size: int) -> Tensor:
    """Memory for what every token reads from end to end."""
    buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
    library().call("prefer_huge_pages", buffer.data_ptr(), size)
    return buffer


class Sections(NamedTuple):
    """The header's fields after the layout. From the second to the seventh are offsets."""

    scale_type: int
    codes: int
    scales: int
    levels: int
    supers: int
    gather: int
    factors: int
    rows: int
    scale_span: int
    has_zeros: int
    super_start: int
    super_shift: int

    @classmethod
    def of(cls, buffer: Tensor) -> "Sections":
        header = buffer[:_HEADER_BYTES].view(torch.int64).tolist()
        return cls(*header[len(Layout._fields) :][: len(cls._fields)])


def buffer_without_codes(weight: Weight, rows: int, scales: HeldScales, levels: Tensor) -> Tensor:
    """``scales`` and ``levels`` are in the order of their sections."""
    layout, (gather, factors, first) = weight.layout, pack_transform(weight)
    factors = _as_bands(factors, first) if layout.rotation == SMALL_BLOCKS else factors
    sections = [scales.numbers, levels, scales.supers, gather.int(), factors.float()]
    code_bytes = int(rows * round_up(layout.columns, BLOCK) // 8 * layout.width)
    sizes = [_HEADER_BYTES, code_bytes, *(part.nbytes for part in sections)]
    *offsets, total = accumulate(round_up(size, _CACHE_LINE) for size in sizes)
    buffer = streamed_bytes(total)
    buffer[:_HEADER_BYTES] = buffer[offsets[1] :] = 0
    span = layout.columns if layout.decoding == TRELLIS else layout.group_size
    groups = span, layout.decoding == AFFINE and len(levels) > 0
    super_blocks = scales.super_start, scales.super_shift
    values = [*layout, scales.type, *offsets, rows, *groups, *super_blocks]
    header = torch.tensor(values, device="cpu")
    for offset, part in zip([0, *offsets[1:]], [header, *sections], strict=True):
        buffer[offset : offset + part.nbytes].view(part.dtype).copy_(part.flatten())
    return buffer


def pack_layer(weight: Weight) -> Tensor:
    layout, scales = weight.layout, HeldScales.of(weight)
    scales = scales._replace(numbers=_to_tiles(scales.numbers), supers=_to_tiles(scales.supers))
    rows, columns = _padded_shape(layout)
    buffer = buffer_without_codes(weight, rows, scales, _levels(weight))
    codes = weight.codes.to("cpu", torch.uint8)
    if codes.shape != (rows, columns):
        codes = pad(codes, (0, columns - layout.columns, 0, rows - layout.out_features))
    codes = _in_nibbles(codes, layout).contiguous()
    library().call("pack", buffer.data_ptr(), len(buffer), codes.data_ptr(), *codes.shape)
    return buffer


def unpack_layer(buffer: Tensor, layout: Layout) -> dict[str, Tensor]:
    rows, columns = _padded_shape(layout)
    codes = buffer.new_empty(rows, columns)
    library().call("unpack", *fields.array(buffer, torch.uint8), codes.data_ptr(), rows, columns)
    sections = Sections.of(buffer)
    found = _unpack_scales(buffer, sections, layout).as_fields()
    if sections.has_zeros:
        stored = buffer[sections.levels :].view(_zero_type(layout))
        found["zeros"] = _from_tiles(stored, layout.out_features, layout.groups).short()
    elif layout.decoding == AFFINE:
        found["zeros"] = torch.full_like(found["scales"], 1 << layout.bits - 1, dtype=torch.int16)
    return found | {"codes": _in_nibbles(codes, layout)[: layout.out_features, : layout.columns]}


def _unpack_scales(buffer: Tensor, sections: Sections, layout: Layout) -> HeldScales:
    rows = layout.out_features
    kind, start, shift = sections.scale_type, sections.super_start, sections.super_shift
    groups, terms = 1 if layout.has_trellis else layout.groups, 1 + (layout.decoding == OFFSETS)
    super_blocks = ((groups - 1 + start) >> shift) + 1 if kind >= MULTIPLES else 0
    dtype = list(FLOAT_TYPES)[kind] if kind < len(FLOAT_TYPES) else torch.uint8
    stored = buffer[sections.scales :].view(dtype)
    numbers = _from_tiles(stored, rows, groups, 1 if kind == NIBBLE_MULTIPLES else terms)
    supers = _from_tiles(buffer[sections.supers :].view(torch.float16), rows, super_blocks, terms)
    return HeldScales(kind, numbers, supers, start, shift)


def _levels(weight: Weight) -> Tensor:
    """The zero points or the integer codebook, unless the layout implies them."""
    if weight.zeros is not None and not weight.needs_no_zeros:
        return _to_tiles(weight.zeros.to(_zero_type(weight.layout)))
    if weight.codebook is None or weight.layout.has_floats:
        return weight.codes.new_empty(0)
    levels = weight.codebook.to(torch.int8)
    if not torch.equal(levels, weight.codebook):
        raise QuantdockError(f"a codebook's levels must fit in an int8: {weight.codebook.tolist()}")
    return levels


def _in_nibbles(codes: Tensor, layout: Layout) -> Tensor:
    """And back. A trellis needs eight neighbours in a word's eight nibbles, at two bits too."""
    if (layout.decoding, layout.bits) != (TRELLIS, 2):
        return codes
    return codes.unflatten(1, (-1, 2, 2, 4)).transpose(2, 3).flatten(1)


def _padded_shape(layout: Layout) -> tuple[int, int]:
    return round_up(layout.out_features, TILE), round_up(layout.columns, BLOCK)


def _zero_type(layout: Layout) -> torch.dtype:
    return torch.int16 if layout.bits == 8 else torch.uint8


def _to_tiles(values: Tensor) -> Tensor:
    """[N, ...] to [tiles, ..., 16]."""
    padding = values.new_zeros(-len(values) % TILE, *values.shape[1:])
    return torch.cat([values, padding]).unflatten(0, (-1, TILE)).movedim(1, -1)


def _from_tiles(values: Tensor, rows: int, *shape: int) -> Tensor:
    """A copy, [rows, *shape], of the tiles with which ``values`` begins."""
    tiled = -(-rows // TILE), *shape, TILE
    return values[: math.prod(tiled)].view(tiled).movedim(-1, 1).flatten(0, 1)[:rows].clone()


def _as_bands(taps: Tensor, first: Tensor) -> Tensor:
    columns = torch.arange(len(first), device=first.device)
    band = (first - columns)[:, None] + torch.arange(TAPS - 1, 2 * TAPS - 1, device=first.device)
    return taps.new_zeros(len(first), 2 * TAPS - 1).scatter_(1, band, taps).T
