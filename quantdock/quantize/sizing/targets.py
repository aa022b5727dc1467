"""``--target``: the settings that an engine loads without quantdock, and the best of them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers.pytorch_utils import Conv1D

from quantdock.checkpoint.config.names import is_expert
from quantdock.checkpoint.config.reading import without_quantization
from quantdock.checkpoint.formats import quantization_config
from quantdock.checkpoint.read.overview import refusals_of_engines_alone
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.read.renaming import Naming
from quantdock.checkpoint.store.files import read_config
from quantdock.checkpoint.write.writer import CheckpointWriter
from quantdock.memory import size_text
from quantdock.modeling.experts import Stacking
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.survey import Survey
from quantdock.quantize.recipe import Recipe
from quantdock.quantize.rounding.grid import Precision
from quantdock.quantize.sizing.allocation import Allocation, Matrix
from quantdock.quantize.sizing.budget import Budget
from quantdock.quantize.sizing.choices import allocate
from quantdock.quantize.sizing.stock import GROUP_SIZES, Stock, stock_of
from quantdock.weight.synthetic import random_weight


def check_model(recipe: Recipe, model: StreamedModel) -> None:
    """From the config, before any weights are fetched."""
    if not (stock := stock_of(recipe)):
        return
    kind = model.module.config.model_type
    if any(isinstance(module, Conv1D) for module in model.module.modules()):
        raise stock.refusal(f"cannot load a quantized {kind}, whose layers are transposed")
    if recipe.head_bits and not packs_head(stock, model):
        raise stock.refusal(f"keeps the head of this {kind} dense", "drop --head-bits")
    if recipe.group_size == -1 and _has_experts(model):
        raise stock.refusal("needs groups in experts", "drop --group-size")
    if reason := _adapters_refusal(stock, model.folder):
        raise stock.refusal(reason.removeprefix(f"{stock.title} "))


def _has_experts(model: StreamedModel) -> bool:
    named = model.module.named_modules()
    return any(name.endswith(".experts") or Stacking.of(module) for name, module in named)


def packs_head(stock: Stock, model: StreamedModel) -> bool:
    config = model.module.config
    if config.model_type not in stock.packs_heads_of:
        return False
    return not config.tie_word_embeddings and config.vocab_size % 32 == 0  # fills whole words


def _adapters_refusal(stock: Stock, folder: Path) -> str | None:
    """What the engine's adapter says of this model's config, with one layer that suits all."""
    settings = quantization_config("gptq", 4, 128, sym=True)
    with TemporaryDirectory() as scratch:
        with CheckpointWriter(Path(scratch, "sample"), shard_bytes=0) as writer:
            writer.add_layer("layer", "gptq", random_weight(128, 128, symmetric=True))
            writer.write_config(without_quantization(read_config(folder)), settings)
        return refusals_of_engines_alone(Checkpoint(writer.output)).get(stock.title)


def allocate_for_target(model: StreamedModel, survey: Survey, recipe: Recipe) -> Allocation:
    """As `allocate`, with only the choices that the target loads."""
    allocation = allocate(model, survey, recipe)
    if not (stock := stock_of(recipe)):
        return allocation
    _check_layers(stock, model, allocation)
    stages = survey.stages()
    units: dict[str, list[Matrix]] = defaultdict(list)
    for matrix in allocation.matrices:
        stage = stages.get(matrix.path)
        if stage and stage.experts:  # one kernel runs all their projections
            matrix = replace(matrix, bundle=f"{model.block_of(matrix.path)}.{stage.experts}")
        elif not stage and not (matrix.path == survey.head and packs_head(stock, model)):
            matrix = replace(matrix, choices=(None,))
        units[matrix.bundle or matrix.unit].append(matrix)
    for unit in units.values():
        _check_fused(stock, recipe, unit)
    has_experts = any(stage.experts for stage in stages.values())
    matrices = tuple(matrix for unit in units.values() for matrix in unit)
    allocation = replace(allocation, matrices=matrices)
    if not stock.mixes:
        return _in_one_scheme(stock, model, allocation, has_experts)
    if not recipe.chooses_groups:
        recipe = recipe.model_copy(update={"group_size": _group_size(stock, recipe, matrices)})
    if not recipe.has_budget and stock.needs_symmetry(recipe.bits, has_experts):
        recipe = recipe.model_copy(update={"symmetric": True})
    narrowed = (each for unit in units.values() for each in _loadable(stock, recipe, unit))
    return replace(allocation, recipe=recipe, matrices=tuple(narrowed))


def _check_layers(stock: Stock, model: StreamedModel, allocation: Allocation) -> None:
    split = [m for m in allocation.matrices if model.sources[f"{m.path}.weight"].expert]
    # Engines read experts one by one in the families for which Transformers can stack them.
    if split and not Naming(model.module).is_rearranged(f"{split[0].name}.weight"):
        raise stock.refusal("expects this model's experts stacked, and we pack them one by one")
    for matrix in allocation.matrices:
        may_stay = stock.dense_experts if is_expert(matrix.name) else stock.dense_layers
        if not (may_stay or any(matrix.choices)) and model.block_of(matrix.path):
            raise stock.refusal(f"cannot leave {matrix.name} dense")


def _check_fused(stock: Stock, recipe: Recipe, unit: list[Matrix]) -> None:
    def stated(matrix: Matrix) -> object:
        return recipe.override_for(matrix.name).model_dump(exclude={"match"})

    if other := next((each for each in unit if stated(each) != stated(unit[0])), None):
        raise stock.refusal(
            f"runs {unit[0].name} and {other.name} as one", "give them the same settings"
        )


def _common_size(stock: Stock, size: int, matrices: Sequence[Matrix]) -> int:
    """These engines have no short last group."""
    packed = [matrix for matrix in matrices if any(matrix.choices)]
    if size == -1:
        return size
    size = math.gcd(size, *(matrix.shape[1] for matrix in packed))
    if any(m.bundle and m.shape[1] < stock.fewest_expert_groups * size for m in packed):
        size //= stock.fewest_expert_groups
    if size < min(GROUP_SIZES):
        raise stock.refusal("has no groups small enough for these experts")
    return size


def _group_size(stock: Stock, recipe: Recipe, matrices: Sequence[Matrix]) -> int:
    """The recipe's, which may shrink unless the user gave it."""
    unstated = [m for m in matrices if not recipe.override_for(m.name).group_size]
    size = _common_size(stock, recipe.group_size, unstated)
    if size != recipe.group_size and "group_size" in recipe.model_fields_set:
        raise stock.refusal(
            f"cannot cut every layer into groups of {recipe.group_size}",
            f"give --group-size {size}",
        )
    return size


