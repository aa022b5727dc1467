"""Which matrices a recipe quantizes and how, and the config that tells a reader so."""

from __future__ import annotations

import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import nn

from quantdock.checkpoint.config.names import TOKEN_ROWS
from quantdock.checkpoint.formats import quantization_config
from quantdock.errors import CheckpointWarning, QuantdockError
from quantdock.quantize.methods.task import Scheme
from quantdock.quantize.model.lazy import StreamedModel
from quantdock.quantize.model.survey import Survey
from quantdock.quantize.recipe import NATIVE_WIDTHS, Bits, Recipe
from quantdock.quantize.rounding.data_free import WIDTHS, fitting_group_size
from quantdock.weight.trellis import STREAM

_WORD = 32  # GPTQ and AWQ readers want both sides of a layer to be a multiple of this
_GROUP_SIZES = {2: (128, 64), 3: (128, 64), 4: (128, 64, 32), 8: (128,)}


class Setting(NamedTuple):
    """As the config will say."""

    bits: int
    group_size: int


@dataclass(frozen=True)
class Matrix:
    """One that can be packed."""

    path: str  # of its module in the model
    name: str  # in the output, once packed
    shape: tuple[int, int]
    unit: str  # those of one unit run as one product, so a plan gives them one width
    choices: tuple[Setting | None, ...]  # None leaves it dense


@dataclass(frozen=True)
class Allocation:
    recipe: Recipe
    matrices: tuple[Matrix, ...]
    tied: str | None  # the table that is the head too
    head: str | None  # in the model, tied or not
    unpacked: tuple[str, ...]  # the other linear layers of the blocks, by their names in the output

    @property
    def is_settled(self) -> bool:
        return all(len(matrix.choices) == 1 for matrix in self.matrices)

    def settled(self, chosen: Mapping[str, Setting | None]) -> Allocation:
        """``chosen`` has an entry for each matrix's path."""
        matrices = tuple(replace(each, choices=(chosen[each.path],)) for each in self.matrices)
        return replace(self, matrices=matrices)

    def scheme(self, matrix: Matrix, setting: Setting) -> Scheme:
        inputs, size = matrix.shape[1], setting.group_size
        if self.recipe.method == "rotorquant":
            size = fitting_group_size(size, inputs)
        return Scheme(setting.bits, inputs if size == -1 else min(size, inputs))

    def packed(self) -> dict[Matrix, Setting]:
        return {matrix: setting for matrix in self.matrices if (setting := matrix.choices[0])}

    def code_bytes(self) -> int:
        return sum(math.prod(m.shape) * each.bits for m, each in self.packed().items()) // 8

    def schemes(self) -> dict[str, Scheme]:
        """By path."""
        return {each.path: self.scheme(each, setting) for each, setting in self.packed().items()}

    def config(self, target: str, **extra: Any) -> dict[str, Any]:
        packed, usual = self.packed(), Setting(int(self.recipe.bits), self.recipe.group_size)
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


def allocate(model: StreamedModel, survey: Survey, recipe: Recipe) -> Allocation:
    layers = _block_layers(model, survey, recipe)
    if not any(any(layer.choices) for layer in layers):
        raise QuantdockError("the recipe leaves no layer to quantize")
    _check_stacks(model, layers)
    vocabulary, tied = _vocabulary(model, survey, recipe)
    matrices = [*layers, *vocabulary]
    _check_widths(recipe, matrices)
    if recipe.method == "awq":
        size = _awq_group_size(recipe.group_size, [m.shape[1] for m in matrices if any(m.choices)])
        recipe = recipe.model_copy(update={"group_size": size})
        matrices = [replace(m, choices=(m.choices[0] and Setting(4, size),)) for m in matrices]
    listed = {matrix.path for matrix in matrices}
    unpacked = tuple(
        source.layer
        for name, source in model.sources.items()
        if name.endswith(".weight") and len(source.shape) == 2 and model.block_of(name)
        if name.removesuffix(".weight") not in listed
    )
    return Allocation(recipe, tuple(matrices), tied, survey.head, unpacked)


def _planned(recipe: Recipe, group_size: int | None = None) -> list[Setting]:
    """What a plan may choose from."""
    if recipe.plans_groups and group_size is None:
        return [Setting(bits, size) for bits, sizes in _GROUP_SIZES.items() for size in sizes]
    widths = WIDTHS if recipe.method == "rotorquant" else NATIVE_WIDTHS
    return [Setting(bits, group_size or recipe.group_size) for bits in widths]


def _shape(model: StreamedModel, path: str) -> tuple[int, int]:
    rows, columns = model.module.get_parameter(f"{path}.weight").shape
    return rows, columns


