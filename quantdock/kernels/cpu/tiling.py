"""A weight as the single buffer that ``native/layer.h`` describes, and back."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantdock.kernels.cpu import fields
from quantdock.kernels.cpu.fields import FLOAT_TYPES
from quantdock.kernels.cpu.library import library
from quantdock.weight import TRELLIS, Layout, Weight
from quantdock.weight.packing import round_up
from quantdock.weight.rotation import TAPS

TILE, BLOCK = 16, 32
_CACHE_LINE = 64
_HEADER_BYTES = 128


def streamed_bytes(size: int) -> Tensor:
    """Memory for what every token reads from end to end."""
    buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
    library().call("prefer_huge_pages", buffer.data_ptr(), size)
    return buffer


class Sections(NamedTuple):
    """The header's fields after the layout. From the second to the sixth are offsets."""

    scale_type: int
    codes: int
    scales: int
    levels: int
    gather: int
    factors: int
    rows: int
    scale_span: int

    @classmethod
    def of(cls, buffer: Tensor) -> "Sections":
        header = buffer[:_HEADER_BYTES].view(torch.int64).tolist()
        return cls(*header[len(Layout._fields) :][: len(cls._fields)])


def buffer_without_codes(weight: Weight, rows: int, scales: Tensor, levels: Tensor) -> Tensor:
    layout, absent = weight.layout, levels.new_empty(0)
    gather = absent if weight.gather is None else weight.gather.int()
    sections = [scales, levels, gather, _rotation_factors(weight, absent)]
    code_bytes = int(rows * round_up(layout.columns, BLOCK) // 8 * layout.width)
    sizes = [_HEADER_BYTES, code_bytes, *(part.nbytes for part in sections)]
    *offsets, total = accumulate(round_up(size, _CACHE_LINE) for size in sizes)
    buffer = streamed_bytes(total)
    buffer[:_HEADER_BYTES] = buffer[offsets[1] :] = 0
    span = layout.columns if layout.decoding == TRELLIS else layout.group_size
    header = torch.tensor([*layout, FLOAT_TYPES[scales.dtype], *offsets, rows, span], device="cpu")
    for offset, part in zip([0, *offsets[1:]], [header, *sections], strict=True):
        buffer[offset : offset + part.nbytes].view(part.dtype).copy_(part.flatten())
    return buffer


def pack_layer(weight: Weight) -> Tensor:
    layout = weight.layout
    scales = weight.scales if weight.scales.dtype in FLOAT_TYPES else weight.scales.float()
    if weight.zeros is not None:
        levels = _to_tiles(weight.zeros.to(_zero_type(layout)))
    else:
        assert weight.codebook is not None
        levels = weight.codebook[: 0 if layout.has_floats else None].to(torch.int8)
    rows, columns = _padded_shape(layout)
    buffer = buffer_without_codes(weight, rows, _to_tiles(scales), levels)
    codes = weight.codes.to("cpu", torch.uint8)
    if codes.shape != (rows, columns):
        codes = pad(codes, (0, columns - layout.columns, 0, rows - layout.out_features))
    codes = _in_nibbles(codes, layout).contiguous()
    library().call("pack", buffer.data_ptr(), len(buffer), codes.data_ptr(), *codes.shape)
    return buffer


def unpack_layer(buffer: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor | None]:
    rows, columns = _padded_shape(layout)
    codes = buffer.new_empty(rows, columns)
    library().call("unpack", *fields.array(buffer, torch.uint8), codes.data_ptr(), rows, columns)
    codes, sections = _in_nibbles(codes, layout), Sections.of(buffer)
    groups = 1 if layout.has_trellis else layout.groups

    def from_tiles(offset: int, dtype: torch.dtype) -> Tensor:
        tiles = buffer[offset:].view(dtype)[: rows * groups].view(-1, groups, TILE)
        return tiles.transpose(1, 2).reshape(rows, groups)[: layout.out_features].clone()

    scales = from_tiles(sections.scales, list(FLOAT_TYPES)[sections.scale_type])
    zeros = None if layout.has_codebook else from_tiles(sections.levels, _zero_type(layout)).short()
    return codes[: layout.out_features, : layout.columns], scales, zeros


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
    """[N, G] to [tiles, G, 16]."""
    return pad(values, (0, 0, 0, -len(values) % TILE)).unflatten(0, (-1, TILE)).transpose(1, 2)


def _rotation_factors(weight: Weight, absent: Tensor) -> Tensor:
    if weight.rotation is None:
        return absent
    if weight.rotation.kind == "butterfly":
        return weight.rotation.multipliers().float()
    first, coefficients = weight.rotation.taps()
    columns = torch.arange(len(first), device=first.device)
    band = (first - columns)[:, None] + torch.arange(TAPS - 1, 2 * TAPS - 1, device=first.device)
    bands = coefficients.new_zeros(len(first), 2 * TAPS - 1).scatter_(1, band, coefficients)
    return bands.T.float()
