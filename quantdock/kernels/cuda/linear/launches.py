"""One Python function for each CUDA kernel. The caller has checked every shape."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.kernels.activation import Activation
from quantdock.kernels.cuda.experts.schedule import GroupedBlock
from quantdock.kernels.cuda.linear.schedule import Schedule, ThreadBlock
from quantdock.kernels.cuda.linear.tiles import TILE_COLUMNS, TILE_ROWS, Encoding
from quantdock.kernels.cuda.linear.transform import (
    CHUNK,
    Transform,
    choose_transform,
    padded_columns,
)
from quantdock.kernels.cuda.runtime.compiler import Variant
from quantdock.kernels.cuda.runtime.driver import Function, Gpu, tensor_map
from quantdock.weight import INTEGER_LEVELS, TRELLIS, WIDE_LEVELS, Layout


class Tiled(NamedTuple):
    """A layer's tensors. Stacked experts have one more axis in front of each."""

    codes: Tensor
    groups: Tensor
    constants: Tensor  # encoding.cuh's Constants
    divisors: Tensor  # of the rows, for four-bit floats; a trellis has its scales here
    marker: Tensor  # empty: its dtype and its last two sizes complete the Encoding
    gather: Tensor
    factors: Tensor
    first: Tensor
    picks: Tensor  # EXL3: the row of each output, unless they are just the rows
    multipliers: Tensor  # take each row to int8, if large batches are to be rounded

    @property
    def storage(self) -> tuple[torch.dtype, int, int]:
        """What ``Encoding.of`` takes after the layout."""
        return self.marker.dtype, self.marker.shape[-2], self.marker.shape[-1]

    @property
    def count_of_experts(self) -> int:
        """In a stack. A cache's codes and groups have one entry for each slot instead."""
        return self.constants.shape[0]

    @property
    def weights(self) -> tuple[Tensor, ...]:
        """In the order of a product's arguments."""
        return self[:4]


class Epilogue(NamedTuple):
    """What a product does to its sums. See activation.cuh."""

    activation: Activation | None = None
    gated: bool = False
    routed: bool = True

    def compiled(self) -> "Epilogue":
        """As a template's argument."""
        name, limit, alpha, beta = self.activation or Activation("identity")
        numbers = map(float, (limit or math.inf, alpha, beta))
        return self._replace(activation=Activation(name.upper(), *numbers))


PLAIN = Epilogue()


def is_aligned(x: Tensor) -> bool:
    return x.data_ptr() % 16 == 0 and x.shape[1] % CHUNK == 0


def matmul_variant(
    encoding: Encoding,
    dtype: torch.dtype,
    block: ThreadBlock | GroupedBlock,
    rotated: bool,
    epilogue: Epilogue,
) -> Variant:
    has_constants = rotated or encoding.decoding in (INTEGER_LEVELS, WIDE_LEVELS, TRELLIS)
    arguments = dtype, encoding, block, epilogue.compiled(), has_constants
    if isinstance(block, GroupedBlock):
        return Variant("experts/grouped.cu", "quantdock_grouped", arguments)
    return Variant("linear/multiply.cu", "quantdock_multiply", arguments)


@cache
def multiply_function(
    gpu: Gpu,
    encoding: Encoding,
    dtype: torch.dtype,
    block: ThreadBlock,
    rotated: bool,
    epilogue: Epilogue,
) -> tuple[Function, int]:
    variant = matmul_variant(encoding, dtype, block, rotated, epilogue)
    return Function(variant, gpu), block.shared_bytes(encoding)


@cache
def _transform(gpu: Gpu, transform: Transform, dtype: torch.dtype) -> Function:
    variant = Variant("linear/transform.cu", "quantdock_transform", (dtype, *transform))
    return Function(variant, gpu, most_shared_memory=True)


@cache
def _expand(gpu: Gpu, encoding: Encoding, dtype: torch.dtype) -> Function:
    return Function(Variant("linear/expand.cu", "quantdock_expand", (dtype, encoding)), gpu)


