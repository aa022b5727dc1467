"""What TGI offers the dtype and attention plan, and how the plan is carried out. Imports no TGI."""

import os
from collections.abc import Mapping, MutableMapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from quantdock.errors import QuantdockError
from quantdock.hosting import plan
from quantdock.hosting.plan.facts import Backend, Choices, Device, Engine, Model
from quantdock.hosting.plan.overflow_guard import OverflowGuard, residual_scale
from tgi_layers import defaults
from tgi_layers.features import FEATURES
from tgi_layers.routing import Launch
from tgi_layers.shard.log import logger

_DTYPES: tuple[str, ...] = ("bfloat16", "float16")
_FLOAT16_METHODS = ("awq", "exl2", "gptq", "marlin")  # TGI's kernels for these take nothing else
# TGI runs these in bfloat16, and every other model type in float16, whatever the config says.
_BFLOAT16_MODEL_TYPES = (
    *("dbrx", "deepseek_v2", "deepseek_v3", "gemma", "gemma2", "gemma3", "gemma3_text"),
    *("idefics3", "llama4", "mllama", "paligemma", "qwen2_5_vl", "qwen2_vl"),
)


def current_device() -> Device:
    if torch.cuda.is_available():
        if torch.version.hip:
            return Device("rocm")
        in_use = range(min(shard_count(), torch.cuda.device_count()))
        return Device.nvidia(*(torch.cuda.get_device_capability(index) for index in in_use))
    return Device("xpu" if torch.xpu.is_available() else "cpu")


def shard_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def _missing(package: str) -> str | None:
    return None if find_spec(package) else f"needs {package}, which is not installed"


def backends(device: Device) -> tuple[Backend, ...]:
    paged = Backend("paged", applies_soft_cap=False)
    if device.platform == "cuda":
        flashinfer = Backend(
            "flashinfer",
            min_capability=(7, 5),  # TGI's image builds it for Turing too
            head_sizes=defaults.FLASHINFER_HEAD_SIZES,
            unavailable=_missing("flashinfer"),
        )
        flash = Backend(
            "flashdecoding", min_capability=(8, 0), unavailable=_missing("flash_attn_2_cuda")
        )
        return flashinfer, flash, paged
    if device.platform == "rocm":
        return Backend("flashdecoding"), paged
    return Backend("flashdecoding-ipex", unavailable=_missing("intel_extension_for_pytorch")), paged


def settle_attention(
    config: Mapping[str, Any],
    discarded: bool,
    device: Device,
    environment: MutableMapping[str, str],
) -> Choices:
    """Set ATTENTION and PREFIX_CACHING, which TGI reads once, when it imports its models.

    The launcher always sets both, so only a value that differs from its own is the user's choice.
    """
    default = defaults.default_attention(config)
    launchers = defaults.BLIND_ATTENTION if discarded else default
    attention = environment.get("ATTENTION", launchers)
    choices = Choices(backend=None if attention == launchers else attention)
    if choices.backend is None:
        attention, best = default, backends(device)[0]
        if attention == "flashinfer" and device.platform != "cuda":
            attention = "paged" if best.unavailable else best.name
    if plan.enabled():
        engine = Engine("TGI", backends(device), has_guard=True)
        decided = plan.make_plan(Model.from_config(config), device, engine, choices)
        attention = decided.attention or attention
    caching = environment.get("PREFIX_CACHING")
    if caching is None or (discarded and caching == defaults.BLIND_PREFIX_CACHING):
        caching = defaults.default_prefix_caching(config, attention, "LORA_ADAPTERS" in environment)
    if attention == "paged" and choices.backend is None:
        caching = "0"
    environment.update(ATTENTION=attention, PREFIX_CACHING=caching)
    return choices


def _engine(
    config: Mapping[str, Any], device: Device, *, is_ours: bool, method: str | None, has_flash: bool
) -> Engine:
    """``method`` is TGI's own, where it loads the model. Without ``has_flash`` it uses SDPA."""
    dtypes, default = _DTYPES, None
    if device.platform == "cpu":
        default = "bfloat16"
    elif not is_ours and method in _FLOAT16_METHODS:
        dtypes, default = ("float16",), "float16"
    elif not is_ours or device.platform == "xpu":
        default = "bfloat16" if config.get("model_type") in _BFLOAT16_MODEL_TYPES else "float16"
    offered = backends(device) if has_flash else (Backend("sdpa", applies_soft_cap=False),)
    return Engine("TGI", offered, dtypes, default, has_guard=has_flash)


def make_plan(
    config: dict[str, Any],
    device: Device,
    launch: Launch,
    choices: Choices,
    is_ours: bool,
) -> tuple[plan.Plan | None, str | None]:
    """The plan, and the dtype for TGI: None where its own choice stands."""
    if not plan.enabled():
        return None, choices.dtype
    method = launch.quantize or defaults.stated_settings(config).get("quant_method")
    engine = _engine(config, device, is_ours=is_ours, method=method, has_flash=launch.has_flash)
    if not launch.has_flash:
        choices = replace(choices, backend=None)
    model = Model.from_config(config)
    decided = plan.make_plan(model, device, engine, choices)
    stands = not is_ours and decided.dtype == (choices.dtype or engine.default_dtype)
    if not stands or decided.guard or model.soft_cap:
        logger.info("quantdock: %s", "; ".join(decided.lines()))
    for warning in decided.warnings:
        logger.warning("quantdock: %s", warning)
    return decided, choices.dtype if stands else decided.dtype


def apply_overflow_guard(model: nn.Module) -> None:
    """Scale Gemma's residual stream as ``OverflowGuard`` does. TGI's gains are float32."""
    decoders: list[Any] = [module for module in model.modules() if OverflowGuard.fits(module)]
    if not decoders:
        raise QuantdockError(
            "this TGI's Gemma is not one that we can guard against overflowing float16: use "
            f"--dtype bfloat16, or {FEATURES.engine} {FEATURES.versions}"
        )
    for decoder in decoders:
        writers, readers = [], [decoder.norm]
        for layer in decoder.layers:
            writers += [layer.post_attention_layernorm, layer.post_feedforward_layernorm]
            readers += [layer.input_layernorm, layer.pre_feedforward_layernorm]
        scale = residual_scale(torch.stack([norm.weight for norm in writers]).abs().sum(0))
        for norm in writers:
            norm.weight.data *= scale
        for norm in readers:
            norm.variance_epsilon *= scale**2
        decoder.layers[0].register_forward_pre_hook(
            lambda _, inputs, scale=scale: (inputs[0] * scale, *inputs[1:])
        )
