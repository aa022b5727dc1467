"""The launches of ``cuda-8bit``: round the inputs, round the weights, multiply them."""

from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.kernels.cuda.linear.launches import (
    Tiled,
)
from quantdock.kernels.cuda.linear.packing import LEVEL_BYTES
from quantdock.kernels.cuda.linear.tiles import TILE_COLUMNS, TILE_ROWS, Encoding
from quantdock.kernels.cuda.runtime.compiler import Variant
from quantdock.kernels.cuda.runtime.driver import Function, Gpu, tensor_map
from quantdock.weight import Layout
from quantdock.weight.packing import round_up

STORED = 8  # outputs, by a lane at once
_REORDERED = 32  # rows, as integers.cu says
_ROUNDED_AT_ONCE = 1 << 28  # weights; bounds the scratch


class IntegerBlock(NamedTuple):
    """The settings that are compiled into integers.cu, which explains the terms."""

    tokens: int
    rows: int

    @property
    def shares_tokens(self) -> bool:
        return self.tokens > self.rows

    @property
    def slot_bytes(self) -> int:
        return TILE_COLUMNS * (self.tokens + self.rows) + 16

    def stages(self, gpu: Gpu) -> int:
        return gpu.shared_bytes // self.slot_bytes

    def variant(self, gpu: Gpu, dtype: torch.dtype) -> Variant:
        arguments = dtype, self.tokens, self.rows, self.stages(gpu)
        return Variant("eight_bit/integers.cu", "quantdock_integers", arguments)


BLOCKS = (
    *(IntegerBlock(128, rows) for rows in (256, 224, 192, 160, 128)),
    *(IntegerBlock(256, rows) for rows in (192, 160, 128, 96)),
)


@lru_cache(maxsize=1 << 14)
def choose_block(gpu: Gpu, tokens: int, outputs: int) -> IntegerBlock:
    """The one that leaves the last wave fullest, allowing for what a small one fetches more."""

    def time(block: IntegerBlock) -> int:
        high, wide = (1, 2) if block.shares_tokens else (2, 1)
        pairs = -(-tokens // (high * block.tokens)) * -(-outputs // (wide * block.rows))
        waves = -(-pairs // (gpu.multiprocessors // 2))
        return waves * (block.tokens * block.rows + 32 * (block.tokens + block.rows))

    return min(BLOCKS, key=time)


@cache
def _round_inputs(gpu: Gpu, dtype: torch.dtype) -> Function:
    return Function(Variant("eight_bit/round_inputs.cu", "quantdock_round_inputs", (dtype,)), gpu)


@cache
def _round_weights(gpu: Gpu, encoding: Encoding) -> Function:
    variant = Variant("eight_bit/round_weights.cu", "quantdock_round_weights", (encoding,))
    return Function(variant, gpu)


@cache
def _matmul(gpu: Gpu, block: IntegerBlock, dtype: torch.dtype) -> Function:
    return Function(block.variant(gpu, dtype), gpu)


def multiply(
    gpu: Gpu,
    x: Tensor,
    layer: Tiled,
    layout: Layout,
    encoding: Encoding,
    bias: Tensor | None,
) -> Tensor:
    """``x`` is already transformed, and its rows are aligned to 16 bytes."""
    (tokens, columns), units, outputs = x.shape, layer.codes.shape[1], layout.out_features
    inputs = x.new_empty(tokens, units * TILE_COLUMNS, dtype=torch.int8)
    steps, y = x.new_empty(tokens, dtype=torch.float32), x.new_empty(tokens, outputs)
    _round_inputs(gpu, x.dtype).launch(
        (tokens, 1, 1), 32 * -(-units // 8), (x, inputs, steps), (columns, units)
    )
    parts = -(-outputs * inputs.shape[1] // _ROUNDED_AT_ONCE)
    at_once = round_up(-(-outputs // parts), _REORDERED)
    weights = inputs.new_empty(at_once, inputs.shape[1])
    for start in range(0, outputs, at_once):
        own = slice(start // TILE_ROWS, (start + at_once) // TILE_ROWS)
        codes, divisors, count = (
            layer.codes[own],
            layer.divisors[own],
            min(at_once, outputs - start),
        )
        _round_weights(gpu, encoding).launch(
            (-(-len(codes) * units // 8), 1, 1),
            256,
            (codes, layer.groups[own], layer.constants, divisors, weights),
            (len(codes) * units, units, layout.columns),
        )
        block = choose_block(gpu, tokens, count)
        own_bias, gain = None if bias is None else bias[start:], layer.constants[LEVEL_BYTES:]
        _matmul(gpu, block, x.dtype).launch(
            (gpu.multiprocessors // 2 * 2, 1, 1),
            384,
            (steps, divisors, gain, own_bias, y[:, start:]),
            (tokens, count, units, outputs),
            shared_bytes=block.stages(gpu) * block.slot_bytes,
            cluster=2,
            maps=_map(inputs, block.tokens, block.shares_tokens)
            + _map(weights, block.rows, not block.shares_tokens),
        )
    return y


def _map(matrix: Tensor, rows: int, is_shared: bool) -> bytes:
    in_pairs, box = (len(matrix), matrix.shape[1] // 2), (rows // 2 if is_shared else rows, 64)
    return tensor_map(matrix.get_device(), matrix.data_ptr(), in_pairs, box, True)
