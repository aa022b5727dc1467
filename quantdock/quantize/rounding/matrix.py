"""From a matrix and the second moment of its input to a packed weight, in each method's way."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from quantdock.quantize.recipe import Recipe
from quantdock.quantize.rounding.channel_scales import balanced_scale, levelled
from quantdock.quantize.rounding.data_free import draw_rotation
from quantdock.quantize.rounding.gptq import Rounder
from quantdock.quantize.rounding.grid import Precision, search_affine, search_codebook
from quantdock.quantize.rounding.rows import round_in_turns
from quantdock.quantize.rounding.trellis import round_streams
from quantdock.weight import Weight
from quantdock.weight.trellis import STREAM

# Which norm of a group its best clipping follows: the fewer the bits, the more is clipped.
CLIPPING_POWER = {2: 4.0, 3: 6.0, 4: 8.0, 8: 8.0}


def gets_trellis(precision: Precision, recipe: Recipe) -> bool:
    """A layer whose groups are too small for a stream keeps the plain codebook."""
    return recipe.asks_for_trellis and precision.group_size >= STREAM


class Rounding:
    """For all of ``matrices``, which read one input with these ``energies``."""

    def __init__(
        self, precision: Precision, recipe: Recipe, matrices: list[Tensor], energies: Tensor
    ) -> None:
        self._precision, self._recipe, self._rotation = precision, recipe, None
        if recipe.method == "rotorquant":
            size = precision.group_size
            scale = balanced_scale(matrices, energies, size, 2)
            if gets_trellis(precision, recipe):
                scale = levelled(scale, matrices, size)
            self._rotation = draw_rotation(recipe.rotation, size, 1 / scale, recipe.seed)

    def solve(
        self,
        hessian: Tensor,
        targets: list[Tensor],
        sweeps: int = 1,
        output_moments: Sequence[Tensor] = (),
    ) -> Weight:
        """The targets' rows are rounded together, which shares the column loop."""
        precision, rotation = self._precision, self._rotation
        if rotation:
            hessian = rotation.apply(rotation.apply(hessian).T)
            targets = [rotation.to_rotated_basis(target) for target in targets]
        rows = torch.cat(targets)
        if rotation and gets_trellis(precision, self._recipe):
            search = partial(round_streams, hessian=hessian, bits=precision.bits, rotation=rotation)
            return round_in_turns(rows, output_moments, search) if output_moments else search(rows)
        rounder = Rounder(hessian)
        if rotation:
            grid = search_codebook(rows, rounder.importance, *precision)
        else:
            grid = search_affine(rows, rounder.importance, *precision, self._recipe.symmetric)
        grid, levels = rounder.round(rows, grid, sweeps)
        return grid.to_weight(levels, rotation)
