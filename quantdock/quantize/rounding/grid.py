"""The values that each group of weights may take, and how to choose them.

A weight is ``level * scale``. Levels are ``code - zero`` on an affine grid, or entries of the
Gaussian codebook. They are kept as floats until `Grid.to_weight`.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.weight import MAX_LEVEL, Weight, gaussian_codebook
from quantdock.weight.rotation import Rotation

_SCALE_RANGE = (2.0**-24, 65504.0)  # what float16 holds, without zero
# Fractions of a group's full range that the searches try.
_CLIPPINGS = {
    2: (0.4, 0.48, 0.56, 0.64, 0.72, 0.8, 0.9, 1.0),
    3: (0.62, 0.7, 0.76, 0.82, 0.88, 0.94, 1.0),
    4: (0.78, 0.84, 0.88, 0.92, 0.95, 0.98, 1.01),
    8: (1.0,),
}
# Multiples of the scale that suits a Gaussian of the group's root mean square.
_SPREADS = {
    2: (0.85, 1.0, 1.15, 1.4),
    3: (0.8, 0.9, 1.0, 1.1, 1.2, 1.35, 1.6),
    4: (0.75, 0.82, 0.89, 0.96, 1.03, 1.1, 1.2, 1.32, 1.5, 1.8),
}


class Precision(NamedTuple):
    bits: int
    group_size: int  # a config may say -1, or more than a layer's inputs; rounding is never told so


def split_groups(matrix: Tensor, group_size: int) -> Tensor:
    """[..., K] -> [..., G, g], with zeros to fill a short last group."""
    if short := -matrix.shape[-1] % group_size:
        matrix = torch.nn.functional.pad(matrix, (0, short))
    return matrix.unflatten(-1, (-1, group_size))


def storable(scales: Tensor) -> Tensor:
    """The nearest positive float16 values, so that codes are chosen for the scales as stored."""
    return scales.clamp(*_SCALE_RANGE).half().float()


@functools.cache
def _code_table(bits: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The nearest code and level for each unit interval: odd levels have whole midpoints."""
    levels = gaussian_codebook(bits).float()
    centres = torch.arange(-MAX_LEVEL, MAX_LEVEL + 1, dtype=torch.float32, device="cpu") + 0.5
    codes = (centres[:, None] - levels).abs().argmin(1)
    return codes.to(device, torch.uint8), levels[codes].to(device)


def _look_up(table: Tensor, values: Tensor) -> Tensor:
    index = (values + MAX_LEVEL).clamp_(0, 2 * MAX_LEVEL).int()
    return table.index_select(0, index.flatten()).view(values.shape)


def nearest_level(values: Tensor, bits: int, zeros: Tensor | None) -> Tensor:
    """Round values given in units of the scale. Without zero points the levels are the codebook."""
    if zeros is None:
        return _look_up(_code_table(bits, values.device)[1], values)
    return values.round().add_(zeros).clamp_(0, (1 << bits) - 1).sub_(zeros)


@dataclass(frozen=True)
class Grid:
    bits: int
    group_size: int
    scales: Tensor  # float32 [N, G]
    zeros: Tensor | None  # float32 [N, G], whole numbers; None for the codebook

    def round(self, weight: Tensor) -> Tensor:
        """The nearest levels, [N, K]."""
        values = split_groups(weight, self.group_size) / self.scales[..., None]
        zeros = None if self.zeros is None else self.zeros[..., None]
        return nearest_level(values, self.bits, zeros).flatten(1)[:, : weight.shape[1]]

    def values(self, levels: Tensor) -> Tensor:
        groups = split_groups(levels, self.group_size) * self.scales[..., None]
        return groups.flatten(1)[:, : levels.shape[1]]

    def quantize(self, weight: Tensor, rotation: Rotation | None = None) -> Weight:
        return self.to_weight(self.round(weight), rotation)

    def to_weight(self, levels: Tensor, rotation: Rotation | None = None) -> Weight:
        columns = levels.shape[1]
        shape = (self.bits, self.group_size, columns)
        if self.zeros is None:
            codes = _look_up(_code_table(self.bits, levels.device)[0], levels)
            codebook = gaussian_codebook(self.bits).to(levels.device)
            return Weight(*shape, codes, self.scales.half(), codebook=codebook, rotation=rotation)
        shifted = split_groups(levels, self.group_size) + self.zeros[..., None]
        codes = shifted.flatten(1)[:, :columns].to(torch.uint8).contiguous()
        return Weight(*shape, codes, self.scales.half(), self.zeros.to(torch.int16))


