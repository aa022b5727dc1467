"""``cuda-8bit``: long prompts on Hopper's int8 tensor cores, from the tiles that ``cuda`` packs."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantdock.kernels.cuda import launches, schedule, tiles
from quantdock.kernels.cuda.checks import check_tensor
from quantdock.kernels.cuda.driver import Function, Gpu, tensor_map
from quantdock.kernels.cuda.kernel import CudaKernel
from quantdock.kernels.cuda.launches import Packed
from quantdock.kernels.cuda.tiles import TILE_COLUMNS, TILE_ROWS, Encoding
from quantdock.weight import Layout, Weight
from quantdock.weight.rotation import hadamard

FEWEST_TOKENS = 257  # a batch up to here may be all decoding, and would gain little
_MOST_UNITS = 256  # round.cu holds a row in one block's registers
_LARGEST_LEVEL = 126  # leaves room for float16's errors
_WEIGHTS_AT_ONCE = 1 << 24


class EightBitKernel(CudaKernel):
    name = "cuda-8bit"

    def is_default(self, layout: Layout, device: torch.device) -> bool:
        return False

    def refusal(self, layout: Layout, device: torch.device, dtype: torch.dtype) -> str | None:
        if reason := super().refusal(layout, device, dtype):
            return reason
        is_hopper = torch.cuda.get_device_capability(device) == divmod(schedule.HOPPER, 10)
        return None if is_hopper else "it needs a Hopper card, such as an H100: use cuda"

    def pack(self, weight: Weight, dtype: torch.dtype) -> list[Tensor]:
        layer = Packed(*super().pack(weight, dtype))
        if _can_round(weight.layout):
            layer = layer._replace(divisors=row_divisors(weight))
        return list(layer)

    def _product(
        self,
        gpu: Gpu,
        x: Tensor,
        layer: Packed,
        layout: Layout,
        encoding: Encoding,
        bias: Tensor | None,
    ) -> Tensor:
        if len(x) < FEWEST_TOKENS or not _can_round(layout):
            return super()._product(gpu, x, layer, layout, encoding, bias)
        (row_tiles, units), (tokens, columns) = tiles.tile_counts(layout), x.shape
        check_tensor("divisors", layer.divisors, (row_tiles, TILE_ROWS), torch.float32, gpu.ordinal)
        rounded = x.new_empty(tokens, units * TILE_COLUMNS, dtype=torch.int8)
        steps = x.new_empty(tokens, dtype=torch.float32)
        _round(gpu, x.dtype).launch(
            (tokens, 1, 1), 32 * -(-units // 8), (x, rounded, steps), (columns, units)
        )
        block, split = schedule.choose_integer_schedule(gpu, encoding, row_tiles, units, tokens)
        function, shared_bytes = launches.multiply_function(
            gpu, encoding, x.dtype, block, bool(layout.rotation), None
        )
        y, as_pairs = x.new_empty(tokens, layout.out_features), (tokens, rounded.shape[1] // 2)
        maps = tensor_map(gpu.ordinal, rounded.data_ptr(), as_pairs, (block.tokens, 64), True)
        function.launch(
            (split, -(-layout.out_features // block.rows), -(-tokens // block.tokens)),
            block.threads,
            (rounded, *layer.weights, bias, y, None, None, None, steps),
            (tokens, layout.out_features, columns, -(-units // split)),
            shared_bytes=shared_bytes,
            cluster=split,
            maps=maps + launches.weight_maps(layer, encoding, block.warps),
        )
        return y


def _can_round(layout: Layout) -> bool:
    return (
        not (layout.has_floats or layout.has_trellis)
        and tiles.tile_counts(layout)[1] <= _MOST_UNITS
    )


@cache
def _round(gpu: Gpu, dtype: torch.dtype) -> Function:
    macros = {"BF16": int(dtype == torch.bfloat16), "MIXED": schedule.MIXED}
    return Function("round", macros, gpu, most_shared_memory=True)


def mixed(rows: Tensor) -> Tensor:
    """As mixing.cuh does it."""
    parts = rows.unflatten(-1, (-1, schedule.MIXED, 8))
    return (hadamard(schedule.MIXED, rows.device) @ parts).flatten(-3)


def row_divisors(weight: Weight) -> Tensor:
    """What takes each row's largest mixed weight to the end of int8. Padding is mixed in too."""
    layout, divisors = weight.layout, []
    sources = tiles.stored_sources(layout, weight.codes.device)
    step = max(1, _WEIGHTS_AT_ONCE // layout.columns)
    for rows in (slice(start, start + step) for start in range(0, layout.out_features, step)):
        codes = pad(weight.codes[rows], (0, -layout.columns % TILE_COLUMNS))
        scales = weight.scales[rows][:, sources]
        zeros = None if weight.zeros is None else weight.zeros[rows][:, sources]
        shape = layout.bits, tiles.stored_group(layout), codes.shape[1]
        largest = (
            mixed(Weight(*shape, codes, scales, zeros, weight.codebook).decode()).abs().amax(1)
        )
        divisors.append(_LARGEST_LEVEL / largest.clamp(min=1e-30))
    padded = pad(torch.cat(divisors), (0, -layout.out_features % TILE_ROWS), value=1.0)
    if padded.is_cuda:  # a launch reads these without waiting for earlier kernels
        torch.cuda.current_stream(padded.device).synchronize()
    return padded.view(-1, TILE_ROWS)


KERNEL = EightBitKernel()