def weight_maps(packed: Tiled, encoding: Encoding, tiles: int, halves: bool = False) -> bytes:
    """How the copy engine cuts a column of so many tiles from the codes and the groups.

    With ``halves``, it takes as many from the upper half of the rows as from the lower.
    """
    *outer, units, _ = packed.codes.shape
    maps, is_stack, cut = b"", len(outer) == 2, [1, tiles][-len(outer) :]
    if halves:
        outer, cut = [2, outer[0] // 2], [2, tiles // 2]
    for tensor, size in (packed.codes, encoding.code_bytes), (packed.groups, encoding.group_bytes):
        if not size:
            return 2 * maps  # never used, but it holds the place
        shape, box = (*outer, units * size // 8), (*cut, size // 8)
        stride = tensor.stride(0) if is_stack else None
        maps += tensor_map(tensor.get_device(), tensor.data_ptr(), shape, box, False, stride)
    return maps


def multiply(
    gpu: Gpu,
    x: Tensor,
    packed: Tiled,
    layout: Layout,
    encoding: Encoding,
    schedule: Schedule,
    bias: Tensor | None = None,
    gate: Activation | None = None,
) -> Tensor:
    """``x`` is already transformed, and its rows are aligned to 16 bytes.

    With a ``gate``, the result is that activation of the two halves of the outputs.
    """
    block, split = schedule
    (tokens, columns), outputs = x.shape, layout.out_features
    epilogue = Epilogue(gate, gated=bool(gate), routed=False)
    function, shared_bytes = multiply_function(
        gpu, encoding, x.dtype, block, bool(layout.rotation), epilogue
    )
    y, maps = x.new_empty(tokens, outputs // 2 if gate else outputs), b""
    if block.tma:
        maps = tensor_map(gpu.ordinal, x.data_ptr(), (tokens, columns), (block.tokens, 64), True)
        maps += weight_maps(packed, encoding, block.warps * block.tiles, bool(gate))
    function.launch(
        (split, -(-outputs // block.rows), -(-tokens // block.tokens)),
        block.threads,
        (x, *packed.weights, bias, y, None, None, None, None),
        (tokens, outputs, columns, -(-columns // (TILE_COLUMNS * split))),
        shared_bytes=shared_bytes,
        cluster=split,
        streamed=packed.codes if block.streamed and not block.tma else None,
        maps=maps,
    )
    return y


def transform(
    gpu: Gpu,
    x: Tensor,
    packed: Tiled,
    layout: Layout,
    experts: Tensor | None = None,
    order: Tensor | None = None,
    top_k: int = 0,
) -> Tensor:
    """Gathered, rotated and aligned inputs: a row for each token, or each entry of ``experts``."""
    rows, expert_count = x.shape[0], 0
    if experts is not None:
        rows, expert_count = experts.numel(), packed.count_of_experts
    launch = choose_transform(gpu, layout, rows, is_aligned(x), routed=experts is not None)
    result = x.new_empty(rows, padded_columns(layout))
    _transform(gpu, launch.transform, x.dtype).launch(
        launch.grid,
        launch.threads,
        (x, packed.gather, packed.factors, packed.first, experts, order, result),
        (layout.in_features, rows, result.shape[1] // CHUNK, top_k, expert_count),
        shared_bytes=launch.shared_bytes,
    )
    return result


def expand(
    gpu: Gpu, packed: Tiled, encoding: Encoding, tile_rows: slice, dtype: torch.dtype
) -> Tensor:
    """Some rows of tiles as a dense matrix, padding included."""
    codes, groups = packed.codes[tile_rows], packed.groups[tile_rows]
    part = packed._replace(codes=codes, groups=groups, divisors=packed.divisors[tile_rows])
    rows, units, _ = codes.shape
    dense = codes.new_empty(rows * TILE_ROWS, units * TILE_COLUMNS, dtype=dtype)
    expand_into(dense, gpu, part, encoding)
    return dense


def expand_into(
    dense: Tensor, gpu: Gpu, packed: Tiled, encoding: Encoding, ids: Tensor | None = None
) -> None:
    """Every row, or those of ``ids``, which are clamped. ``dense`` has an even width."""
    (rows, units, _), warps = packed.codes.shape, 8
    tiles = units * (rows if ids is None else len(ids))
    _expand(gpu, encoding, dense.dtype).launch(
        (-(-tiles // warps), 1, 1),
        32 * warps,
        (*packed.weights, ids, dense),
        (tiles, units, dense.shape[1] // 2, rows * TILE_ROWS - 1),
        overlap=False,
    )
