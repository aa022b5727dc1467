"""Finding each packed layer's module in a model's skeleton, and putting a packed one there."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from quantdock.checkpoint.reader import Checkpoint
from quantdock.errors import QuantdockError
from quantdock.modeling.layers import EXPERT_PROJECTIONS, ExpertSlots, LinearSlot


def module_namer(model: PreTrainedModel) -> Callable[[str], str]:
    """From a layer's name in a checkpoint to its name in this version of the model."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]

        def renamed(key: str) -> str:
            return str(rename_source_key(key, rules, [])[0])

    except ImportError:  # Transformers 4

        def renamed(key: str) -> str:
            for pattern, target in getattr(model, "_checkpoint_conversion_mapping", {}).items():
                if re.search(pattern, key):
                    return re.sub(pattern, target, key)
            return key

    prefix, children = f"{model.base_model_prefix}.", dict(model.named_children())

    def module_name(layer: str) -> str:
        name = renamed(f"{layer}.weight").removesuffix(".weight")
        if name.partition(".")[0] in children:
            return name
        return name.removeprefix(prefix) if name.startswith(prefix) else prefix + name

    return module_name


def place_packed_layers(model: PreTrainedModel, checkpoint: Checkpoint) -> dict[str, LinearSlot]:
    """Replace the linear layers and experts, and give the new ones by their checkpoint names."""
    modules, module_name = dict(model.named_modules()), module_namer(model)
    placed: dict[str, LinearSlot] = {}
    experts: dict[str, dict[str, str]] = defaultdict(dict)
    for layer in checkpoint.layers:
        name = module_name(layer)
        module: Any = modules.get(name)
        # A subclass has a forward of its own, unless it says otherwise.
        if type(module) is Conv1D or (
            isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward
        ):
            shape = module.weight.shape[::-1] if isinstance(module, Conv1D) else module.weight.shape
            placed[layer] = _packed_linear(checkpoint, layer, shape, module.bias)
            model.set_submodule(name, placed[layer])
        elif module is None and (match := re.fullmatch(r"(.*)\.(\d+\.\w+)", name)):
            experts[match[1]][match[2]] = layer
    for name, layers in experts.items():
        placed |= _place_experts(model, checkpoint, name, modules.get(name), layers)
    return placed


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


def _place_experts(
    model: PreTrainedModel,
    checkpoint: Checkpoint,
    name: str,
    stacked: nn.Module | None,
    layers: dict[str, str],
) -> dict[str, LinearSlot]:
    """Only where every expert is packed; Transformers stacks the others densely."""
    if stacked is None or dict(stacked.named_parameters()).keys() != {"gate_up_proj", "down_proj"}:
        return {}
    count, hidden, inner = stacked.get_parameter("down_proj").shape
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    for projections in EXPERT_PROJECTIONS:
        if layers.keys() != {f"{i}.{part}" for i in range(count) for part in projections}:
            continue
        placed = {
            layers[f"{i}.{part}"]: _packed_linear(checkpoint, layers[f"{i}.{part}"], shape, None)
            for i in range(count)
            for part, shape in zip(projections, shapes, strict=True)
        }
        experts = [
            {part: placed[layers[f"{i}.{part}"]] for part in projections} for i in range(count)
        ]
        model.set_submodule(name, ExpertSlots([*experts], stacked))
        return placed
    return {}