def group_range(groups: Tensor, symmetric: bool = False) -> tuple[Tensor, Tensor]:
    """Each group's least and greatest value, widened to hold zero, which every grid does."""
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    return low, high


def range_to_grid(low: Tensor, high: Tensor, bits: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    """Unrounded scales and zero points for a range. Differentiable, for learned clipping.

    Zero points stay at 1 or more: GPTQ stores them less one, and readers disagree about a 0.
    """
    top = (1 << bits) - 1
    scales = torch.maximum((high - low) / top, high / (top - 0.5)).clamp(*_SCALE_RANGE)
    if symmetric:
        return scales, torch.full_like(scales, 1 << (bits - 1))
    return scales, (-low / scales).clamp(1, top)


def affine_grid(low: Tensor, high: Tensor, bits: int, group_size: int, symmetric: bool) -> Grid:
    scales, zeros = range_to_grid(low, high, bits, symmetric)
    return Grid(bits, group_size, storable(scales), zeros.round())


def round_to_nearest(matrix: Tensor, precision: Precision, symmetric: bool) -> Weight:
    low, high = group_range(split_groups(matrix, precision.group_size), symmetric)
    return affine_grid(low, high, *precision, symmetric).quantize(matrix)


def _row_chunks(weight: Tensor) -> tuple[Tensor, ...]:
    """Pieces that stay in a CPU's cache, or bound the scratch on a GPU."""
    elements = 1 << (17 if weight.device.type == "cpu" else 24)
    return weight.split(max(1, elements // weight.shape[1]))


def search_affine(
    weight: Tensor, importance: Tensor, bits: int, group_size: int, symmetric: bool
) -> Grid:
    """For each group, the clipping with the least squared error, weighted by column."""
    emphasis = split_groups(importance, group_size)
    top = (1 << bits) - 1
    found = []
    for rows in _row_chunks(weight):
        groups = split_groups(rows, group_size)
        low, high = group_range(groups, symmetric)
        full, _ = range_to_grid(low, high, bits, symmetric)
        tried = []
        for clipping in _CLIPPINGS[bits]:
            scales = storable(full * clipping)
            values = groups / scales[..., None]
            centre = top / 2 - (low + high) / (2 * scales)
            for zeros in (centre.ceil(),) if symmetric else (centre.floor(), centre.floor() + 1):
                zeros = zeros.clamp(1, top)
                missed = nearest_level(values, bits, zeros[..., None]).sub_(values)
                error = missed.square_().mul_(emphasis).sum(-1) * scales.square()
                tried.append(torch.stack([error, scales, zeros]))
        found.append(_least_error(tried))
    return Grid(bits, group_size, *torch.cat(found, 1))


def search_codebook(weight: Tensor, importance: Tensor | None, bits: int, group_size: int) -> Grid:
    """For each group, try several scales, refit each by least squares and keep the best."""
    unit = {2: 11.2, 3: 12.4, 4: 23.0}[bits]  # the codebook's levels per standard deviation
    emphasis = None if importance is None else split_groups(importance, group_size)
    found = []
    for rows in _row_chunks(weight):
        groups = split_groups(rows, group_size)
        gaussian = storable(groups.square().mean(-1).sqrt() / unit)
        values = groups / gaussian[..., None]
        tried = []
        for spread in _SPREADS[bits]:
            levels = nearest_level(values / spread, bits, None)
            weighted = levels if emphasis is None else levels * emphasis
            overlap = (weighted * values).sum(-1)
            refitted = overlap / (weighted * levels).sum(-1)
            tried.append(torch.stack([-overlap * refitted, refitted]))
        found.append(storable(_least_error(tried)[0] * gaussian))
    return Grid(bits, group_size, torch.cat(found), None)


def _least_error(tried: list[Tensor]) -> Tensor:
    """From candidates stacked as (error, *settings), each group's best settings."""
    best = tried[0]
    for candidate in tried[1:]:
        best = torch.where(candidate[0] < best[0], candidate, best)
    return best[1:]
