"""What `quantize --dry-run` can say of a model whose weights are not here."""

from collections import Counter
from itertools import product

import torch

from quantdock.checkpoint.store.gguf import is_gguf
from quantdock.cli.parts.checks import find_model
from quantdock.errors import QuantdockError
from quantdock.fit.shape import Shape
from quantdock.fit.source import DENSE, open_source
from quantdock.memory import size_text
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.recipe import NATIVE_WIDTHS, Override, Recipe
from quantdock.quantize.rounding.data_free import WIDTHS
from quantdock.quantize.sizing.stock import GROUP_SIZES, stock_of
from quantdock.quantize.sizing.targets import check_model, packs_head


def estimate(name: str, revision: str | None, recipe: Recipe, trust_remote_code: bool) -> list[str]:
    source, stock = open_source(name, revision, trust_remote_code), stock_of(recipe)
    may_pack_head = not stock
    if stock and not is_gguf(name):  # which would have to be downloaded whole
        model = StreamedModel(find_model(name, revision), torch.device("cpu"), trust_remote_code)
        check_model(recipe, model)
        may_pack_head = packs_head(stock, model)
    shape = source.shape
    weights = _layer_weights(shape, recipe)
    tables = [(recipe.head_bits or recipe.embedding_bits, may_pack_head)]
    if not shape.is_tied:
        tables = [(recipe.head_bits, may_pack_head), (recipe.embedding_bits, not stock)]
    for bits, may_pack in tables:
        is_dense = not (bits or (may_pack and recipe.has_budget))
        weights[Override(match="", skip=is_dense, bits=bits)] += shape.table_weights

    def file_bytes(bits: float, group_size: int) -> float:
        def stored(own: Override) -> float:
            width, group = own.bits or bits, own.group_size or group_size
            for_each_group = 16 if recipe.method == "rotorquant" else 16 + width
            return width + for_each_group / (shape.hidden if group == -1 else group)

        total = sum(count * (DENSE if own.skip else stored(own)) for own, count in weights.items())
        return total / 8 + 2 * shape.small_weights

    sizes = {choice: file_bytes(*choice) for choice in _choices(recipe)}
    fitting = [choice for choice, size in sizes.items() if not recipe.size or size <= recipe.size]
    if not fitting:
        raise QuantdockError(
            f"nothing fits in {recipe.size:,} bytes: the smallest possible size is about "
            f"{size_text(min(sizes.values()))}"
        )
    best = max(fitting, key=sizes.__getitem__)
    packed = {own: count for own, count in weights.items() if not own.skip}
    if not packed:
        raise QuantdockError("the recipe leaves no layer to quantize")
    mean = sum((own.bits or best[0]) * count for own, count in packed.items()) / sum(
        packed.values()
    )
    towers = ", without its towers for images or sound" if source.has_towers else ""
    return [
        f"Plan: about {size_text(sizes[best])}{towers}, with {mean:.2f} bits for each code on "
        "average",
        "This is from the config alone. Once the weights are here (`hf download`), a dry run gives "
        "each layer's width.",
    ]


def _layer_weights(shape: Shape, recipe: Recipe) -> Counter[Override]:
    """How many the recipe treats in each way."""
    weights = Counter[Override]()
    for index, block in enumerate(shape.blocks):
        for matrices, copies in (block.matrices, 1), (block.expert, shape.experts):
            for matrix in matrices:
                own = recipe.override_for(f"model.layers.{index}.{matrix.name}")
                weights[own] += copies * matrix.size
    return weights


def _choices(recipe: Recipe) -> list[tuple[float, int]]:
    """Of the average width and the group size."""
    if recipe.size is None:
        return [(recipe.bits, recipe.group_size)]
    if (stock := stock_of(recipe)) and not stock.mixes:
        groups = GROUP_SIZES if recipe.chooses_groups else [recipe.group_size]
        return list(product(stock.widths, groups))
    widths = WIDTHS if recipe.method == "rotorquant" else NATIVE_WIDTHS
    hundredths = range(100 * min(widths), 100 * max(widths) + 1)
    return [(each / 100, recipe.group_size) for each in hundredths]
