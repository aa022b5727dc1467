"""Which scale for each input channel makes a layer easiest to round."""

import torch
from torch import Tensor

from quantdock.quantize.rounding.folds import Fold, per_channel, per_column
from quantdock.quantize.rounding.grid import split_groups

_BALANCING_ROUNDS = 3
# Error feedback makes up for much of the noise on large inputs, so they need less protection.
_EXPOSURE = 0.6
_MOST_ROWS = 1 << 15  # of a mixture's experts: a sample settles one scale for each column
WIDEST_RATIO = 30.0  # keeps float16 activations and Gemma's 1 + weight in range


def centred(scale: Tensor) -> Tensor:
    """Bounded, with a typical value of 1. A channel that is zero or dead lands on a bound."""
    usable = scale[scale.isfinite() & (scale > 0)]
    if not len(usable):
        return torch.ones_like(scale)
    return (scale / usable.median()).nan_to_num(1.0).clamp(1 / WIDEST_RATIO, WIDEST_RATIO)


def _unit_rows(weights: list[Tensor]) -> Tensor:
    stride = -(-sum(map(len, weights)) // _MOST_ROWS)
    rows = torch.cat([weight[::stride] for weight in weights])
    return rows / rows.square().mean(1, keepdim=True).sqrt().clamp(min=1e-20)


def levelled(scale: Tensor, weights: list[Tensor], group_size: int) -> Tensor:
    """The same within each group, but with all groups of one size, for rows that have one step."""
    rows = _unit_rows([_unit_rows(weights) * scale])
    sizes = split_groups(rows.square().mean(0), group_size).mean(1).sqrt()
    return scale / centred(sizes).repeat_interleave(group_size)


def balanced_scale(
    weights: list[Tensor], energies: Tensor, group_size: int, power: float, fold: Fold | None = None
) -> Tensor:
    """The scale ``a`` on the weights' columns that minimises a model of the rounding noise.

    A group's step grows with the ``power``-norm of ``w a``: 2 for a rotated group, more where the
    largest values set the range. The noise that it causes is amplified by ``sum(x^2 / a^2)``.
    """
    rows = _unit_rows(weights)
    powers, columns = split_groups(rows.abs() ** power, group_size), rows.shape[1]
    energies = split_groups((energies / energies.mean().clamp(min=1e-20)) ** _EXPOSURE, group_size)
    scale = rows.new_ones(columns if fold is None else fold.channels)

    def shared(groups: Tensor) -> Tensor:
        return per_channel(groups.flatten()[:columns], fold)

    for _ in range(_BALANCING_ROUNDS):
        now = split_groups(per_column(scale, fold), group_size).clamp(min=1e-3)
        sums = (powers * now**power).sum(-1, keepdim=True).clamp(min=1e-20)
        steps = (sums ** (2 / power)).sum(0)
        exposure = (energies / now.square()).sum(-1, keepdim=True)
        growth = (powers * sums ** (2 / power - 1)).sum(0)
        scale = centred((shared(energies * steps) / shared(growth * exposure)) ** (1 / (power + 2)))
    return scale
