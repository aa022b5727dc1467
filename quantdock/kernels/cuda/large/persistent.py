"""The launch of persistent.cu. The caller has checked every shape."""

import os
import struct

import torch
from torch import Tensor

from quantdock.kernels.cuda.large.rounding import UNROUNDED, Rounded
from quantdock.kernels.cuda.large.schedule import WARPS, PersistentBlock, Sharing, choose
from quantdock.kernels.cuda.linear.launches import Projection, weight_maps
from quantdock.kernels.cuda.linear.tiles import TILE_ROWS, tile_counts
from quantdock.kernels.cuda.runtime.driver import Gpu, function_of, tensor_map

STORED = 8  # outputs, by a thread at once
_SIGNAL = struct.unpack("2i", os.urandom(8))


def multiply(
    gpu: Gpu,
    inputs: Tensor | Rounded,
    projection: Projection,
    routed: tuple[PersistentBlock, Tensor] | None = None,
) -> Tensor:
    """A dense layer's EXL3 outputs come mixed. Experts bring their block and batches."""
    layer, layout, encoding, rounding, bias, epilogue, slots = projection
    x, steps = inputs if isinstance(inputs, Rounded) else (inputs, None)
    tokens, outputs, units = len(x), layout.out_features, tile_counts(layout)[1]
    if routed:
        (block, *routing), sharing = (*routed, slots), Sharing(units)
    else:
        rounding, routing = UNROUNDED if steps is None else rounding, [None, None]
        block, sharing = choose(gpu, encoding, rounding, tokens, outputs, units)
    grid = gpu.multiprocessors // 2 * 2
    y, handed = x.new_empty(tokens, outputs // 2 if epilogue.gated else outputs), None
    if sharing.split_items:
        sums = TILE_ROWS * block.tokens * (2 if block.rounding else 4)
        handed = x.new_empty(grid, WARPS, sums + 128, dtype=torch.uint8)
    x_map = tensor_map(gpu.ordinal, x.data_ptr(), tuple(x.shape), (block.tokens // 2, 64), True)
    settings = x.dtype, encoding, block, epilogue.compiled()
    function_of(gpu, "large/persistent.cu", *settings, most_shared_memory=False).launch(
        (grid, 1, 1),
        32 * (WARPS + 4),
        (layer.constants, layer.divisors, layer.multipliers, steps, bias, y, *routing, handed),
        (*_SIGNAL, tokens, outputs, *sharing),
        shared_bytes=block.shared_bytes(encoding),
        cluster=2,
        maps=x_map + weight_maps(layer, encoding, WARPS, epilogue.gated and not routed),
    )
    return y
