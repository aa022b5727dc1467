"""A Transformers model in float16 gives the right numbers, or is refused."""

from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from quantdock.errors import QuantdockError
from quantdock.hosting.plan.facts import GUARDED_FAMILIES, OVERFLOWING_FAMILIES, Model
from quantdock.hosting.plan.overflow_guard import OverflowGuard, hold_stream_in_float32

_WAY_OUT = "use bfloat16 or float32"


def default_dtype(config: PretrainedConfig) -> torch.dtype | str:
    """Packers label every model float16, even one that has no guard and overflows it."""
    model = Model.from_config(config.to_dict())
    is_unsafe = model.dtype == "float16" and model.family in OVERFLOWING_FAMILIES - GUARDED_FAMILIES
    return torch.bfloat16 if is_unsafe else "auto"


def protect(model: PreTrainedModel, folder: Path) -> None:
    for name, parameter in model.named_parameters():
        is_cast = parameter.dtype == torch.float16 and not parameter.is_meta and parameter.numel()
        if is_cast and torch.stack(_local(parameter).aminmax()).isinf().any():
            raise QuantdockError(f"{folder}: {name} overflows float16: {_WAY_OUT}")
    family = Model.from_config(model.config.to_dict()).family
    if family not in OVERFLOWING_FAMILIES:
        return
    decoders = [
        module
        for module in model.modules()
        if OverflowGuard.fits(module) and module.config.model_type in GUARDED_FAMILIES
    ]
    for decoder in decoders:
        hold_stream_in_float32(decoder)
    if not decoders:  # not yet: its weights alone may be wanted, or it may be cast again
        model.base_model.register_forward_pre_hook(_refuse_float16)


def _local(parameter: Any) -> torch.Tensor:
    """This rank's part, under tensor parallelism."""
    tensor: torch.Tensor = getattr(parameter, "to_local", parameter.detach)()
    return tensor


def _refuse_float16(model: PreTrainedModel, _: Any) -> None:
    if model.dtype == torch.float16:
        raise QuantdockError(
            f"{model.config.model_type} can overflow float16, and has no guard: {_WAY_OUT}"
        )
