"""One Python function for each CUDA kernel. The caller has checked every shape."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.kernels.cuda.driver import Function, Gpu, tensor_map
from quantdock.kernels.cuda.schedule import Schedule, ThreadBlock
from quantdock.kernels.cuda.tiles import SCALE_TYPES, TILE_COLUMNS, TILE_ROWS, Encoding
from quantdock.kernels.cuda.transform import (
    CHUNK,
    MAX_THREADS,
    Transform,
    choose_transform,
    padded_columns,
)
from quantdock.weight import Layout
from quantdock.weight.packing import round_up

Macros = dict[str, object]


class Packed(NamedTuple):
    """A layer's tensors. Stacked experts have one more axis in front of each."""

    codes: Tensor
    groups: Tensor
    constants: Tensor  # decode.cuh's Constants
    scale_marker: Tensor  # empty, of the scales' dtype
    gather: Tensor
    factors: Tensor
    first: Tensor


class Routing(NamedTuple):
    order: Tensor
    batches: Tensor
    top_k: int


def is_aligned(x: Tensor) -> bool:
    return x.data_ptr() % 16 == 0 and x.shape[1] % CHUNK == 0


def decode_macros(encoding: Encoding, dtype: torch.dtype) -> Macros:
    return {
        "BF16": int(dtype == torch.bfloat16),
        "BITS": encoding.bits,
        "CODEBOOK": encoding.has_codebook,
        "GROUP": encoding.group,
        "SCALE_TYPE": SCALE_TYPES.index(encoding.scale_type),
    }


def _wgmma_instruction(tokens: int) -> str:
    """The asm statement names every accumulator, which a C++ template cannot spell."""
    count = tokens // 2
    sums = ",".join(f"%{i}" for i in range(count))
    fragment = ",".join(f"%{count + i}" for i in range(4))
    outputs = ",".join(f'"+f"(d[{i // 4}][{i % 4}])' for i in range(count))
    return (
        f'asm volatile("wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32." TYPE "." TYPE '
        f'" {{{sums}}}, {{{fragment}}}, %{count + 4}, 1, 1, 1, 0;" : {outputs} '
        ': "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))'
    )


def multiply_macros(
    encoding: Encoding, dtype: torch.dtype, block: ThreadBlock, rotated: bool, routed: bool
) -> Macros:
    macros = decode_macros(encoding, dtype)
    macros |= {name.upper(): value for name, value in block._asdict().items()}
    macros |= {"CONSTANTS": int(rotated or encoding.has_codebook), "ROUTED": int(routed)}
    if block.wgmma:
        macros["WGMMA_INSTRUCTION(d,a,b)"] = _wgmma_instruction(block.tokens)
    return macros


def transform_macros(transform: Transform, dtype: torch.dtype) -> Macros:
    macros: Macros = {name.upper(): value for name, value in transform._asdict().items()}
    return macros | {"BF16": int(dtype == torch.bfloat16)}


def route_macros(batch_size: int) -> Macros:
    return {"BF16": 0, "TOKENS": batch_size}


@cache
def _multiply(
    gpu: Gpu,
    encoding: Encoding,
    dtype: torch.dtype,
    block: ThreadBlock,
    rotated: bool,
    routed: bool,
) -> tuple[Function, int]:
    macros = multiply_macros(encoding, dtype, block, rotated, routed)
    return Function("multiply", macros, gpu), block.shared_bytes(encoding)


@cache
def _transform(gpu: Gpu, transform: Transform, dtype: torch.dtype) -> Function:
    return Function("transform", transform_macros(transform, dtype), gpu, most_shared_memory=True)


@cache
def _expand(gpu: Gpu, encoding: Encoding, dtype: torch.dtype) -> Function:
    return Function("expand", decode_macros(encoding, dtype), gpu)


@cache
def _route(gpu: Gpu, batch_size: int) -> Function:
    return Function("route", route_macros(batch_size), gpu)


