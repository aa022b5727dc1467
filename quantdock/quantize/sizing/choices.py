"""Which matrices a recipe quantizes, and the precisions that it leaves open for each."""

import math
from collections import defaultdict
from dataclasses import replace

from torch import nn

from quantdock.checkpoint.config.names import TOKEN_ROWS
from quantdock.errors import QuantdockError, warn
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.survey import Survey
from quantdock.quantize.recipe import NATIVE_WIDTHS, Bits, Recipe
from quantdock.quantize.rounding.data_free import WIDTHS, fitting_group_size
from quantdock.quantize.rounding.grid import Precision
from quantdock.quantize.sizing.allocation import Allocation, Matrix
from quantdock.weight.trellis import STREAM

_WORD = 32  # GPTQ and AWQ readers want both sides of a layer to be a multiple of this
_GROUP_SIZES = {2: (128, 64), 3: (128, 64), 4: (128, 64, 32), 8: (128,)}


def allocate(model: StreamedModel, survey: Survey, recipe: Recipe) -> Allocation:
    layers = _block_layers(model, survey, recipe)
    if not any(any(layer.choices) for layer in layers):
        raise QuantdockError("the recipe leaves no layer to quantize")
    _check_stacks(model, layers)
    vocabulary, tied = _vocabulary(model, survey, recipe)
    matrices = [*layers, *vocabulary]
    check_widths(recipe, matrices)
    if recipe.method == "awq":
        size = _awq_group_size(recipe.group_size, [m.shape[1] for m in matrices if any(m.choices)])
        recipe = recipe.model_copy(update={"group_size": size})
        matrices = [replace(m, choices=(m.choices[0] and Precision(4, size),)) for m in matrices]
    listed = {matrix.path for matrix in matrices}
    unpacked = tuple(
        source.layer
        for name, source in model.sources.items()
        if name.endswith(".weight") and len(source.shape) == 2 and model.block_of(name)
        if name.removesuffix(".weight") not in listed
    )
    return Allocation(recipe, tuple(matrices), tied, survey.head, (*unpacked, *model.copied_layers))


def _candidates(recipe: Recipe, group_size: int | None = None) -> list[Precision]:
    """What a budget may choose from."""
    if recipe.chooses_groups and group_size is None:
        return [Precision(bits, size) for bits, sizes in _GROUP_SIZES.items() for size in sizes]
    widths = WIDTHS if recipe.method == "rotorquant" else NATIVE_WIDTHS
    return [Precision(bits, group_size or recipe.group_size) for bits in widths]


def _shape(model: StreamedModel, path: str) -> tuple[int, int]:
    rows, columns = model.module.get_parameter(f"{path}.weight").shape
    return rows, columns


