"""What `quantize --dry-run` can say of a model whose weights are not here."""

import json
from collections import Counter
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from quantdock.checkpoint.config.names import is_head, is_router, is_token_matrix
from quantdock.checkpoint.store.gguf import architectures, is_gguf
from quantdock.cli.parts.checks import find_model
from quantdock.errors import QuantdockError
from quantdock.fit.families import TOWERS
from quantdock.fit.source import gguf_headers
from quantdock.memory import size_text
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.recipe import NATIVE_WIDTHS, Override, Recipe
from quantdock.quantize.rounding.data_free import WIDTHS
from quantdock.quantize.sizing.stock import GROUP_SIZES, stock_of
from quantdock.quantize.sizing.targets import check_model, packs_head

_DENSE = Override(match="", skip=True)


def estimate(name: str, revision: str | None, recipe: Recipe, trust_remote_code: bool) -> list[str]:
    with TemporaryDirectory() as scratch:
        if is_gguf(name):  # whose own folder would need the whole file
            folder, config = Path(scratch), architectures.model_config(gguf_headers(name, revision))
            (folder / "config.json").write_text(json.dumps(config))
        else:
            folder = find_model(name, revision)
        model = StreamedModel(folder, torch.device("cpu"), trust_remote_code)
        check_model(recipe, model)
    packed = _weights(model, recipe)
    dense_bytes = packed.pop(_DENSE, 0) * (4 if model.module.config.dtype == torch.float32 else 2)
    if not packed:
        raise QuantdockError("the recipe leaves no layer to quantize")

    def file_bytes(bits: float, group_size: int) -> float:
        def stored(own: Override) -> float:
            width, group = own.bits or bits, own.group_size or group_size
            for_each_group = 16 if recipe.method == "rotorquant" else 16 + width
            return width + for_each_group / (model.config.hidden_size if group == -1 else group)

        return dense_bytes + sum(count * stored(own) for own, count in packed.items()) / 8

    sizes = {choice: file_bytes(*choice) for choice in _choices(recipe)}
    fitting = [choice for choice, size in sizes.items() if not recipe.size or size <= recipe.size]
    if not fitting:
        raise QuantdockError(
            f"nothing fits in {recipe.size:,} bytes: the smallest possible size is about "
            f"{size_text(min(sizes.values()))}"
        )
    bits, group_size = max(fitting, key=sizes.__getitem__)
    mean = sum((own.bits or bits) * count for own, count in packed.items()) / packed.total()
    return [
        f"Plan: about {size_text(sizes[bits, group_size])}, with {mean:.2f} bits for each code on "
        "average",
        "This is from the config alone. Once the weights are here (`hf download`), a dry run gives "
        "each layer's width.",
    ]


def _weights(model: StreamedModel, recipe: Recipe) -> Counter[Override]:
    """How many the recipe treats in each way. Names stand in for the real run's trial on text."""
    stock, weights = stock_of(recipe), Counter[Override]()
    model.module.tie_weights()
    parameters = dict(model.module.named_parameters())  # without a tied head
    is_tied = not any(is_head(name.removesuffix(".weight")) for name in parameters)

    def table(layer: str) -> Override:
        if is_head(layer):
            bits, may_pack = recipe.head_bits, not stock or packs_head(stock, model)
        else:
            bits = recipe.embedding_bits or (recipe.head_bits if is_tied else None)
            may_pack = not stock
        return Override(match="", bits=bits) if bits or (may_pack and recipe.has_budget) else _DENSE

    for name, parameter in parameters.items():
        layer, own = name.removesuffix(".weight"), _DENSE
        is_matrix = parameter.ndim > 1 and not any(side % 32 for side in parameter.shape[-2:])
        if is_token_matrix(layer):
            own = table(layer)
        elif is_matrix and model.block_of(name) and not (TOWERS.search(name) or is_router(layer)):
            own = recipe.override_for(layer)
        weights[_DENSE if own.skip else own] += parameter.numel()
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
