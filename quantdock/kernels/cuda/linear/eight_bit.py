"""``cuda-8bit``: long prompts on Hopper's int8 tensor cores, from the tiles that ``cuda`` packs."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantdock.kernels.cuda.linear import integers, schedule, tiles
from quantdock.kernels.cuda.linear.checks import check_tensor
from quantdock.kernels.cuda.linear.kernel import CudaKernel
from quantdock.kernels.cuda.linear.launches import Tiled
from quantdock.kernels.cuda.linear.tiles import TILE_COLUMNS, TILE_ROWS, Encoding
from quantdock.kernels.cuda.runtime.driver import Gpu
from quantdock.weight import Layout, Weight
from quantdock.weight.rotation import hadamard
from quantdock.weight.sharding import cut_outputs

FEWEST_TOKENS = 449  # for fewer, rounding the weights costs more than it saves
_MOST_UNITS = 256  # round_inputs.cu holds a row in one block's registers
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

    def fuses_gate(self, layout: Layout, device: torch.device) -> bool:
        return False  # long prompts would stay in 16 bits

    def pack(self, weight: Weight, dtype: torch.dtype) -> list[Tensor]:
        layer = Tiled(*super().pack(weight, dtype))
        if _can_round(weight.layout):
            layer = layer._replace(divisors=row_divisors(weight))
        return list(layer)

    def _matmul(
        self,
        gpu: Gpu,
        x: Tensor,
        layer: Tiled,
        layout: Layout,
        encoding: Encoding,
        bias: Tensor | None,
    ) -> Tensor:
        if len(x) < FEWEST_TOKENS or not _can_round(layout):
            return super()._matmul(gpu, x, layer, layout, encoding, bias)
        shape = tiles.tile_counts(layout)[0], TILE_ROWS
        check_tensor("divisors", layer.divisors, shape, torch.float32, gpu.ordinal)
        return integers.multiply(gpu, x, layer, layout, encoding, bias)


def _can_round(layout: Layout) -> bool:
    return (
        not (layout.has_floats or layout.has_trellis or layout.out_features % integers.STORED)
        and tiles.tile_counts(layout)[1] <= _MOST_UNITS
    )


def mixed(rows: Tensor) -> Tensor:
    """Padded with zeros to whole units, and mixed as mixing.cuh says."""
    column = torch.arange(TILE_COLUMNS, device=rows.device)
    matrix = hadamard(TILE_COLUMNS, rows.device)
    signs = matrix[column, column >> 1]
    units = pad(rows, (0, -rows.shape[1] % TILE_COLUMNS)).unflatten(1, (-1, TILE_COLUMNS))
    return (units @ (signs[:, None] * matrix)).flatten(1)


def row_divisors(weight: Weight) -> Tensor:
    """What takes each row's largest mixed weight to the end of int8."""
    rows, step = weight.out_features, max(1, _WEIGHTS_AT_ONCE // weight.columns)
    parts = (cut_outputs(weight, start, min(start + step, rows)) for start in range(0, rows, step))
    largest = torch.cat([mixed(part.decode()).abs().amax(1) for part in parts])
    padded = pad(_LARGEST_LEVEL / largest.clamp(min=1e-30), (0, -rows % TILE_ROWS), value=1.0)
    if padded.is_cuda:  # a launch reads these without waiting for earlier kernels
        torch.cuda.current_stream(padded.device).synchronize()
    return padded.view(-1, TILE_ROWS)


KERNEL = EightBitKernel()
