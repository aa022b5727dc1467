"""Every patch that the plan needs, each with its reason."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from quantdock.errors import QuantdockError
from quantdock.plan import enabled
from quantdock.plan.facts import AMPERE
from vllm_plugin.planning import configure, guard, host
from vllm_plugin.wrapping import wrap

_engine_args: ContextVar[Any] = ContextVar("engine_args", default=None)


def install() -> None:
    """Safe to call again, and does not start CUDA."""
    from vllm.config import model
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import utils

    # The worker's half goes in first, so that the ban is never lifted without it.
    wrap(utils, "record_metadata_for_reloading", _prepare_model)
    wrap(EngineArgs, "create_engine_config", _create_engine_config)
    wrap(EngineArgs, "create_model_config", _create_model_config)
    wrap(model, "_get_and_verify_dtype", _get_and_verify_dtype)


def fit_triton_attention() -> None:
    """Above head size 256, Triton's attention asks for more than Turing's 64 KiB."""
    from vllm.v1.attention.ops import triton_unified_attention

    wrap(triton_unified_attention, "_get_tile_size", _get_tile_size)


def _get_and_verify_dtype(
    original: Callable[..., torch.dtype], model_id: str, config: Any, dtype: Any, **options: Any
) -> torch.dtype:
    """The one place that sees the config with its overrides before the ban on float16 applies."""
    verify = functools.partial(original, model_id, config, **options)
    if not enabled():
        return verify(dtype)
    return configure.planned_dtype(config, dtype, host.device(_engine_args.get()), verify)


def _create_model_config(original: Callable[..., Any], args: Any) -> Any:
    """The dtype depends on which GPUs are used, and only the engine's arguments know."""
    from pydantic import ValidationError

    token = _engine_args.set(args)
    try:
        return original(args)
    except ValidationError as error:
        cause = error.errors()[0].get("ctx", {}).get("error")
        if isinstance(cause, QuantdockError):
            raise cause from None
        raise
    finally:
        _engine_args.reset(token)


def _create_engine_config(original: Callable[..., Any], args: Any, *more: Any, **named: Any) -> Any:
    """vLLM's choice of attention never looks at the soft cap."""
    config = original(args, *more, **named)
    if enabled():
        configure.apply_plan(args, config)
    return config


def _prepare_model(original: Callable[..., None], model: torch.nn.Module) -> None:
    """Every loader and model backend passes here, with the model built and not yet loaded."""
    from vllm.config import get_current_vllm_config
    from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS
    from vllm.platforms import current_platform

    model_config = get_current_vllm_config().model_config
    # A worker on another host may have another environment, so the ban decides as well.
    ban_lifted = model_config.hf_config.model_type in _FLOAT16_NOT_SUPPORTED_MODELS
    if torch.get_default_dtype() == torch.float16 and (enabled() or ban_lifted):
        guard.guard_residuals(model, model_config)
        guard.check_weights_on_load(model)
    on_nvidia = enabled() and current_platform.is_cuda()
    if on_nvidia and (host.capability(torch.cuda.current_device()) or AMPERE) < AMPERE:
        fit_triton_attention()
    original(model)


def _get_tile_size(original: Callable[..., int], head_size: int, *args: Any, **kwargs: Any) -> int:
    tile = original(head_size, *args, **kwargs)
    return min(tile, 16) if head_size > 256 else tile
