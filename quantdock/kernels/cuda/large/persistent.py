"""The launch of persistent.cu. The caller has checked every shape."""

import os
import struct
from functools import cache

import torch
from torch import Tensor

from quantdock.kernels.cuda.large.rounding import UNROUNDED, Rounded, rounding_of
from quantdock.kernels.cuda.large.schedule import WARPS, PersistentBlock, Sharing, choose
from quantdock.kernels.cuda.linear.launches import Epilogue, Tiled, weight_maps
from quantdock.kernels.cuda.linear.tiles import TILE_ROWS, Encoding, tile_counts
from quantdock.kernels.cuda.runtime.compiler import Variant
from quantdock.kernels.cuda.runtime.driver import Function, Gpu, tensor_map
from quantdock.weight import Layout

STORED = 8  # outputs, by a thread at once
_SIGNAL = struct.unpack("2i", os.urandom(8))


@cache
def function(
    gpu: Gpu, dtype: torch.dtype, encoding: Encoding, block: PersistentBlock, epilogue: Epilogue
) -> Function:
    arguments = dtype, encoding, block, epilogue.compiled()
    return Function(Variant("large/persistent.cu", "quantdock_persistent", arguments), gpu)


def multiply(
    gpu: Gpu,
    inputs: Tensor | Rounded,
    layer: Tiled,
    layout: Layout,
    encoding: Encoding,
    bias: Tensor | None,
    epilogue: Epilogue,
    routed: tuple[PersistentBlock, Tensor, Tensor | None] | None = None,
) -> Tensor:
    """A dense layer's EXL3 outputs come mixed. Experts bring their block, batches and slots."""
    x, steps = inputs if isinstance(inputs, Rounded) else (inputs, None)
    tokens, outputs, units = len(x), layout.out_features, tile_counts(layout)[1]
    if routed:
        (block, *routing), sharing = routed, Sharing(units)
    else:
        rounding = UNROUNDED if steps is None else rounding_of(layout)
        block, sharing = choose(gpu, encoding, rounding, tokens, outputs, units)
        routing = [None, None]
    grid = gpu.multiprocessors // 2 * 2
    y, handed = x.new_empty(tokens, outputs // 2 if epilogue.gated else outputs), None
    if sharing.split_items:
        sums = TILE_ROWS * block.tokens * (2 if block.rounding else 4)
        handed = x.new_empty(grid, WARPS, sums + 128, dtype=torch.uint8)
    x_map = tensor_map(gpu.ordinal, x.data_ptr(), tuple(x.shape), (block.tokens // 2, 64), True)
    function(gpu, x.dtype, encoding, block, epilogue).launch(
        (grid, 1, 1),
        32 * (WARPS + 4),
        (layer.constants, layer.divisors, layer.multipliers, steps, bias, y, *routing, handed),
        (*_SIGNAL, tokens, outputs, *sharing),
        shared_bytes=block.shared_bytes(encoding),
        cluster=2,
        maps=x_map + weight_maps(layer, encoding, WARPS, epilogue.gated and not routed),
    )
    return y
