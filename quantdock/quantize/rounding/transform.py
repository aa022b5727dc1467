"""Equivalent transformations: move a scale per channel from a layer's input into its weights.

Every function maps a block's tensors, by name, to others that compute the same thing. They are
differentiable, and work in whatever dtype they are given.
"""

from __future__ import annotations

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.quantize.model.anatomy import Fold, QueryKey
from quantdock.quantize.rounding.grid import split_groups

Tensors = dict[str, Tensor]
_BALANCING_ROUNDS = 3
# Error feedback makes up for much of the noise on large inputs, so they need less protection.
_EXPOSURE = 0.6
_MOST_ROWS = 1 << 15  # of a mixture's experts: a sample settles one scale for each column
WIDEST_RATIO = 30.0  # keeps float16 activations and Gemma's 1 + weight in range


def per_column(scale: Tensor, fold: Fold | None) -> Tensor:
    """From a value for each of the producer's channels to one for each input of the readers."""
    return scale if fold is None else _repeat_heads(scale, fold.repeats, fold.head_dim)


def per_channel(values: Tensor, fold: Fold | None) -> Tensor:
    """Average over the readers' inputs that come from one channel."""
    if fold is None or fold.repeats == 1:
        return values
    return values.view(-1, fold.repeats, fold.head_dim).mean(1).flatten()


def _repeat_heads(scale: Tensor, repeats: int, head_dim: int) -> Tensor:
    if repeats == 1:
        return scale
    return scale.view(-1, 1, head_dim).expand(-1, repeats, -1).flatten()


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


def _divide_outputs(tensors: Tensors, name: str, scale: Tensor, offset: float = 0.0) -> Tensors:
    """The last ones, as a fused layer has its values, or its up projection, there."""
    weight = tensors[f"{name}.weight"]
    scale = torch.nn.functional.pad(scale, (len(weight) - len(scale), 0), value=1.0)
    weight = weight / scale[:, None] if weight.ndim == 2 else (weight + offset) / scale - offset
    changed = {f"{name}.weight": weight}
    if (bias := tensors.get(f"{name}.bias")) is not None:
        changed[f"{name}.bias"] = bias / scale
    return changed


def fold_scale(tensors: Tensors, fold: Fold, scale: Tensor) -> Tensors:
    """Divide the readers' input by a scale, which has one entry for each channel."""
    columns = per_column(scale, fold)
    readers = {f"{name}.weight": tensors[f"{name}.weight"] * columns for name in fold.readers}
    return tensors | _divide_outputs(tensors, fold.producer, scale, fold.offset) | readers


def fold_shift(tensors: Tensors, fold: Fold, shift: Tensor) -> Tensors:
    """Subtract a shift from the readers' input and add its effect to their biases."""
    for name in (fold.producer, *fold.readers):
        if f"{name}.bias" not in tensors:
            raise QuantdockError(
                f"a learned shift needs a bias in {name}, and this model has none; "
                "use parameters that were trained for weights only"
            )
    columns = per_column(shift, fold)
    changed = {f"{fold.producer}.bias": tensors[f"{fold.producer}.bias"] - shift}
    for name in fold.readers:
        changed[f"{name}.bias"] = tensors[f"{name}.bias"] + tensors[f"{name}.weight"] @ columns
    return tensors | changed


def fold_query_key(tensors: Tensors, pair: QueryKey, scale: Tensor) -> Tensors:
    """Multiply the keys by a scale and divide the queries that meet them."""
    repeats = len(tensors[f"{pair.query}.weight"]) // len(scale)
    changed = _divide_outputs(tensors, pair.query, _repeat_heads(scale, repeats, pair.head_dim))
    changed[f"{pair.key}.weight"] = tensors[f"{pair.key}.weight"] * scale[:, None]
    if (bias := tensors.get(f"{pair.key}.bias")) is not None:
        changed[f"{pair.key}.bias"] = bias * scale
    return tensors | changed


def per_key_channel(scale: Tensor, pair: QueryKey) -> Tensor:
    """Give one value to channels i and i + head_dim / 2, where rotary embeddings mix them."""
    assert pair.tied_channels is not None
    return _repeat_heads(scale, pair.tied_channels, pair.head_dim // pair.tied_channels)