def _loadable(stock: Stock, recipe: Recipe, unit: list[Matrix]) -> list[Matrix]:
    stated = recipe.override_for(unit[0].name).group_size
    if stated and _common_size(stock, stated, unit) != stated:
        raise stock.refusal(
            f"cannot cut {unit[0].name} into groups of {stated}",
            f"give it {_common_size(stock, stated, unit)}",
        )

    def fitted(choice: Precision) -> Precision:
        size = stated or (choice.group_size if recipe.chooses_groups else recipe.group_size)
        return Precision(choice.bits, _common_size(stock, size, unit))

    def loads(choice: Precision | None) -> bool:
        in_experts = unit[0].bundle is not None
        return not choice or recipe.symmetric or not stock.needs_symmetry(choice.bits, in_experts)

    def choices(matrix: Matrix) -> tuple[Precision | None, ...]:
        if not (kept := list(filter(loads, matrix.choices))):
            raise stock.refusal(f"has no zero points for {matrix.name}'s width", "add --symmetric")
        return tuple(dict.fromkeys(each and fitted(each) for each in kept))

    return [replace(matrix, choices=choices(matrix)) for matrix in unit]


def _in_one_scheme(
    stock: Stock, model: StreamedModel, allocation: Allocation, has_experts: bool
) -> Allocation:
    """A wider code is worth more than any smaller group, so the largest that fits is the best."""
    recipe, matrices = allocation.recipe, allocation.matrices

    def in_scheme(bits: int, size: int) -> Allocation:
        settings = {"bits": bits, "group_size": size, "size": None}
        if stock.needs_symmetry(bits, has_experts):
            if recipe.method == "awq":
                raise stock.refusal("needs this model symmetric", "use --method omniquant")
            settings["symmetric"] = True
        chosen = Precision(bits, size)
        fixed = tuple(replace(m, choices=(chosen if any(m.choices) else None,)) for m in matrices)
        return replace(allocation, recipe=recipe.model_copy(update=settings), matrices=fixed)

    sizes = [_group_size(stock, recipe, matrices)]
    if recipe.size is None:
        return in_scheme(int(recipe.bits), sizes[0])
    if recipe.chooses_groups:
        sizes = sorted({_common_size(stock, size, matrices) for size in GROUP_SIZES})
    for bits in sorted(stock.widths, reverse=True):
        for size in sizes:
            tried = in_scheme(bits, size)
            if (least := Budget(model, tried).file_bytes(tried)) <= recipe.size:
                return tried
    raise stock.refusal(
        f"loads nothing that fits in {recipe.size:,} bytes",
        f"the smallest is {size_text(least)} (--size {least})",
    )