def _maps(x: Tensor, packed: Packed, encoding: Encoding, block: ThreadBlock) -> bytes:
    """How the copy engine cuts boxes from the inputs, the codes and the groups."""
    rows, units = packed.codes.shape[:-2].numel(), packed.codes.shape[-2]
    maps = tensor_map(
        x.get_device(), x.data_ptr(), (x.shape[0], x.shape[1]), (block.tokens, 64), swizzled=True
    )
    for tensor, size in (packed.codes, encoding.code_bytes), (packed.groups, encoding.group_bytes):
        box = block.warps * block.tiles, size // 8
        maps += tensor_map(
            x.get_device(), tensor.data_ptr(), (rows, units * size // 8), box, swizzled=False
        )
    return maps


def multiply(
    gpu: Gpu,
    x: Tensor,
    packed: Packed,
    layout: Layout,
    encoding: Encoding,
    schedule: Schedule,
    bias: Tensor | None = None,
    routing: Routing | None = None,
) -> Tensor:
    """``x`` is already transformed, and its rows are aligned to 16 bytes."""
    block, split = schedule
    (tokens, columns), outputs = x.shape, layout.out_features
    function, shared_bytes = _multiply(
        gpu, encoding, x.dtype, block, bool(layout.rotation), routing is not None
    )
    order, batches, top_k = routing or (None, None, 1)
    y = x.new_empty(tokens if order is None else order.shape[0], outputs)
    depth = -(-tokens // block.tokens) if batches is None else batches.shape[0]
    function.launch(
        (split, -(-outputs // block.rows), depth),
        block.threads,
        (x, packed.codes, packed.groups, packed.constants, bias, y, order, batches),
        (tokens, outputs, columns, -(-columns // (TILE_COLUMNS * split)), top_k),
        shared_bytes=shared_bytes,
        cluster=split,
        maps=_maps(x, packed, encoding, block) if block.tma else b"",
    )
    return y


def transform(
    gpu: Gpu,
    x: Tensor,
    packed: Packed,
    layout: Layout,
    experts: Tensor | None = None,
    order: Tensor | None = None,
) -> Tensor:
    """Gathered, rotated and aligned inputs: a row for each token, or each entry of ``order``."""
    rows, top_k, expert_count = x.shape[0], 1, 0
    if experts is not None:
        rows, top_k, expert_count = experts.numel(), experts.shape[1], packed.codes.shape[0]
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
    gpu: Gpu, packed: Packed, encoding: Encoding, tile_rows: slice, dtype: torch.dtype
) -> Tensor:
    """Some rows of tiles as a dense matrix, padding included."""
    codes, groups, warps = packed.codes[tile_rows], packed.groups[tile_rows], 8
    rows, units, _ = codes.shape
    dense = codes.new_empty(rows * TILE_ROWS, units * TILE_COLUMNS, dtype=dtype)
    _expand(gpu, encoding, dtype).launch(
        (-(-rows * units // warps), 1, 1),
        32 * warps,
        (codes, groups, packed.constants, dense),
        (rows * units, units),
        overlap=False,
    )
    return dense


def route(gpu: Gpu, experts: Tensor, expert_count: int, batch_size: int) -> tuple[Tensor, Tensor]:
    """The entries of ``experts`` in order of expert, and batches enough for any routing."""
    pairs, bins = experts.numel(), expert_count + 1
    batch_count = min(pairs, (pairs + bins * (batch_size - 1)) // batch_size)
    order, batches = experts.new_empty(pairs), experts.new_empty(batch_count, 3)
    _route(gpu, batch_size).launch(
        (1, 1, 1),
        min(MAX_THREADS, round_up(max(pairs, bins), 32)),
        (experts, order, batches),
        (pairs, expert_count, batch_count),
        shared_bytes=4 * (2 * bins + 3),
    )
    return order, batches
