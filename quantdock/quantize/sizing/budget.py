"""The best mix of widths that fits a size, or an average number of bits."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from quantdock.checkpoint.formats import TARGETS
from quantdock.errors import QuantdockError
from quantdock.memory import size_text
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.recipe import Recipe
from quantdock.quantize.rounding.grid import Precision
from quantdock.quantize.rounding.matrix import gets_trellis
from quantdock.quantize.sizing.allocation import Allocation, Matrix
from quantdock.weight.synthetic import random_weight, with_trellis

Costs = Mapping[str, Sequence[float]]  # by a matrix's path, for each of its choices

_CELLS = 1 << 16  # into which the room is divided; each unit wastes under one
_HEADER_BYTES = 96  # for each tensor, besides its name
_DENSE_BITS = 16


class Budget:
    def __init__(self, model: StreamedModel, allocation: Allocation) -> None:
        """Refuses one that nothing fits."""
        self._model, self._allocation = model, allocation
        self._units: dict[object, list[Matrix]] = defaultdict(list)
        for matrix in allocation.matrices:
            widths = tuple(stated and stated.bits for stated in matrix.choices)
            self._units[matrix.bundle or matrix.unit, widths].append(matrix)
        stored = model.stored_tensors()
        self._dense_bytes = sum(
            model.stored.tensors[source].nbytes + len(name) + _HEADER_BYTES
            for name, source in stored.items()
        )
        recipe = allocation.recipe
        self._room = (
            self._spare_bytes(recipe.size) if recipe.size else self._spare_bits(recipe.bits)
        )

    def file_bytes(self, allocation: Allocation) -> int:
        """Of the weight files, or a little more."""
        return self._dense_bytes + sum(self._growth(*each) for each in allocation.packed().items())

    def choose(self, costs: Costs) -> tuple[Allocation, float]:
        """With what it costs."""
        units = list(self._units.values())
        losses = [np.sum([costs.get(m.path, [0.0]) for m in unit], 0) for unit in units]
        picks = best_mix([self._loads(unit) for unit in units], losses, self._room)
        chosen = {m.path: m.choices[i] for unit, i in zip(units, picks, strict=True) for m in unit}
        matrices = tuple(replace(m, choices=(chosen[m.path],)) for m in self._allocation.matrices)
        cost = sum(loss[pick] for loss, pick in zip(losses, picks, strict=True))
        return replace(self._allocation, matrices=matrices), cost

    def _growth(self, matrix: Matrix, stated: Precision | None) -> int:
        """What packing a matrix adds to the files, which is less than nothing."""
        if stated is None:
            return 0
        recipe, source = self._allocation.recipe, self._model.sources[f"{matrix.path}.weight"]
        precision = self._allocation.precision(matrix, stated)
        size, tensors = _packed_size(matrix.shape, precision, recipe)
        dense = math.prod(matrix.shape) * self._model.stored.tensors[source.stored].itemsize
        return size + tensors * (len(matrix.name) + _HEADER_BYTES) - dense

    def _loads(self, unit: list[Matrix]) -> list[int]:
        """What each choice takes of the budget."""

        def load(matrix: Matrix, stated: Precision | None) -> int:
            if self._allocation.recipe.size:
                return self._growth(matrix, stated)
            bits = stated.bits if stated else _DENSE_BITS * any(matrix.choices)
            return bits * math.prod(matrix.shape)

        return [sum(load(m, m.choices[i]) for m in unit) for i in range(len(unit[0].choices))]

    def _least(self) -> int:
        return sum(min(self._loads(unit)) for unit in self._units.values())

    def _spare_bytes(self, size: int) -> int:
        if size < (least := self._dense_bytes + self._least()):
            raise QuantdockError(
                f"no mix of widths fits in {size:,} bytes: the smallest possible size is "
                f"{size_text(least)} (--size {least})"
            )
        if size >= self._dense_bytes:
            raise QuantdockError(
                f"the model fits in that size as it is, at {size_text(self._dense_bytes)}"
            )
        return size - self._dense_bytes

    def _spare_bits(self, average: float) -> int:
        weights = sum(math.prod(m.shape) for m in self._allocation.matrices if any(m.choices))
        if self._allocation.recipe.has_budget and average * weights < self._least():
            raise QuantdockError(
                f"no mix of widths averages {average} bits beside those that are fixed: the "
                f"smallest possible is --bits {math.ceil(100 * self._least() / weights) / 100}"
            )
        return int(average * weights)


@functools.cache
def _packed_size(shape: tuple[int, int], precision: Precision, recipe: Recipe) -> tuple[int, int]:
    """Bytes and tensors, as the format itself writes them. They grow in step with the rows."""
    rotation = recipe.rotation if recipe.method == "rotorquant" else None
    write = TARGETS[recipe.layout].write
    has_trellis = gets_trellis(precision, recipe)
    with torch.random.fork_rng(devices=[]):
        weights = [
            random_weight(rows, shape[1], *precision, symmetric=recipe.symmetric, rotation=rotation)
            for rows in (32, 64)
        ]
    one, two = (write(with_trellis(each) if has_trellis else each).values() for each in weights)
    first, second = (sum(tensor.nbytes for tensor in each) for each in (one, two))
    return first + (second - first) * (-(-shape[0] // 32) - 1), len(one)


def best_mix(
    loads: Sequence[Sequence[int]], losses: Sequence[Sequence[float]], room: int
) -> list[int]:
    """One choice for each unit, with the least loss in all, by dynamic programming."""
    room -= sum(min(each) for each in loads)
    cell = max(1, -(-room // _CELLS))
    steps = [[-(-(load - min(each)) // cell) for load in each] for each in loads]
    least = np.zeros(room // cell + 1)  # with so many cells to spend on the units so far
    best = []
    for own_steps, own_losses in zip(steps, losses, strict=True):
        tried = np.full((len(own_steps), len(least)), np.inf)
        for row, step, loss in zip(tried, own_steps, own_losses, strict=True):
            row[step:] = least[: max(0, len(least) - step)] + loss
        best.append(tried.argmin(0).astype(np.uint8))
        least = tried.min(0)
    picks, left = [], len(least) - 1
    for own_steps, own_best in zip(steps[::-1], best[::-1], strict=True):
        picks.append(int(own_best[left]))
        left -= own_steps[picks[-1]]
    return picks[::-1]
