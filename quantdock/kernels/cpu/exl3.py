"""An EXL3 weight in the lanes that ``native/exl3.h`` describes, and back."""

import torch
from torch import Tensor

from quantdock.kernels.cpu.tiling import Sections, buffer_without_codes
from quantdock.weight import Layout
from quantdock.weight.exl3 import TILE, Exl3Weight


def pack_exl3(weight: Exl3Weight) -> Tensor:
    picks = weight.picks
    in_lanes = picks & ~24 | (picks & 8) << 1 | (picks & 16) >> 1
    buffer = buffer_without_codes(weight, len(weight.codes) * TILE, weight.scales, in_lanes)
    streams = _streams(buffer, weight.layout)
    streams.copy_(weight.codes.view(streams.shape))
    return buffer


def unpack_exl3(buffer: Tensor, layout: Layout) -> tuple[Tensor, Tensor, None]:
    scales = buffer[Sections.of(buffer).scales :].view(torch.float16)[: layout.out_features]
    streams = _streams(buffer, layout).clone(memory_format=torch.contiguous_format)
    return streams.flatten(3).flatten(0, 1), scales.clone(), None


def _streams(buffer: Tensor, layout: Layout) -> Tensor:
    """A view in the weight's order: [pairs, 2 tiles, K / 16, 8 lanes, bits]."""
    sections = Sections.of(buffer)
    words = buffer[sections.codes : sections.scales].view(torch.int32)
    return words.view(-1, layout.columns // TILE, layout.bits, 2, 8).permute(0, 3, 1, 4, 2)
