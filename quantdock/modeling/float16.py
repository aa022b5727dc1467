"""A Transformers model in float16 gives the right numbers, or is refused."""

from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from quantdock.errors import QuantdockError, naming
from quantdock.hosting.plan.facts import GUARDED_FAMILIES, OVERFLOWING_FAMILIES, Model
from quantdock.hosting.plan.float16 import check_cast_to_float16
from quantdock.hosting.plan.overflow_guard import OverflowGuard, hold_stream_in_float32


def default_dtype(config: PretrainedConfig) -> torch.dtype | str:
    """Packers label every model float16, even one that has no guard and overflows it."""
    model = Model.from_config(config.to_dict())
    is_unsafe = model.dtype == "float16" and model.family in OVERFLOWING_FAMILIES - GUARDED_FAMILIES
    return torch.bfloat16 if is_unsafe else "auto"


def protect(model: PreTrainedModel, folder: Path) -> None:
    with naming(folder):
        check_cast_to_float16(model)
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


def _refuse_float16(model: PreTrainedModel, _: Any) -> None:
    if model.dtype == torch.float16:
        raise QuantdockError(
            f"{model.config.model_type} can overflow float16, and has no guard: use bfloat16 or "
            "float32"
        )
