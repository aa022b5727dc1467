"""Which launches a dense layer's call takes, by its batch. The arguments are checked."""

import torch
from torch import Tensor

from quantdock.kernels.base import DENSE_BITS
from quantdock.kernels.cuda.large import persistent, rounding
from quantdock.kernels.cuda.large.rounding import Normed, Rounded
from quantdock.kernels.cuda.linear import exl3, launches, tiles
from quantdock.kernels.cuda.linear.launches import Projection, is_aligned
from quantdock.kernels.cuda.linear.schedule import HOPPER, choose_schedule, expands
from quantdock.kernels.cuda.linear.tiles import TILE_COLUMNS, TILE_ROWS
from quantdock.kernels.cuda.runtime.driver import Gpu
from quantdock.weight import Layout

FEWEST_ROUNDED, FEWEST_PERSISTENT = 97, 129  # tokens
_EXPANDED_AT_ONCE = 1 << 26  # weights; bounds the dense scratch


def _may_persist(gpu: Gpu, layout: Layout) -> bool:
    is_even = layout.out_features % persistent.STORED == 0
    return gpu.capability == HOPPER and is_even and layout.bits != DENSE_BITS


def prepared_inputs(
    gpu: Gpu, x: Tensor, projection: Projection, normed: Normed | None
) -> Tensor | Rounded:
    """Normalised, transformed and rounded, in as few launches as the layer allows."""
    layer, layout, may_round = projection.packed, projection.layout, projection.rounding
    fewest = FEWEST_ROUNDED if may_round and rounding.is_quick(layout) else FEWEST_PERSISTENT
    rounds = may_round and len(x) >= fewest and _may_persist(gpu, layout)
    is_plain = not (layout.has_gather or layout.rotation)
    if rounds and is_aligned(x) and (is_plain or rounding.fuses_rotation(layout)):
        factors = None if is_plain else layer.factors
        return rounding.round_inputs(gpu, x, layout, factors, normed=normed)
    if normed:
        x = rounding.normalise(gpu, x, normed)
    if not (is_plain and is_aligned(x)):
        x = launches.transform(gpu, x, layer, layout)
    return rounding.round_inputs(gpu, x, layout) if rounds else x


def matmul(gpu: Gpu, x: Tensor | Rounded, projection: Projection) -> Tensor:
    layer, layout, encoding, _, bias, epilogue, _ = projection
    if isinstance(x, Rounded) or (len(x) >= FEWEST_PERSISTENT and _may_persist(gpu, layout)):
        return persistent.multiply(gpu, x, projection)
    if expands(gpu, tokens := len(x)):
        y = _multiply_expanded(gpu, x, projection)
        if layout.is_exl3:
            return exl3.mix(gpu, y, layer, bias)
        return y if bias is None else y.add_(bias.detach())
    schedule = choose_schedule(gpu, encoding, *tiles.tile_counts(layout), tokens, epilogue.gated)
    if layout.is_exl3 and not schedule.block.mixes_exl3:
        y = launches.multiply(gpu, x, projection._replace(bias=None), schedule)
        return exl3.mix(gpu, y, layer, bias)
    return launches.multiply(gpu, x, projection, schedule)


def _multiply_expanded(gpu: Gpu, x: Tensor, projection: Projection) -> Tensor:
    """By cuBLAS, some rows of tiles at a time, and without the bias."""
    layer, layout, encoding, *_ = projection
    y = x.new_empty(x.shape[0], layout.out_features)
    step = max(1, _EXPANDED_AT_ONCE // (TILE_ROWS * layout.columns))
    for start in range(0, len(layer.codes), step):
        rows, part = slice(start, start + step), y[:, start * TILE_ROWS :][:, : step * TILE_ROWS]
        codes, groups = layer.codes[rows], layer.groups[rows]
        own = layer._replace(codes=codes, groups=groups, divisors=layer.divisors[rows])
        dense = x.new_empty(len(codes) * TILE_ROWS, codes.shape[1] * TILE_COLUMNS)
        launches.expand_into(dense, gpu, own, encoding)
        torch.mm(x.detach(), dense[: part.shape[1], : x.shape[1]].T, out=part)
    return y
