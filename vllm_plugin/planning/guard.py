"""What a worker does to a float16 model between building it and loading its weights."""

from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger

from quantdock.errors import QuantdockError
from quantdock.hosting.patching import Original, wrap
from quantdock.hosting.plan import enabled
from quantdock.hosting.plan.facts import GUARDED_FAMILIES
from quantdock.hosting.plan.float16 import fitting_float16
from quantdock.hosting.plan.overflow_guard import OverflowGuard

logger = init_logger("vllm.quantdock")


class StageGuard(OverflowGuard):
    def process_weights_after_loading(self) -> None:
        """vLLM calls this after every load and reload."""
        gain_sums = self.gain_sums()
        if not self.holds_every_layer:
            from vllm.distributed import get_pp_group

            # The stream crosses stages as it is, so they all need the same scale.
            torch.distributed.all_reduce(gain_sums, group=get_pp_group().cpu_group)
        self.calibrate(gain_sums)
        logger.info_once("quantdock: the residual stream is scaled by 1/%d", 1 / self.scale.item())


def protect(model: nn.Module) -> None:
    model_config = get_current_vllm_config().model_config
    # A worker on another host may have another environment, so the family decides as well.
    if enabled() or model_config.hf_config.model_type in GUARDED_FAMILIES:
        guard_residuals(model, model_config)
        if hasattr(model, "load_weights"):
            wrap(model, "load_weights", _checking_weights)


def guard_residuals(model: nn.Module, model_config: Any) -> None:
    """Finds decoders by their shape, which vLLM's own models and its Transformers backend share."""
    decoders = [
        module
        for module in model.modules()
        if _family(module) in GUARDED_FAMILIES and OverflowGuard.fits(module)
    ]
    for decoder in decoders:
        # A multimodal model builds its language model through the same path first.
        if not hasattr(decoder, "residual_guard"):
            StageGuard(decoder)
    # A draft model is built under its target's config, and has a family of its own.
    family = _family(model) or model_config.hf_config.model_type
    encoder_only = getattr(model_config.multimodal_config, "mm_encoder_only", False)
    if family in GUARDED_FAMILIES and not decoders and not encoder_only:
        raise QuantdockError(
            f"{type(model).__name__} can overflow float16, and its layers are not those of "
            f"{family}, so it cannot be guarded: pass --dtype float32, or bfloat16 on a GPU of "
            "capability 8.0 or later"
        )


def _checking_weights(original: Original, weights: Any, *args: Any, **kwargs: Any) -> Any:
    return original(fitting_float16(weights), *args, **kwargs)


def _family(module: nn.Module) -> str | None:
    return getattr(getattr(module, "config", None), "model_type", None)