def _block_layers(model: StreamedModel, survey: Survey, recipe: Recipe) -> list[Matrix]:
    layers = []
    for path, stage in survey.stages().items():
        name = model.source_of(f"{path}.weight").layer
        override = recipe.override_for(name)
        size = override.group_size or recipe.group_size
        choices: list[Precision | None] = [Precision(override.bits or int(recipe.bits), size)]
        if override.skip:
            choices = [None]
        elif recipe.has_budget and not override.bits:
            choices = [*_candidates(recipe, override.group_size), *[None] * (not stage.experts)]
        unit = f"{model.block_of(path)}.{stage.role}"
        layers.append(Matrix(path, name, _shape(model, path), unit, tuple(choices)))
    for override in recipe.layers:
        if layers and not any(override.matches(layer.name) for layer in layers):
            raise QuantdockError(
                f"the recipe's pattern {override.match!r} matches no layer; "
                f"their names are like {layers[0].name}"
            )
    if odd := [m for m in layers if any(m.choices) and any(side % _WORD for side in m.shape)]:
        warn(
            f"{len(odd)} layers stay dense, as their sides are no multiples of {_WORD}: "
            f"{odd[0].name} is {list(odd[0].shape)}"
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
    """The embeddings and the head, and which embedding is the head."""
    users = defaultdict(list)
    for name in model.names_in(None):
        users[model.sources[name]].append(name.removesuffix(".weight"))
    head = survey.head if model.writes_text else None
    matrices, tied = [], None
    for path in filter(None, (*survey.embeddings, head)):
        source, bits = model.source_of(f"{path}.weight"), recipe.head_bits
        others = [other for other in users[source] if other != path]
        is_embedding = isinstance(model.module.get_submodule(path), nn.Embedding)
        if is_embedding and others == [head] and model.module.get_submodule(head).bias is None:
            tied, bits = path, _tied_bits(recipe)
        elif others:
            continue
        elif is_embedding:
            bits = recipe.embedding_bits
        name, shape = source.layer + TOKEN_ROWS * is_embedding, _shape(model, path)
        matrices.append(
            Matrix(path, name, shape, path, _vocabulary_choices(recipe, name, shape, bits))
        )
    paths = {matrix.path for matrix in matrices}
    if recipe.head_bits and not (tied or head in paths):
        raise QuantdockError(
            "--head-bits is for a language model's head, and this has none to pack"
        )
    if recipe.embedding_bits and paths.isdisjoint(survey.embeddings):
        raise QuantdockError("--embedding-bits finds no embedding here that can be packed alone")
    return matrices, tied


def _tied_bits(recipe: Recipe) -> Bits | None:
    if len({recipe.head_bits, recipe.embedding_bits} - {None}) > 1:
        raise QuantdockError(
            "this model's head and embedding are one matrix, so --head-bits and --embedding-bits "
            "must agree: give only one of them"
        )
    return recipe.head_bits or recipe.embedding_bits


def _vocabulary_choices(
    recipe: Recipe, name: str, shape: tuple[int, int], bits: int | None
) -> tuple[Precision | None, ...]:
    """A vocabulary is often of an odd size, which only some layouts can hold."""

    def fits(width: int) -> bool:
        step = {"awq": 8, "rotorquant": 1}.get(recipe.method, _WORD if width == 3 else 1)
        return shape[0] % step == 0 and shape[1] % _WORD == 0

    if bits is None:
        return (
            *(each for each in _candidates(recipe) if recipe.has_budget and fits(each.bits)),
            None,
        )
    if not fits(bits):
        raise QuantdockError(
            f"{name.removesuffix(TOKEN_ROWS)} is {list(shape)}, which does not fill whole words at "
            f"{bits} bits in this layout: choose another width or method"
        )
    return (Precision(bits, recipe.group_size),)


def check_widths(recipe: Recipe, matrices: list[Matrix]) -> None:
    if recipe.method == "awq" and recipe.has_budget:
        raise QuantdockError("AWQ's layout has 4 bits only, so it cannot mix: use another --method")
    stated = [(each.name, setting) for each in matrices for setting in each.choices if setting]
    usual = [("the model", Precision(int(recipe.bits), recipe.group_size))] * (
        not recipe.has_budget
    )
    for name, (bits, size) in usual + stated:
        if recipe.method == "awq" and (bits, size) != (4, recipe.group_size):
            raise QuantdockError(
                f"AWQ's layout has 4 bits and one group size, but {name} would get {bits} bits "
                f"in groups of {size}: use --method omniquant"
            )
        if recipe.method == "rotorquant" and bits not in WIDTHS:
            raise QuantdockError(f"RotorQuant has no {bits}-bit codebook for {name}: use 2, 3 or 4")
        if recipe.method == "rotorquant":
            fitting_group_size(size, _WORD)  # refuses a size that it cannot rotate
        if recipe.asks_for_trellis and 0 < size < STREAM:
            raise QuantdockError(
                f"a trellis needs groups of {STREAM} or more, but {name} would get {size}"
            )


def _awq_group_size(asked: int, inputs: list[int]) -> int:
    """AWQ's layout has no short last group."""
    size = asked if asked == -1 else math.gcd(asked, *inputs)
    if size != asked:
        warn(
            f"using group size {size}: AWQ needs one that divides every layer, and {asked} does not"
        )
    return size
