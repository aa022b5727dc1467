"""EXL3 on the GPU: its streams as exl3.cuh reads them, and the tables and launch of mix.cu."""

from functools import cache

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.kernels.cuda.driver import Function, Gpu
from quantdock.kernels.cuda.launches import Packed, decode_macros
from quantdock.kernels.cuda.tiles import Encoding, from_loads, in_loads
from quantdock.kernels.cuda.transform import CHUNK
from quantdock.weight import Layout
from quantdock.weight.exl3 import TILE, Exl3Weight

_THREADS = 128
_BLOCKS_PER_MULTIPROCESSOR = 32  # beyond that, a block takes several tokens


def pack_streams(weight: Exl3Weight) -> Tensor:
    """uint8 [tile rows, tile columns, code_bytes], as ``tiles.pack_codes`` gives."""
    rows, bits = len(weight.codes), weight.bits
    in_order = weight.codes.contiguous().view(torch.uint8).view(-1, 4).flip(1)
    lanes = in_order.view(-1, 8, 32, bits).flip(3).transpose(1, 2).flatten(2)
    return in_loads(lanes, bits).reshape(rows, -1, 256 * bits)


def pack_outputs(weight: Exl3Weight) -> tuple[Tensor, Tensor]:
    """For each row of the product, its scale and its place among the outputs."""
    picks, rows = weight.picks.long(), len(weight.codes) * TILE
    if len(picks.unique()) != len(picks):
        raise QuantdockError("the cuda kernel cannot give one row of an EXL3 layer as two outputs")
    scales, places = picks.new_zeros(rows, dtype=torch.float32), weight.picks.new_full((rows,), -1)
    scales[picks] = weight.scales.float()
    places[picks] = torch.arange(len(picks), dtype=places.dtype, device=places.device)
    return scales.view(-1, TILE), places


def unpack(layer: Packed, layout: Layout) -> tuple[Tensor, Tensor, None]:
    bits = layout.bits
    in_order = from_loads(layer.codes, bits).view(-1, 32, 8, bits).transpose(1, 2).flip(3)
    words = in_order.reshape(-1, 4).flip(1).view(torch.int32)
    scales = layer.divisors.flatten()[layer.places.argsort()[-layout.out_features :]]
    return words.view(len(layer.codes), -1, 8 * bits), scales, None


def product_layout(layer: Packed, layout: Layout) -> Layout:
    """A shard multiplies all of the rows that its outputs are mixed from."""
    return layout._replace(out_features=layer.places.shape[-1]) if layout.is_exl3 else layout


@cache
def _function(gpu: Gpu, encoding: Encoding, dtype: torch.dtype) -> Function:
    return Function("mix", decode_macros(encoding, dtype), gpu, most_shared_memory=True)


def mix(
    gpu: Gpu,
    products: Tensor,
    layer: Packed,
    layout: Layout,
    encoding: Encoding,
    bias: Tensor | None = None,
    experts: Tensor | None = None,
) -> Tensor:
    """``experts`` has an entry for each row of ``products``."""
    tokens, chunks = len(products), products.shape[1] // CHUNK
    y, parts = products.new_empty(tokens, layout.out_features), -(-chunks // _THREADS)
    busy = -(-_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors // parts)
    if tokens:
        _function(gpu, encoding, y.dtype).launch(
            (min(tokens, busy) if experts is None else tokens, parts, 1),
            _THREADS,
            (products, layer.places, layer.divisors, layer.constants, bias, experts, y),
            (tokens, chunks, layout.out_features, len(layer.codes)),
        )
    return y
