"""The plan, applied to vLLM's configuration before any worker starts."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from vllm.logger import init_logger

from quantdock.cache import CACHE_BITS
from quantdock.errors import QuantdockError
from quantdock.hosting.plan import Choices, Device, Engine, Model, Plan, make_plan
from quantdock.hosting.plan.facts import DTYPES, Backend, dtype_name
from vllm_plugin.planning import host
from vllm_plugin.planning.backends import FLASHINFER, NAMED_BACKENDS, Setup, vllm_engine

RETIRED_BACKEND_VARIABLE = "VLLM_ATTENTION_BACKEND"

logger = init_logger("vllm.quantdock")


def planned_dtype(
    hf_config: Any,
    requested: str | torch.dtype,
    device: Device,
    verify: Callable[[str | torch.dtype], torch.dtype],
) -> torch.dtype:
    """``verify`` is vLLM's own resolution, with its ban on float16."""
    asked = dtype_name(requested)
    if asked is not None and asked not in DTYPES:
        return verify(requested)
    default = None if asked or device.lacks_bfloat16 else verify(requested)
    engine = Engine("vLLM", default_dtype=dtype_name(default), has_guard=True)
    plan = make_plan(Model.from_config(hf_config.to_dict()), device, engine, Choices(asked))
    # A worker guards whatever this lets past the ban, or refuses to load it.
    if plan.guard or plan.dtype == engine.default_dtype:
        dtype: torch.dtype = getattr(torch, plan.dtype)
        return dtype
    return verify(plan.dtype)


def apply_plan(args: Any, config: Any) -> None:
    """Set the attention of a finished ``VllmConfig``, and log the whole plan."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    model_config, attention = config.model_config, config.attention_config
    dtype = dtype_name(model_config.dtype)
    if dtype not in DTYPES:
        return
    model, device = Model.from_config(model_config.hf_config.to_dict()), host.device(args)
    default_dtype = None if device.lacks_bfloat16 else dtype
    engine = vllm_engine(model, device, _setup(config), default_dtype, host.limits(device))
    preferred = os.environ.get(RETIRED_BACKEND_VARIABLE, "").strip().upper()
    choices = Choices(
        dtype_name(args.dtype),
        attention.backend and attention.backend.name,
        preferred.removesuffix("_VLLM_V1") or None,
    )
    if _has_only_low_bit_layers(config.cache_config):
        plan = make_plan(model, device, replace(engine, backends=()), Choices(choices.dtype))
        cap = ", and applies the soft cap" if model.soft_cap else ""
        reason = f"it reads the low-bit KV cache{cap}"
        _log(replace(plan, attention="ROTORQUANT", attention_reason=reason))
        return
    per_kind = [backend.name for backend in attention.backend_per_kind.values()]
    if model.soft_cap and engine.backends:
        named = [Backend(name) for name in NAMED_BACKENDS if name in (choices.backend, *per_kind)]
        engine = replace(engine, backends=(*engine.backends, *named))
    plan = make_plan(model, device, engine, choices)
    for name in per_kind:
        make_plan(model, device, engine, replace(choices, backend=name))  # refuses what drops a cap
    if plan.attention and attention.backend is None:
        attention.backend = AttentionBackendEnum[plan.attention]
    if model.soft_cap and any(FLASHINFER in name for name in [plan.attention or "", *per_kind]):
        _keep_cap_in_flashinfer(attention, model.soft_cap)
    _log(plan)


def _is_low_bit(cache: Any) -> bool:
    return cache.cache_dtype in CACHE_BITS


def _has_only_low_bit_layers(cache: Any) -> bool:
    others = cache.kv_cache_dtype_skip_layers or getattr(cache, "sliding_window_cache_dtype", None)
    return _is_low_bit(cache) and not others


def _log(plan: Plan) -> None:
    logger.info_once("quantdock plan: %s", "; ".join(plan.lines()))
    for warning in plan.warnings:
        logger.warning_once("quantdock: %s", warning)


def _setup(config: Any) -> Setup:
    import vllm.envs as envs

    model_config, cache = config.model_config, config.cache_config
    return Setup(
        has_flashinfer=host.has_flashinfer(),
        has_prebuilt_kernels=host.has_prebuilt_flashinfer(),
        has_compiler=host.can_compile_flashinfer(),
        kv_cache_dtype="auto" if _is_low_bit(cache) else cache.cache_dtype,
        prefix_lm=model_config.is_mm_prefix_lm,
        encoder=model_config.attn_type == "encoder_only",
        batch_invariant=envs.VLLM_BATCH_INVARIANT,
    )


def _keep_cap_in_flashinfer(attention: Any, cap: float) -> None:
    """From Hopper on, vLLM hands FlashInfer's work to TensorRT-LLM kernels, which take no cap."""
    if attention.use_trtllm_attention:
        raise QuantdockError(
            f"TensorRT-LLM attention does not apply the soft cap of {cap:g}: "
            "leave use_trtllm_attention unset"
        )
    attention.use_trtllm_attention = False
    # Nor do FlashInfer's own kernels for fp8 queries, which an fp8 cache would select.
    attention.disable_flashinfer_q_quantization = True
