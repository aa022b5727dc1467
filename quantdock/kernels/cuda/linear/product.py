"""Which launches a dense layer's call takes, by its batch. The arguments are checked."""

import torch
from torch import Tensor

from quantdock.kernels.activation import Activation
from quantdock.kernels.base import DENSE_BITS
from quantdock.kernels.cuda.large import persistent, rounding
from quantdock.kernels.cuda.large.rounding import Normed, Rounded
from quantdock.kernels.cuda.linear import exl3, launches, tiles
from quantdock.kernels.cuda.linear.launches import Epilogue, Tiled, is_aligned
from quantdock.kernels.cuda.linear.schedule import HOPPER, choose_schedule, expands
from quantdock.kernels.cuda.linear.tiles import TILE_ROWS, Encoding
from quantdock.kernels.cuda.runtime.driver import Gpu
from quantdock.weight import Layout

FEWEST_ROUNDED, FEWEST_PERSISTENT = 97, 129  # tokens
_EXPANDED_AT_ONCE = 1 << 26  # weights; bounds the dense scratch


def _may_persist(gpu: Gpu, layout: Layout) -> bool:
    is_even = layout.out_features % persistent.STORED == 0
    return gpu.capability == HOPPER and is_even and layout.bits != DENSE_BITS


def prepared_inputs(
    gpu: Gpu, x: Tensor, layer: Tiled, layout: Layout, may_round: bool, normed: Normed | None
) -> Tensor | Rounded:
    """Normalised, transformed and rounded, in as few launches as the layer allows."""
    fewest = FEWEST_ROUNDED if rounding.is_quick(layout) else FEWEST_PERSISTENT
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


def matmul(
    gpu: Gpu,
    x: Tensor | Rounded,
    layer: Tiled,
    layout: Layout,
    encoding: Encoding,
    bias: Tensor | None,
    gate: Activation | None,
) -> Tensor:
    if isinstance(x, Rounded) or (len(x) >= FEWEST_PERSISTENT and _may_persist(gpu, layout)):
        epilogue = Epilogue(gate, gated=bool(gate), routed=False)
        return persistent.multiply(gpu, x, layer, layout, encoding, bias, epilogue)
    if expands(gpu, tokens := len(x)):
        mixes_after = layout.is_exl3
        y = _multiply_expanded(gpu, x, layer, layout, encoding, None if mixes_after else bias)
    else:
        schedule = choose_schedule(gpu, encoding, *tiles.tile_counts(layout), tokens, bool(gate))
        mixes_after = layout.is_exl3 and not schedule.block.mixes_exl3
        own_bias = None if mixes_after else bias
        y = launches.multiply(gpu, x, layer, layout, encoding, schedule, own_bias, gate)
    return exl3.mix(gpu, y, layer, bias) if mixes_after else y


def _multiply_expanded(
    gpu: Gpu,
    x: Tensor,
    layer: Tiled,
    layout: Layout,
    encoding: Encoding,
    bias: Tensor | None,
) -> Tensor:
    y = x.new_empty(x.shape[0], layout.out_features)
    step = max(1, _EXPANDED_AT_ONCE // (TILE_ROWS * layout.columns))
    for start in range(0, len(layer.codes), step):
        outputs = slice(start * TILE_ROWS, (start + step) * TILE_ROWS)
        part = y[:, outputs]
        dense = launches.expand(gpu, layer, encoding, slice(start, start + step), x.dtype)
        torch.mm(x.detach(), dense[: part.shape[1], : x.shape[1]].T, out=part)
    return y if bias is None else y.add_(bias.detach())
