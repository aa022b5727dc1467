"""Every patch that serving packed weights needs, each with its reason."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quantdock.files import read_json
from vllm_plugin import claim

_fingerprints: list[str] = []  # of the models loaded in this process


def install() -> None:
    """What every process gets. Safe to call again."""
    from transformers import PreTrainedConfig
    from vllm.engine.arg_utils import EngineArgs

    _wrap(EngineArgs, "create_model_config", _create_model_config)
    _wrap(PreTrainedConfig, "_dict_from_json_file", _read_config, static=True)


@functools.cache
def install_loader() -> None:
    """What only a process that builds one of our layers gets."""
    from vllm.config import VllmConfig
    from vllm.model_executor.model_loader import DefaultModelLoader, DummyModelLoader

    _wrap(DefaultModelLoader, "load_weights", _load_weights)
    _wrap(DummyModelLoader, "load_weights", _load_dummy_weights)
    _wrap(VllmConfig, "compile_factors", _compile_factors)


def _wrap(owner: Any, name: str, patch: Callable[..., Any], static: bool = False) -> None:
    """Route ``owner.name`` through ``patch``, which gets the original as its first argument."""
    original = getattr(owner, name)
    if getattr(original, "quantdock_patch", False):
        return

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return patch(original, *args, **kwargs)

    patched.quantdock_patch = True  # type: ignore[attr-defined]
    setattr(owner, name, staticmethod(patched) if static else patched)


def _create_model_config(original: Callable[..., Any], args: Any) -> Any:
    """vLLM asks plugins only about a config's label; files and parallelism matter too."""
    model_config = original(args)
    claim.by_contents(args, model_config)
    return model_config


def _read_config(original: Callable[..., Any], json_file: str | Path) -> Any:
    """Transformers fails on a byte-order mark, and vLLM on a null ``quant_method``."""
    try:
        config = original(json_file)
    except ValueError as error:
        try:
            config = read_json(Path(json_file))
        except ValueError:
            raise error from None
    settings = config.get("quantization_config") if isinstance(config, dict) else None
    if isinstance(settings, dict) and settings.get("quant_method", "") is None:
        del settings["quant_method"]
    return config


def _load_weights(original: Callable[..., None], loader: Any, model: Any, config: Any) -> None:
    """vLLM reads every file that it finds, drops biases, and lets quantized layers stay empty."""
    if config.quantization not in claim.METHODS:
        return original(loader, model, config)
    from vllm_plugin.loader import load_weights

    return _fingerprints.append(load_weights(loader, model, config))


def _load_dummy_weights(
    original: Callable[..., None], loader: Any, model: Any, config: Any
) -> None:
    """Our layers have no storage to fill until something says how they are packed."""
    if config.quantization in claim.METHODS:
        from vllm_plugin.loader import load_random_weights

        _fingerprints.append(load_random_weights(model, config))
    original(loader, model, config)


def _compile_factors(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Kernels and layouts are constants of a compiled graph, but not part of vLLM's cache key."""
    return {**original(*args, **kwargs), "quantdock": list(_fingerprints)}
