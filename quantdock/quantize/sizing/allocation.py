"""The precision of each matrix, or its choices, and the config that tells a reader so."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from quantdock.checkpoint.config.names import TOKEN_ROWS
from quantdock.checkpoint.formats import quantization_config
from quantdock.quantize.recipe import Recipe
from quantdock.quantize.rounding.data_free import fitting_group_size
from quantdock.quantize.rounding.grid import Precision


@dataclass(frozen=True)
class Matrix:
    """One that can be packed."""

    path: str  # of its module in the model
    name: str  # in the output, once packed
    shape: tuple[int, int]
    unit: str  # those of one unit run as one product, so they get one width
    choices: tuple[Precision | None, ...]  # None leaves it dense
    bundle: str | None = None  # a larger unit, where the target engine has one


@dataclass(frozen=True)
class Allocation:
    recipe: Recipe
    matrices: tuple[Matrix, ...]
    tied: str | None  # the embedding that is the head too
    head: str | None  # in the model, tied or not
    unpacked: tuple[str, ...]  # the other linear layers of the blocks, by their names in the output

    def precision(self, matrix: Matrix, setting: Precision) -> Precision:
        inputs, size = matrix.shape[1], setting.group_size
        if self.recipe.method == "rotorquant":
            size = fitting_group_size(size, inputs)
        return Precision(setting.bits, inputs if size == -1 else min(size, inputs))

    def packed(self) -> dict[Matrix, Precision]:
        return {matrix: setting for matrix in self.matrices if (setting := matrix.choices[0])}

    def code_bytes(self) -> int:
        return sum(math.prod(m.shape) * each.bits for m, each in self.packed().items()) // 8

    def precisions(self) -> dict[str, Precision]:
        """By path."""
        return {each.path: self.precision(each, setting) for each, setting in self.packed().items()}

    def config(self, target: str, **extra: Any) -> dict[str, Any]:
        packed, usual = self.packed(), Precision(int(self.recipe.bits), self.recipe.group_size)
        if self.recipe.has_budget:
            ((usual, _),) = Counter(packed.values()).most_common(1)
        in_blocks = (each for each in self.matrices if each.path != self.head)
        dense = [m.name for m in in_blocks if m not in packed and not m.name.endswith(TOKEN_ROWS)]
        dense += self.unpacked
        if any(matrix.path == self.head for matrix in packed):
            extra["lm_head"] = True
        if target == "awq":
            return quantization_config(
                target, *usual, modules_to_not_convert=dense or None, **extra
            )
        dynamic: dict[str, Any] = {f"-:{re.escape(name)}$": {} for name in dense}
        for matrix, setting in packed.items():
            if setting != usual:
                dynamic[f"+:{re.escape(matrix.name)}$"] = setting._asdict()
        if dynamic:
            extra["dynamic"] = dynamic
        return quantization_config(target, *usual, **extra)
