"""From a matrix and the second moment of its input to a packed weight, in each method's way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from quantdock.quantize.recipe import Recipe
from quantdock.quantize.rounding.channel_scales import balanced_scale, levelled
from quantdock.quantize.rounding.data_free import draw_rotation
from quantdock.quantize.rounding.gptq import Rounder
from quantdock.quantize.rounding.grid import (
    Grid,
    Precision,
    affine_grid,
    group_range,
    search_affine,
    search_codebook,
    split_groups,
)
from quantdock.quantize.rounding.trellis import round_streams
from quantdock.weight import Weight
from quantdock.weight.rotation import Rotation
from quantdock.weight.sharding import cut_outputs
from quantdock.weight.trellis import STREAM

Key = TypeVar("Key")

# Which norm of a group its best clipping follows: the fewer the bits, the more is clipped.
CLIPPING_POWER = {2: 4.0, 3: 6.0, 4: 8.0, 8: 8.0}


@dataclass(frozen=True)
class Rounding:
    """How to quantize one layer."""

    precision: Precision
    choose_grid: Callable[[Tensor, Tensor], Grid]  # from the weight and each column's importance
    rotation: Rotation | None = None
    has_trellis: bool = False  # which needs no grid


def affine_rounding(precision: Precision, recipe: Recipe) -> Rounding:
    return Rounding(
        precision, partial(search_affine, **precision._asdict(), symmetric=recipe.symmetric)
    )


def gets_trellis(precision: Precision, recipe: Recipe) -> bool:
    """A layer whose groups are too small for a stream keeps the plain codebook."""
    return recipe.asks_for_trellis and precision.group_size >= STREAM


def rotated_rounding(
    precision: Precision, recipe: Recipe, matrices: list[Tensor], energies: Tensor
) -> Rounding:
    """For all of ``matrices``, which read one input with these ``energies``."""
    size, has_trellis = precision.group_size, gets_trellis(precision, recipe)
    scale = balanced_scale(matrices, energies, size, 2)
    if has_trellis:
        scale = levelled(scale, matrices, size)
    rotation = draw_rotation(recipe.rotation, size, 1 / scale, recipe.seed)
    return Rounding(
        precision, partial(search_codebook, **precision._asdict()), rotation, has_trellis
    )


def round_to_nearest(matrix: Tensor, precision: Precision, symmetric: bool) -> Weight:
    low, high = group_range(split_groups(matrix, precision.group_size), symmetric)
    grid = affine_grid(low, high, *precision, symmetric)
    return grid.to_weight(grid.round(matrix))


def solve(
    hessian: Tensor,
    targets: Mapping[Key, Tensor],
    roundings: Mapping[Key, Rounding],
    sweeps: int = 1,
) -> dict[Key, Weight]:
    """Layers of one width and group size are rounded together, which shares the column loop."""
    alike = defaultdict(list)
    for layer in targets:
        alike[roundings[layer].precision].append(layer)
    weights = {}
    for layers in alike.values():
        own, matrices = hessian, [targets[layer] for layer in layers]
        if rotation := roundings[layers[0]].rotation:
            own = rotation.apply(rotation.apply(hessian).T)
            matrices = [rotation.to_rotated_basis(matrix) for matrix in matrices]
        if roundings[layers[0]].has_trellis:
            assert rotation is not None
            joined = round_streams(
                torch.cat(matrices), own, roundings[layers[0]].precision.bits, rotation
            )
        else:
            rounder = Rounder(own)
            grids = [
                roundings[layer].choose_grid(matrix, rounder.importance)
                for layer, matrix in zip(layers, matrices, strict=True)
            ]
            grid, levels = rounder.round(torch.cat(matrices), Grid.stack(grids), sweeps)
            joined = grid.to_weight(levels, rotation)
        start = 0
        for layer, matrix in zip(layers, matrices, strict=True):
            weights[layer] = cut_outputs(joined, start, start := start + len(matrix))
    return weights
