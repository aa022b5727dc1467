"""The hooks through which Transformers loads the dense part of a model around our packed layers."""

import logging
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantdock.checkpoint.config.names import has_token_rows
from quantdock.checkpoint.formats import COMPRESSED_TENSORS, FORMATS, TARGETS
from quantdock.checkpoint.formats.compressed_tensors import scheme_of
from quantdock.checkpoint.read.architecture import for_transformers
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import dense_tensor, dense_tensors, packed_config
from quantdock.hosting.plan.float16 import check_packed_fits_float16
from quantdock.modeling import parallel
from quantdock.modeling.experts import SplitExperts
from quantdock.modeling.layers import LinearSlot
from quantdock.modeling.placement import dense_stacks, place_packed_layers
from quantdock.weight import AFFINE

METHOD = "quantdock"  # only ever in memory: a loaded model's config names the real format

logger = logging.getLogger("quantdock")


@dataclass
class Load:
    """One load's state."""

    checkpoint: Checkpoint
    dequantize: bool
    dense: dict[str, Tensor] = field(default_factory=dict)  # Transformers' state dict
    placed: dict[str, LinearSlot] = field(default_factory=dict)
    dense_experts: dict[str, nn.Linear] = field(default_factory=dict)

    def read_dense(self) -> None:
        """FP8 tensors are scaled later, once the model's dtype is known."""
        source, held = self.checkpoint, self.dense.copy()
        self.dense.clear()
        for name in (name for name in source.dense_names if name not in source.scaled):
            self.dense[name] = held[name] if name in held else source.tensor(name)

    def __deepcopy__(self, memo: Any) -> "Load":  # Transformers copies configs freely
        return self


@register_quantization_config(METHOD)
class LoadConfig(QuantizationConfigMixin):
    def __init__(self, load: Load) -> None:
        self.quant_method, self.load = METHOD, load

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


def _targets(checkpoint: Checkpoint) -> list[str]:
    """In which to save the model, the nearest to its own format first."""
    assert checkpoint.spec is not None
    has_floats = any(layer.decoding != AFFINE for layer in checkpoint.layers.values())
    if checkpoint.spec.schemes or has_floats:
        return [COMPRESSED_TENSORS]
    own = checkpoint.spec.format.partition("_")[0]
    return [target for target in dict.fromkeys((own, "gptq", "gptq_v2")) if target in TARGETS]


@register_quantizer(METHOD)
class QuantdockQuantizer(HfQuantizer):
    def __init__(self, quantization_config: LoadConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._load: Load | None = quantization_config.load
        self._device_map: dict[str, Any] = {}
        self._why_unsaved: str | None = None

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """Called with the user's device map, and again with an inferred one."""
        if isinstance(device_map, dict) and self._load is not None:
            self._device_map = device_map
            for module in self._load.placed.values():
                module._buffers.clear()

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, device_map: Any = None, **_: Any
    ) -> None:
        load = self._load
        assert load is not None
        checkpoint = load.checkpoint = for_transformers(load.checkpoint, model)
        load.read_dense()
        if not load.dequantize:
            load.placed, load.dense_experts = place_packed_layers(model, checkpoint)
        parallel.plan_experts(model)
        parallel.plan_tables(model)
        for name in checkpoint.scaled:
            load.dense.update([dense_tensor(checkpoint, name, model.dtype)])
        # Such as routers, which models index directly.
        unplaced = [layer for layer in checkpoint.layers if layer not in load.placed]
        stacks = dense_stacks(model, checkpoint) if unplaced else []
        stacked = [name for stack in stacks for name in stack.views]
        for name in *stacked, *load.dense_experts:
            load.dense.pop(name, None)
        load.dense.update(
            dense_tensors(checkpoint, dict.fromkeys(unplaced + stacked), model.dtype, stacks)
        )
        for layer, info in ((layer, checkpoint.layers[layer]) for layer in load.placed):
            if load.placed[layer].bias is None:
                load.dense.pop(f"{layer}.bias", None)
            if isinstance(device_map, str):  # so that "auto" counts the packed size
                room = torch.empty(info.nbytes, dtype=torch.uint8, device="meta")
                load.placed[layer].register_buffer("room", room, persistent=False)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        load, self._load = self._load, None
        assert load is not None
        self.quantization_config.load = None
        load.dense.clear()
        model.is_quantized = False  # or .half() and .float() are refused, and they work here
        del model.config.quantization_config
        if not load.placed:
            return
        checkpoint, schemes = load.checkpoint, {}
        targets = _targets(checkpoint)
        # Odd zero points or groups fit no target cleanly, but do fit the one that they came in.
        as_it_came = "gptq" if checkpoint.zero_points.convention == "v1" else "gptq_v2"
        as_it_came = COMPRESSED_TENSORS if COMPRESSED_TENSORS in targets else as_it_came
        names = {module: name for name, module in model.named_modules()}
        for layer, module in load.placed.items():
            weights = checkpoint.weights(layer, self._device_of(names[module], model))
            for weight in weights:
                if model.dtype == torch.float16:
                    check_packed_fits_float16(layer, weight)
                schemes[layer] = scheme_of(weight)
                targets = [target for target in targets if not TARGETS[target].refusals(weight)]
            module.fill(parallel.shard(weights, names[module], model), model.dtype)
            if len(weights) > 1:
                self._why_unsaved = f"while the parts of {layer} differ: copy the folder"
        for name, linear in load.dense_experts.items():
            matrix = dense_tensor(checkpoint, name, model.dtype)[1]
            linear.weight = nn.Parameter(matrix.to(self._device_of(names[linear], model)))
        for block, name in names.items():
            if isinstance(block, SplitExperts):
                block.run_together(parallel.group_of_experts(block, name, model))
        saved_as = next(iter(targets), as_it_came)
        if parallel.ranks(model) > 1:
            self._why_unsaved = "once tp_plan has cut them"
        if checkpoint.spec is not None and checkpoint.spec.format in ("exl3", "gguf"):
            model.config.quantization_config = {"quant_method": checkpoint.spec.label}
            title = FORMATS[checkpoint.spec.format].title
            self._why_unsaved = f"as {title}: copy the files, or load them with dequantize=True"
        else:
            model.config.quantization_config = packed_config(checkpoint, saved_as, schemes)
        for module in load.placed.values():
            module.saved_as = None if self._why_unsaved else saved_as
        products = (slot for layer, slot in load.placed.items() if not has_token_rows(layer))
        kernels = "+".join(sorted({slot.layer.kernel for slot in products if slot.layer}))
        logger.info("quantdock: %s, kernel %s", checkpoint.describe(), kernels)

    def _device_of(self, name: str, model: PreTrainedModel) -> torch.device:
        owners = [key for key in self._device_map if not key or f"{name}.".startswith(f"{key}.")]
        if not owners:
            return torch.device(model.device)
        device = self._device_map[max(owners, key=len)]
        return torch.device("cpu" if device == "disk" else device)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        if self._why_unsaved:
            logger.warning("quantdock: packed layers cannot be saved %s", self._why_unsaved)
        return not self._why_unsaved

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
