"""An EXL3 weight in the lanes that ``native/exl3.h`` describes, and back."""

import torch
from torch import Tensor

from quantdock.kernels.cpu.scales import HeldScales
from quantdock.kernels.cpu.tiling import Sections, buffer_without_codes
from quantdock.weight import Layout
from quantdock.weight.exl3 import TILE, Exl3Weight


def pack_exl3(weight: Exl3Weight) -> Tensor:
    picks = weight.picks
    in_lanes = picks & ~24 | (picks & 8) << 1 | (picks & 16) >> 1
    scales = HeldScales.of_floats(weight.scales)
    buffer = buffer_without_codes(weight, len(weight.codes) * TILE, scales, in_lanes)
    streams = _streams(buffer, weight.layout)
    streams.copy_(_swapped(weight.codes).view(streams.shape))
    return buffer


def unpack_exl3(buffer: Tensor, layout: Layout) -> dict[str, Tensor]:
    scales = buffer[Sections.of(buffer).scales :].view(torch.float16)[: layout.out_features]
    words = _swapped(_streams(buffer, layout)).view(torch.int32)
    streams = words.view(-1, layout.columns // TILE, int(8 * layout.width))
    return {"codes": streams, "scales": scales.clone()}


def _swapped(words: Tensor) -> Tensor:
    """Between a stream's 32-bit words and its 16-bit ones, either way."""
    return words.contiguous().view(torch.int16).view(-1, 2).flip(1)


def _streams(buffer: Tensor, layout: Layout) -> Tensor:
    """A view in the weight's order: [pairs, 2 tiles, groups, 4 blocks, 2 tiles, 8 lanes, lines]."""
    sections = Sections.of(buffer)
    shorts = buffer[sections.codes : sections.scales].view(torch.int16)
    lines = shorts.view(-1, layout.groups, int(2 * layout.width), 4, 2, 8, 2)
    return lines.permute(0, 4, 1, 3, 6, 5, 2)
