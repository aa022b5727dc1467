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
from quantdock.kernels.cuda.linear.transform import CHUNK, choose_transform, padded_columns
from quantdock.kernels.cuda.runtime.driver import Function, Gpu, function_of, tensor_map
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

    @cache  # noqa: B019 - there are few
    def compiled(self) -> "Epilogue":
        """As a template's argument."""
        name, limit, alpha, beta = self.activation or Activation("identity")
        numbers = map(float, (limit or math.inf, alpha, beta))
        return self._replace(activation=Activation(name.upper(), *numbers))


class Projection(NamedTuple):
    """One product, of a dense layer or of all experts."""

    packed: Tiled
    layout: Layout
    encoding: Encoding
    rounding: int  # of large batches
    bias: Tensor | None
    epilogue: Epilogue
    slots: Tensor | None = None


def is_aligned(x: Tensor) -> bool:
    return x.data_ptr() % 16 == 0 and x.shape[1] % CHUNK == 0


@cache
def product_function(
    gpu: Gpu,
    encoding: Encoding,
    dtype: torch.dtype,
    block: ThreadBlock | GroupedBlock,
    rotated: bool,
    epilogue: Epilogue,
) -> tuple[Function, int]:
    """With the shared memory that it is launched with."""
    has_constants = rotated or encoding.decoding in (INTEGER_LEVELS, WIDE_LEVELS, TRELLIS)
    arguments = dtype, encoding, block, epilogue.compiled(), has_constants
    size = block.shared_bytes(encoding)
    if isinstance(block, ThreadBlock):
        return function_of(gpu, "linear/multiply.cu", *arguments, most_shared_memory=False), size
    # With less than half of it, two blocks could crowd onto one multiprocessor.
    return function_of(gpu, "experts/grouped.cu", *arguments), max(size, gpu.shared_bytes * 3 // 5)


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


def multiply(gpu: Gpu, x: Tensor, projection: Projection, schedule: Schedule) -> Tensor:
    """``x`` is already transformed, and its rows are aligned to 16 bytes."""
    (packed, layout, encoding, _, bias, epilogue, _), (block, split) = projection, schedule
    (tokens, columns), outputs = x.shape, layout.out_features
    function, shared_bytes = product_function(
        gpu, encoding, x.dtype, block, bool(layout.rotation), epilogue
    )
    y, maps = x.new_empty(tokens, outputs // 2 if epilogue.gated else outputs), b""
    if block.tma:
        maps = tensor_map(gpu.ordinal, x.data_ptr(), (tokens, columns), (block.tokens, 64), True)
        maps += weight_maps(packed, encoding, block.warps * block.tiles, epilogue.gated)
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
    function_of(gpu, "linear/transform.cu", x.dtype, *launch.transform).launch(
        launch.grid,
        launch.threads,
        (x, packed.gather, packed.factors, packed.first, experts, order, result),
        (layout.in_features, rows, result.shape[1] // CHUNK, top_k, expert_count),
        shared_bytes=launch.shared_bytes,
    )
    return result


def expand_into(
    dense: Tensor, gpu: Gpu, packed: Tiled, encoding: Encoding, ids: Tensor | None = None
) -> None:
    """Every row, or those of ``ids``, which are clamped. ``dense`` has an even width."""
    (rows, units, _), warps = packed.codes.shape, 8
    tiles = units * (rows if ids is None else len(ids))
    function_of(gpu, "linear/expand.cu", dense.dtype, encoding, most_shared_memory=False).launch(
        (-(-tiles // warps), 1, 1),
        32 * warps,
        (*packed.weights, ids, dense),
        (tiles, units, dense.shape[1] // 2, rows * TILE_ROWS - 1),
        overlap=False,
    )
