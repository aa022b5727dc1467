"""EXL3 on the GPU: its streams as exl3.cuh reads them, and the scales and launch of mix.cu."""

import torch
from torch import Tensor

from quantdock.kernels.cuda.linear.launches import Tiled
from quantdock.kernels.cuda.linear.tiles import TILE_COLUMNS, from_loads, in_loads
from quantdock.kernels.cuda.linear.transform import CHUNK
from quantdock.kernels.cuda.runtime.driver import Gpu, function_of
from quantdock.weight import EXL3_AND_A_HALF, Layout
from quantdock.weight.exl3 import TILE, Exl3Weight

_THREADS = 128
_BLOCKS_PER_MULTIPROCESSOR = 32  # beyond that, a block takes several tokens


def pack_streams(weight: Exl3Weight) -> Tensor:
    """uint8 [tile rows, tile columns, code_bytes], as ``tiles.pack_codes`` gives."""
    rows, bits = len(weight.codes), weight.bits
    if weight.decoding == EXL3_AND_A_HALF:
        in_fours = weight.codes.unflatten(1, (-1, 4)).transpose(2, 3).contiguous()
        return in_fours.view(torch.uint8).view(rows, weight.columns // TILE_COLUMNS, -1)
    in_order = weight.codes.contiguous().view(torch.uint8).view(-1, 4).flip(1)
    lanes = in_order.view(-1, 8, 32, bits).flip(3).transpose(1, 2).flatten(2)
    return in_loads(lanes, bits).reshape(rows, -1, 256 * bits)


def pack_outputs(weight: Exl3Weight) -> tuple[Tensor, Tensor]:
    """Each row's scale, and the picks: none if the outputs are just the rows."""
    picks, rows = weight.picks.long(), len(weight.codes) * TILE
    scales = picks.new_zeros(rows, dtype=torch.float32)
    scales[picks] = weight.scales.float()
    is_whole = torch.equal(picks, torch.arange(rows, device=picks.device))
    return scales.view(-1, TILE), picks.new_empty(0) if is_whole else picks


def unpack(layer: Tiled, layout: Layout) -> dict[str, Tensor]:
    bits, scales, count = layout.bits, layer.divisors.flatten(), int(8 * layout.width)
    if layout.decoding == EXL3_AND_A_HALF:
        words = layer.codes.view(torch.int32).view(-1, count, 4).transpose(1, 2)
    else:
        in_order = from_loads(layer.codes, bits).view(-1, 32, 8, bits).transpose(1, 2).flip(3)
        words = in_order.reshape(-1, 4).flip(1).view(torch.int32)
    words = words.reshape(len(layer.codes), -1, count)
    return {"codes": words, "scales": scales[layer.picks] if layer.picks.numel() else scales}


def padded_layout(layer: Tiled, layout: Layout) -> Layout:
    """A shard or a padded layer works out all of the rows that its outputs are mixed with."""
    if not layer.picks.numel():
        return layout
    return layout._replace(out_features=layer.codes.shape[-3] * TILE)


def mix(
    gpu: Gpu,
    y: Tensor,
    layer: Tiled,
    bias: Tensor | None = None,
    experts: Tensor | None = None,
) -> Tensor:
    """In place. ``experts`` has an entry for each row of ``y``."""
    tokens, chunks = len(y), y.shape[1] // CHUNK
    parts = -(-chunks // _THREADS)
    busy = -(-_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors // parts)
    if tokens:
        function_of(gpu, "linear/mix.cu", y.dtype).launch(
            (min(tokens, busy) if experts is None else tokens, parts, 1),
            _THREADS,
            (y, layer.divisors, layer.constants, bias, experts),
            (tokens, chunks, layer.count_of_experts),
        )
    return y
