"""From a finished journal to the tensors and the config of the new folder."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from quantdock import __version__
from quantdock.checkpoint.config.dialects import compressed_tensors
from quantdock.checkpoint.config.scheme import Scheme
from quantdock.checkpoint.config.spec import ROTOR_VERSION, TRELLIS_VERSION
from quantdock.checkpoint.formats import COMPRESSED_TENSORS
from quantdock.checkpoint.write.convert import own_dtype
from quantdock.checkpoint.write.writer import CheckpointWriter
from quantdock.modeling.evaluation import Quality
from quantdock.quantize.data.mixture import OWN_TEXT, names_of
from quantdock.quantize.data.text import TextSource
from quantdock.quantize.journal import EMBEDDINGS, HEAD, Journal
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.survey import Survey
from quantdock.quantize.recipe import Recipe
from quantdock.quantize.sizing.allocation import Allocation
from quantdock.weight import Weight

_REPLAYED = ("method", "bits", "group_size", "symmetric", "layers", "head_bits", "embedding_bits")


def write_model(
    writer: CheckpointWriter,
    model: StreamedModel,
    survey: Survey,
    allocation: Allocation,
    journal: Journal,
    stated: dict[str, Any],
) -> str:
    """Gives the format that it wrote."""
    parts = list(filter(journal.has_block, [EMBEDDINGS, *range(len(survey.blocks)), HEAD]))
    target = _target(allocation, journal, parts)
    paths = [f"{matrix.path}.weight" for matrix in allocation.packed()]
    paths += [name for block in survey.blocks for name in model.names_in(block)]
    replaced = {model.sources[path].written for path in paths}
    for name, stored in model.stored_tensors().items():
        if name not in replaced:
            writer.add(name, model.stored.read(stored))
    stock = _CompressedTensors(writer, model, allocation) if target == COMPRESSED_TENSORS else None
    for part in parts:
        weights, dense = journal.load_block(part)
        for name, weight in weights.items():
            if stock:
                stock.add_layer(name, weight)
            else:
                writer.add_layer(name, target, weight)
        for name, tensor in dense.items():
            writer.add(name, tensor)
    source = model.stored.checkpoint
    config = source.config
    if source.has_packed_head or (
        journal.has_block(EMBEDDINGS) and allocation.head and not allocation.tied
    ):
        config = _untied(config)
    settings = stock.config(stated["meta"]) if stock else allocation.config(target, **stated)
    writer.write_config(config, settings)
    writer.finish()
    return target


class _CompressedTensors:
    def __init__(self, writer: CheckpointWriter, model: StreamedModel, allocation: Allocation):
        self._writer, self._recipe = writer, allocation.recipe
        self._schemes = {
            matrix.name: Scheme(*precision, has_zeros=not self._recipe.symmetric)
            for matrix, precision in allocation.packed().items()
        }
        self._is_bfloat16 = own_dtype(model.stored.checkpoint) == torch.bfloat16

    def add_layer(self, name: str, weight: Weight) -> None:
        if self._is_bfloat16:  # engines would round them so, and vLLM would warn of each layer
            weight = replace(weight, scales=weight.scales.bfloat16())
        self._writer.add_layer(name, COMPRESSED_TENSORS, weight, self._schemes[name])

    def config(self, meta: dict[str, Any]) -> dict[str, Any]:
        config = compressed_tensors.write(self._schemes, self._writer.dense_matrices)
        if self._recipe.target == "transformers":
            config["dequantize"] = True  # it cannot keep zero points packed
        return config | {"meta": meta}


def _target(allocation: Allocation, journal: Journal, parts: list[Any]) -> str:
    if allocation.recipe.layout != "gptq":
        return allocation.recipe.layout
    # Only a replay can give a zero point of 0, which the first version cannot store.
    weights = (weight for part in parts for weight in journal.load_block(part)[0].values())
    has_zero = allocation.recipe.samples is None and allocation.recipe.method == "omniquant"
    has_zero = has_zero and any(w.zeros is not None and not w.zeros.all() for w in weights)
    return "gptq_v2" if has_zero else "gptq"


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    """Some configs claim a tie that their two different matrices do not bear out."""
    config = config | {"tie_word_embeddings": False}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _untied(config["text_config"])
    return config


def metadata(
    recipe: Recipe,
    source_precision: str,
    sources: Sequence[TextSource],
    replayed: bool,
    by_text: Mapping[str, Quality],
    damage: str | None,
) -> dict[str, Any]:
    """How the model was made. It gets published, so it names no local file."""
    settings = recipe.in_effect()
    public = dict(zip(names_of(sources), names_of(sources, public=True), strict=True))
    calibration = (", ".join(public.values()) or OWN_TEXT) if recipe.samples else None
    if replayed:
        settings = {key: settings[key] for key in _REPLAYED if key in settings}
        calibration = "none; replayed from OmniQuant's parameters"
    return {
        "quantizer": [f"quantdock:{__version__}"],
        "method": recipe.method,
        "source_precision": source_precision,
        "calibration": calibration,
        "recipe": settings,
        "quality": {
            public.get(text, text): {key: round(value, 5) for key, value in asdict(each).items()}
            for text, each in by_text.items()
        },
    } | ({"damage": damage} if damage else {})


def method_settings(recipe: Recipe, replayed: bool, hub_name: str | None) -> dict[str, Any]:
    """What the quantization config says besides the layout and the metadata."""
    if recipe.method == "rotorquant":
        origin = {"model_id": hub_name} if hub_name else {}
        version = TRELLIS_VERSION if recipe.asks_for_trellis else ROTOR_VERSION
        return {"version": version, "rotation": recipe.rotation, **origin}
    # Upstream's symmetric zero point is one less than the one that GPTQ's `sym` promises.
    return {"sym": recipe.symmetric and not replayed}