def _block_layers(model: StreamedModel, survey: Survey, recipe: Recipe) -> list[Matrix]:
    layers = []
    for path, stage in survey.stages().items():
        name = model.source_of(f"{path}.weight").layer
        rule = recipe.rule_for(name)
        size = rule.group_size or recipe.group_size
        choices: list[Setting | None] = [Setting(rule.bits or int(recipe.bits), size)]
        if rule.skip:
            choices = [None]
        elif recipe.has_budget and not rule.bits:
            choices = [*_planned(recipe, rule.group_size), *[None] * (not stage.experts)]
        unit = f"{model.block_of(path)}.{stage.role}"
        layers.append(Matrix(path, name, _shape(model, path), unit, tuple(choices)))
    for rule in recipe.layers:
        if layers and not any(rule.matches(layer.name) for layer in layers):
            raise QuantdockError(
                f"the recipe's pattern {rule.match!r} matches no layer; "
                f"their names are like {layers[0].name}"
            )
    if odd := [m for m in layers if any(m.choices) and any(side % _WORD for side in m.shape)]:
        warnings.warn(
            f"{len(odd)} layers stay dense, as their sides are no multiples of {_WORD}: "
            f"{odd[0].name} is {list(odd[0].shape)}",
            CheckpointWarning,
            stacklevel=3,
        )
    paths = {layer.path for layer in odd}
    return [replace(m, choices=(None,)) if m.path in paths else m for m in layers]


def _check_stacks(model: StreamedModel, layers: list[Matrix]) -> None:
    stacks = defaultdict(list)
    for layer in layers:
        if model.sources[f"{layer.path}.weight"].expert:
            stacks[layer.path.rsplit(".", 2)[0]].append(layer)
    for experts in stacks.values():
        dense = [layer for layer in experts if not any(layer.choices)]
        if 0 < len(dense) < len(experts):
            raise QuantdockError(
                f"this model stores a block's experts together, so {dense[0].name} cannot stay "
                "dense while others are packed: skip all of them or none"
            )


def _vocabulary(
    model: StreamedModel, survey: Survey, recipe: Recipe
) -> tuple[list[Matrix], str | None]:
    """The tables and the head, and which table is the head."""
    users = defaultdict(list)
    for name in model.names_in(None):
        users[model.sources[name]].append(name.removesuffix(".weight"))
    head = survey.head if model.writes_text else None
    matrices, tied = [], None
    for path in filter(None, (*survey.tables, head)):
        source, bits = model.source_of(f"{path}.weight"), recipe.head_bits
        others = [other for other in users[source] if other != path]
        is_table = isinstance(model.module.get_submodule(path), nn.Embedding)
        if is_table and others == [head] and model.module.get_submodule(head).bias is None:
            tied, bits = path, _tied_bits(recipe)
        elif others:
            continue
        elif is_table:
            bits = recipe.embedding_bits
        name, shape = source.layer + TOKEN_ROWS * is_table, _shape(model, path)
        matrices.append(Matrix(path, name, shape, path, _table_choices(recipe, name, shape, bits)))
    paths = {matrix.path for matrix in matrices}
    if recipe.head_bits and not (tied or head in paths):
        raise QuantdockError(
            "--head-bits is for a language model's head, and this has none to pack"
        )
    if recipe.embedding_bits and paths.isdisjoint(survey.tables):
        raise QuantdockError("--embedding-bits finds no embedding here that can be packed alone")
    return matrices, tied


def _tied_bits(recipe: Recipe) -> Bits | None:
    if len({recipe.head_bits, recipe.embedding_bits} - {None}) > 1:
        raise QuantdockError(
            "this model's head and embedding are one matrix, so --head-bits and --embedding-bits "
            "must agree: give only one of them"
        )
    return recipe.head_bits or recipe.embedding_bits


def _table_choices(
    recipe: Recipe, name: str, shape: tuple[int, int], bits: int | None
) -> tuple[Setting | None, ...]:
    """A vocabulary is often of an odd size, which only some layouts can hold."""

    def fits(width: int) -> bool:
        step = {"awq": 8, "rotorquant": 1}.get(recipe.method, _WORD if width == 3 else 1)
        return shape[0] % step == 0 and shape[1] % _WORD == 0

    if bits is None:
        return (*(each for each in _planned(recipe) if recipe.has_budget and fits(each.bits)), None)
    if not fits(bits):
        raise QuantdockError(
            f"{name.removesuffix(TOKEN_ROWS)} is {list(shape)}, which does not fill whole words at "
            f"{bits} bits in this layout: choose another width or method"
        )
    return (Setting(bits, recipe.group_size),)


def _check_widths(recipe: Recipe, matrices: list[Matrix]) -> None:
    if recipe.method == "awq" and recipe.has_budget:
        raise QuantdockError("AWQ's layout has 4 bits only, so it cannot mix: use another --method")
    stated = [(each.name, setting) for each in matrices for setting in each.choices if setting]
    usual = [("the model", Setting(int(recipe.bits), recipe.group_size))] * (not recipe.has_budget)
    for name, (bits, size) in usual + stated:
        if recipe.method == "awq" and (bits, size) != (4, recipe.group_size):
            raise QuantdockError(
                f"AWQ's layout has 4 bits and one group size, but {name} would get {bits} bits "
                f"in groups of {size}: use --method omniquant"
            )
        if recipe.method == "rotorquant" and bits not in WIDTHS:
            raise QuantdockError(f"RotorQuant has no {bits}-bit codebook for {name}: use 2, 3 or 4")
        if recipe.asks_for_trellis and 0 < size < STREAM:
            raise QuantdockError(
                f"a trellis needs groups of {STREAM} or more, but {name} would get {size}"
            )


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
