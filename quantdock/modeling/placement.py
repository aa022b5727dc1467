"""Finding each packed layer's module in a model's skeleton, and putting a packed one there."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from quantdock.checkpoint.config.names import has_token_rows, is_head, usual_name
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.read.renaming import Naming
from quantdock.checkpoint.write.convert import DenseExperts
from quantdock.errors import QuantdockError
from quantdock.modeling.experts import SplitExperts, Stacking
from quantdock.modeling.layers import LinearSlot, TableSlot


class _Experts(NamedTuple):
    name: str
    stacking: Stacking
    # For each expert, its parts in order: the name of a packed layer, or of a dense tensor.
    layers: list[dict[str, str]]


def place_packed_layers(
    model: PreTrainedModel, checkpoint: Checkpoint
) -> tuple[dict[str, LinearSlot], dict[str, nn.Linear]]:
    """Replace the linear layers, tables and experts, and give the new ones by checkpoint name.

    The second result is the dense experts among packed ones, which still lack their weights.
    """
    modules, naming = dict(model.named_modules()), Naming(model)
    placed: dict[str, LinearSlot] = {}
    for layer in checkpoint.layers:
        name = naming.layer(usual_name(layer) if has_token_rows(layer) else layer)
        module: Any = modules.get(name)
        if module is None or naming.is_rearranged(f"{layer}.weight"):
            continue
        if has_token_rows(layer) and isinstance(module, nn.Embedding):
            placed[layer] = _packed_table(model, checkpoint, layer, module)
        # A subclass has a forward of its own, unless it says otherwise.
        elif type(module) is Conv1D or (
            isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward
        ):
            shape = module.weight.shape[::-1] if isinstance(module, Conv1D) else module.weight.shape
            placed[layer] = _packed_linear(checkpoint, layer, shape, module.bias)
            model.set_submodule(name, placed[layer])
    dense: dict[str, nn.Linear] = {}
    for name, stacking, layers in _packed_experts(model, checkpoint, naming):
        own: dict[str, nn.Linear] = {}
        for part, layer in (each for expert in layers for each in enumerate(expert.values())):
            if layer in checkpoint.layers:
                slot = _packed_linear(checkpoint, layer, stacking.shape(part), None)
                own[layer] = placed[layer] = slot
            else:
                own[layer] = dense[layer] = _dense_linear(checkpoint, layer, stacking.shape(part))
        slots = [{part: own[layer] for part, layer in expert.items()} for expert in layers]
        model.set_submodule(name, SplitExperts(stacking, slots))
    return placed, dense


def _dense_linear(checkpoint: Checkpoint, tensor: str, shape: tuple[int, ...]) -> nn.Linear:
    """Transformers would stack its weight with the other experts', so it must not see one."""
    if checkpoint.files.headers[tensor].shape != tuple(shape):
        raise QuantdockError(f"{checkpoint.folder}: the shape of {tensor} contradicts config.json")
    layer = nn.Linear(shape[1], shape[0], bias=False, device="meta")
    layer.register_parameter("weight", None)
    vars(layer)["_is_hf_initialized"] = True
    return layer


def _packed_table(
    model: PreTrainedModel, checkpoint: Checkpoint, layer: str, table: nn.Embedding
) -> LinearSlot:
    shape, head = tuple(table.weight.shape), model.get_output_embeddings()
    _packed_linear(checkpoint, layer, shape, None)
    is_input = table is model.get_input_embeddings()
    rows = TableSlot.take_over(table)
    stored = (
        name.removesuffix(".weight") for name in (*checkpoint.layers, *checkpoint.dense_names)
    )
    is_tied = getattr(model.config, "tie_word_embeddings", False) and not any(map(is_head, stored))
    if is_input and head is not None and is_tied:
        rows.tied_heads = (LinearSlot(shape[1], shape[0], head.bias),)
        name = next(name for name, module in model.named_modules() if module is head)
        model.set_submodule(name, rows.tied_heads[0])
        # The config must go on saying that they are tied, but there is no parameter to share.
        vars(model).update(_tied_weights_keys=None, all_tied_weights_keys={}, tie_weights=_nothing)
    return rows


def _nothing(*_: object, **__: object) -> None:
    pass


def _packed_linear(
    checkpoint: Checkpoint, layer: str, shape: tuple[int, ...], own_bias: nn.Parameter | None
) -> LinearSlot:
    info, bias = checkpoint.layers[layer], f"{layer}.bias"
    if (info.out_features, info.in_features) != tuple(shape):
        raise QuantdockError(
            f"{checkpoint.folder}: layer {layer} is {info.out_features} x {info.in_features}, "
            f"but config.json implies {shape[0]} x {shape[1]}"
        )
    if own_bias is not None and bias not in checkpoint.files.headers:
        raise QuantdockError(f"{checkpoint.folder}: the tensor {bias} is missing")
    if own_bias is None and bias in checkpoint.files.headers:
        checkpoint.drop_unplaced([bias])
    return LinearSlot(info.in_features, info.out_features, own_bias)


def _packed_experts(
    model: PreTrainedModel, checkpoint: Checkpoint, naming: Naming
) -> Iterator[_Experts]:
    """The blocks in which any expert is packed."""
    modules, found = dict(model.named_modules()), defaultdict[str, dict[str, str]](dict)
    for layer in (*checkpoint.layers, *checkpoint.dense_names):
        is_expert = re.search(r"\.\d+\.\w+(\.weight)?$", layer)
        own = is_expert and naming.layer(layer.removesuffix(".weight"))
        if own and (match := re.fullmatch(r"(.*)\.(\d+\.\w+)", own)):
            found[match[1]][match[2]] = layer
    for name, layers in found.items():
        is_packed = any(layer in checkpoint.layers for layer in layers.values())
        if is_packed and name in modules and (stacking := Stacking.of(modules[name])):
            for parts in stacking.spellings:
                keys = [{part: f"{i}.{part}" for part in parts} for i in range(stacking.count)]
                if layers.keys() == {key for expert in keys for key in expert.values()}:
                    stored = [{part: layers[key] for part, key in each.items()} for each in keys]
                    yield _Experts(name, stacking, stored)


def dense_stacks(model: PreTrainedModel, checkpoint: Checkpoint) -> list[DenseExperts]:
    """The experts that Transformers reads only as stacks, once they are dense."""
    naming, stacks = Naming(model), []
    for name, stacking, layers in _packed_experts(model, checkpoint, naming):
        first = next(iter(layers[0].values())).removesuffix(".weight")
        if naming.is_rearranged(f"{usual_name(first)}.weight"):
            continue
        for key in stacking.first, "down_proj":
            views = {
                layer: partial(stacking.matrix, expert=number, part=part)
                for number, expert in enumerate(layers)
                for part, layer in enumerate(expert.values())
                if stacking.parameter_of(part) == key
            }
            owner = first.rsplit(".", 2)[0]
            stored = naming.as_saved(f"{name}.{key}") if owner == name else f"{owner}.{key}"
            stacks.append(DenseExperts(stored, getattr(stacking.module, key).shape, views))
    return stacks
