"""From a weight to the tensors that the GPU kernel reads, and back."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantdock.kernels.base import check_codebook
from quantdock.kernels.cuda.large import rounding
from quantdock.kernels.cuda.linear import byte_scales, exl3, factors, tiles
from quantdock.kernels.cuda.linear.launches import Tiled
from quantdock.kernels.cuda.linear.tiles import TILE_ROWS, Encoding
from quantdock.kernels.cuda.linear.transform import pad_to_chunks
from quantdock.kernels.reference import pack_transform
from quantdock.weight import BUTTERFLY, MAX_LEVEL, NO_ROTATION, TRELLIS, WIDE_LEVELS, Layout, Weight
from quantdock.weight.exl3 import MIXED, Exl3Weight

_LEVEL_BYTES = 24  # in encoding.cuh's Constants, before the gains


def pack(weight: Weight, rounds: bool) -> Tiled:
    check_codebook(weight)
    gather, taps, first = pack_transform(weight)
    gain = _gain(taps, weight.layout.rotation)
    transform = pad_to_chunks(gather, -1), pad_to_chunks(taps / gain, 0), pad_to_chunks(first, 0)
    gains, divisors, picks = torch.cat([gain, gain]), gain.new_empty(0), gather.new_empty(0)
    codes = (
        exl3.pack_streams(weight) if isinstance(weight, Exl3Weight) else tiles.pack_codes(weight)
    )
    groups, factor_bits = codes.new_empty(*codes.shape[:2], 0), 0
    numbers = weight.scales, weight.scales if weight.offsets is None else weight.offsets
    encoding = Encoding.of(weight.layout, torch.result_type(*numbers), int(weight.needs_no_zeros))
    if isinstance(weight, Exl3Weight):
        divisors, picks = exl3.pack_outputs(weight)
        # Until they are mixed, the products pass through 16 bits at about the size of the inputs.
        shrink = 0.25 / math.sqrt(weight.columns)
        gains = torch.cat([torch.full_like(gain, shrink), gain / (shrink * math.sqrt(MIXED))])
    elif weight.decoding == TRELLIS:
        scales = weight.scales.float().flatten()
        divisors = pad(scales, (0, -len(scales) % TILE_ROWS)).view(-1, TILE_ROWS)
    elif encoding.is_fp4:
        groups, divisors = byte_scales.pack(weight)
    elif (weight.zeros is None or encoding.symmetric) and (factored := factors.pack(weight)):
        groups, factor_bits = factored
    else:
        groups = tiles.pack_groups(weight, encoding)
    constants = torch.cat([_levels(weight), gains.view(torch.uint8)])
    multipliers = rounding.row_multipliers(weight) if rounds else gain.new_empty(0)
    marker = codes.new_empty(0, encoding.symmetric, factor_bits, dtype=encoding.scale_type)
    return Tiled(codes, groups, constants, divisors, marker, *transform, picks, multipliers)


def pack_dense(matrix: Tensor) -> Tiled:
    codes, groups = tiles.pack_dense(matrix)
    gains, absent = matrix.new_ones(2, dtype=torch.float32), codes.new_empty(0)
    constants = torch.cat([codes.new_zeros(_LEVEL_BYTES), gains.view(torch.uint8)])
    return Tiled(codes, groups, constants, absent, absent.half().view(0, 0, 0), *[absent] * 5)


def unpack(layer: Tiled, layout: Layout) -> dict[str, Tensor]:
    if layout.is_exl3:
        return exl3.unpack(layer, layout)
    encoding = Encoding.of(layout, *layer.storage)
    if layout.decoding == TRELLIS:
        scales = layer.divisors.view(-1, 1)[: layout.out_features]
        found = {"scales": scales.to(encoding.scale_type)}
    elif encoding.is_fp4:
        found = {"scales": byte_scales.unpack(layer.groups, layer.divisors, layout)}
    else:
        read = factors.unpack if encoding.factor_bits else tiles.unpack_groups
        found = read(layer.groups, layout, encoding)
        if encoding.symmetric:
            found["zeros"] = torch.full_like(found["scales"], 1 << layout.bits - 1).short()
    return found | {"codes": tiles.unpack_codes(layer.codes, layout)}


def _levels(weight: Weight) -> Tensor:
    """Narrow ones are raised by 64 in all, so that every byte's sign bit is clear."""
    levels, codebook = weight.codes.new_zeros(_LEVEL_BYTES, dtype=torch.uint8), weight.codebook
    if codebook is not None and weight.decoding == TRELLIS:
        share = codebook[0].abs().max()
        levels[:16], levels[16:] = codebook[0] + share, codebook[1, :8] + (MAX_LEVEL + 1 - share)
    elif codebook is not None and weight.decoding == WIDE_LEVELS:
        levels[:16] = codebook.to(torch.int8).view(torch.uint8)
    elif codebook is not None and not weight.layout.has_floats:
        levels[: len(codebook)] = codebook + (MAX_LEVEL + 1)
    return levels


def _gain(taps: Tensor, rotation: int) -> Tensor:
    """The power of two to take out of a rotation, so that its results fit float16 as x does.

    A butterfly then has room for four inputs at the very limit of float16 in one group.
    """
    if rotation == NO_ROTATION:
        return taps.new_ones(1)
    growth = 4 * taps.abs() if rotation == BUTTERFLY else taps.abs().sum(-1)
    return growth.max().clamp(min=2.0**-60).log2().ceil().exp2().view(1)
