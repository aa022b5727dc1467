"""Which layers a recipe quantizes and how, and the config that tells a reader so."""

from __future__ import annotations

import math
import re
import warnings
from dataclasses import dataclass
from typing import Any

from quantdock.checkpoint.formats import quantization_config
from quantdock.errors import CheckpointWarning, QuantdockError
from quantdock.quantize.data_free import WIDTHS, fitting_group_size
from quantdock.quantize.model import StreamedModel
from quantdock.quantize.recipe import Recipe
from quantdock.quantize.task import Scheme

_WORD = 32  # GPTQ and AWQ readers want both sides of a layer to be a multiple of this


@dataclass(frozen=True)
class Allocation:
    recipe: Recipe
    stated: dict[str, tuple[int, int] | None]  # by full name, as the config will say; None is dense
    schemes: dict[str, Scheme]

    def config(self, target: str, **extra: Any) -> dict[str, Any]:
        bits, size = self.recipe.bits, self.recipe.group_size
        if target == "awq":
            dense = [name for name, settings in self.stated.items() if settings is None]
            return quantization_config(
                target, bits, size, modules_to_not_convert=dense or None, **extra
            )
        dynamic: dict[str, Any] = {}
        for name, settings in self.stated.items():
            if settings is None:
                dynamic[f"-:{re.escape(name)}$"] = {}
            elif settings != (bits, size):
                dynamic[f"+:{re.escape(name)}$"] = {"bits": settings[0], "group_size": settings[1]}
        if dynamic:
            extra["dynamic"] = dynamic
        return quantization_config(target, bits, size, **extra)


def allocate(model: StreamedModel, recipe: Recipe) -> Allocation:
    architecture = model.architecture
    prefixes = [f"{architecture.blocks}.{index}." for index in range(len(model.blocks))]
    shapes = {p + n: model.shapes[f"{p}{n}.weight"] for p in prefixes for n in architecture.layers}
    for rule in recipe.layers:
        if not any(rule.matches(name) for name in shapes):
            raise QuantdockError(
                f"the recipe's pattern {rule.match!r} matches no layer; "
                f"their names are like {next(iter(shapes))}"
            )
    stated = {name: recipe.settings_of(name) for name in shapes}
    if odd := [n for n, shape in shapes.items() if stated[n] and any(s % _WORD for s in shape)]:
        warnings.warn(
            f"{len(odd)} layers stay dense, as their sides are no multiples of {_WORD}: "
            f"{odd[0]} is {list(shapes[odd[0]])}",
            CheckpointWarning,
            stacklevel=2,
        )
        stated |= dict.fromkeys(odd)
    packed = {name: settings for name, settings in stated.items() if settings is not None}
    if not packed:
        raise QuantdockError("the recipe leaves no layer to quantize")
    _check_widths(recipe, packed)
    if recipe.method == "awq":
        size = _awq_group_size(recipe.group_size, [shapes[name][1] for name in packed])
        recipe = recipe.model_copy(update={"group_size": size})
        packed = dict.fromkeys(packed, (4, size))
    schemes = {}
    for name, (bits, size) in packed.items():
        inputs = shapes[name][1]
        if recipe.method == "rotorquant":
            size = fitting_group_size(size, inputs)
        schemes[name] = Scheme(bits, inputs if size == -1 else min(size, inputs))
    routers = [p + stage.router for p in prefixes for stage in architecture.stages if stage.router]
    return Allocation(recipe, stated | packed | dict.fromkeys(routers), schemes)


def _check_widths(recipe: Recipe, packed: dict[str, tuple[int, int]]) -> None:
    for name, (bits, size) in {"the model": (recipe.bits, recipe.group_size), **packed}.items():
        if recipe.method == "awq" and (bits, size) != (4, recipe.group_size):
            raise QuantdockError(
                f"AWQ's layout has 4 bits and one group size, but {name} would get {bits} bits "
                f"in groups of {size}: use --method omniquant"
            )
        if recipe.method == "rotorquant" and bits not in WIDTHS:
            raise QuantdockError(f"RotorQuant has no {bits}-bit codebook for {name}: use 2, 3 or 4")


def _awq_group_size(asked: int, inputs: list[int]) -> int:
    """AWQ's layout has no short last group."""
    size = asked if asked == -1 else math.gcd(asked, *inputs)
    if size != asked:
        warnings.warn(
            f"using group size {size}: AWQ needs one that divides every layer, and {asked} does "
            "not",
            CheckpointWarning,
            stacklevel=3,
        )
    return size
