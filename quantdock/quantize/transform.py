"""Equivalent transformations: move a scale per channel from a layer's input into its weights.

Every function maps a block's tensors, by name, to others that compute the same thing. They are
differentiable, and work in whatever dtype they are given.
"""

from __future__ import annotations

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.quantize.architectures import Architecture, Stage
from quantdock.quantize.grid import split_groups

Tensors = dict[str, Tensor]
_BALANCING_ROUNDS = 3
# Error feedback makes up for much of the noise on large inputs, so they need less protection.
_EXPOSURE = 0.6
_WIDEST_RATIO = 30.0  # keeps float16 activations and Gemma's 1 + weight in range


def per_query_head(scale: Tensor, repeats: int, head_dim: int) -> Tensor:
    """Repeat each key or value head's channels for the query heads that share it."""
    if repeats == 1:
        return scale
    return scale.view(-1, 1, head_dim).expand(-1, repeats, -1).flatten()


def per_value_head(values: Tensor, repeats: int, head_dim: int) -> Tensor:
    """Average over the query heads that share a value head."""
    if repeats == 1:
        return values
    return values.view(-1, repeats, head_dim).mean(1).flatten()


def centred(scale: Tensor) -> Tensor:
    """Bounded, with a typical value of 1. A channel that is zero or dead lands on a bound."""
    usable = scale[scale.isfinite() & (scale > 0)]
    if not len(usable):
        return torch.ones_like(scale)
    return (scale / usable.median()).nan_to_num(1.0).clamp(1 / _WIDEST_RATIO, _WIDEST_RATIO)


def balanced_scale(
    tensors: Tensors, stage: Stage, energies: Tensor, group_size: int, power: float, head_dim: int
) -> Tensor:
    """The scale ``a`` on the weights' columns that minimises a model of the rounding noise.

    A group's step grows with the ``power``-norm of ``w a``: 2 for a rotated group, more where the
    largest values set the range. The noise that it causes is amplified by ``sum(x^2 / a^2)``.
    """
    rows = torch.cat([tensors[f"{layer}.weight"] for layer in stage.layers])
    rows = rows / rows.square().mean(1, keepdim=True).sqrt().clamp(min=1e-20)
    powers, columns = split_groups(rows.abs() ** power, group_size), rows.shape[1]
    energies = split_groups((energies / energies.mean().clamp(min=1e-20)) ** _EXPOSURE, group_size)
    scale = rows.new_ones(columns // stage.repeats)

    def shared(groups: Tensor) -> Tensor:
        return per_value_head(groups.flatten()[:columns], stage.repeats, head_dim)

    for _ in range(_BALANCING_ROUNDS):
        now = split_groups(per_query_head(scale, stage.repeats, head_dim), group_size).clamp(
            min=1e-3
        )
        sums = (powers * now**power).sum(-1, keepdim=True).clamp(min=1e-20)
        steps = (sums ** (2 / power)).sum(0)
        exposure = (energies / now.square()).sum(-1, keepdim=True)
        growth = (powers * sums ** (2 / power - 1)).sum(0)
        scale = centred((shared(energies * steps) / shared(growth * exposure)) ** (1 / (power + 2)))
    return scale


def _divide_outputs(tensors: Tensors, name: str, scale: Tensor, offset: float = 0.0) -> Tensors:
    weight = tensors[f"{name}.weight"]
    weight = weight / scale[:, None] if weight.ndim == 2 else (weight + offset) / scale - offset
    changed = {f"{name}.weight": weight}
    if (bias := tensors.get(f"{name}.bias")) is not None:
        changed[f"{name}.bias"] = bias / scale
    return changed


def fold_scale(
    tensors: Tensors, architecture: Architecture, stage: Stage, scale: Tensor
) -> Tensors:
    """Divide the stage's input by a scale, which has one entry for each output of its producer."""
    assert stage.producer is not None
    columns = per_query_head(scale, stage.repeats, architecture.head_dim)
    readers = {f"{name}.weight": tensors[f"{name}.weight"] * columns for name in stage.readers}
    return (
        tensors
        | _divide_outputs(tensors, stage.producer, scale, architecture.norm_offset)
        | readers
    )


def fold_shift(
    tensors: Tensors, architecture: Architecture, stage: Stage, shift: Tensor
) -> Tensors:
    """Subtract a shift from the stage's input and add its effect to the readers' biases."""
    for name in (stage.producer, *stage.readers):
        if f"{name}.bias" not in tensors:
            raise QuantdockError(
                f"a learned shift needs a bias in {name}, and this model has none; "
                "use parameters that were trained for weights only"
            )
    columns = per_query_head(shift, stage.repeats, architecture.head_dim)
    changed = {f"{stage.producer}.bias": tensors[f"{stage.producer}.bias"] - shift}
    for name in stage.readers:
        changed[f"{name}.bias"] = tensors[f"{name}.bias"] + tensors[f"{name}.weight"] @ columns
    return tensors | changed


def fold_query_key(tensors: Tensors, architecture: Architecture, scale: Tensor) -> Tensors:
    """Multiply the keys by a scale and divide the queries that meet them."""
    query, key, _ = architecture.stages[0].layers
    repeats = len(tensors[f"{query}.weight"]) // len(scale)
    changed = _divide_outputs(tensors, query, per_query_head(scale, repeats, architecture.head_dim))
    changed[f"{key}.weight"] = tensors[f"{key}.weight"] * scale[:, None]
    if (bias := tensors.get(f"{key}.bias")) is not None:
        changed[f"{key}.bias"] = bias * scale
    return tensors | changed


def per_rotary_pair(scale: Tensor, head_dim: int) -> Tensor:
    """Give one value to channels i and i + head_dim / 2, which rotary embeddings mix."""
    return scale.view(-1, 1, head_dim // 2).expand(-1, 2, -1).flatten()
