"""Every patch that serving packed weights needs, each with its reason."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quantdock.checkpoint.files import read_json
from vllm_plugin import claim, sources
from vllm_plugin.wrapping import wrap

_fingerprints: list[str] = []  # of the models loaded in this process


def install() -> None:
    """What every process gets. Safe to call again."""
    from transformers import PreTrainedConfig
    from vllm.config import ModelConfig
    from vllm.engine.arg_utils import EngineArgs

    wrap(EngineArgs, "create_model_config", _create_model_config)
    wrap(ModelConfig, "maybe_untie_word_embeddings", _maybe_untie)
    wrap(PreTrainedConfig, "_dict_from_json_file", _read_config)


@functools.cache
def install_loader() -> None:
    """What only a process that builds one of our layers gets."""
    from vllm.config import VllmConfig
    from vllm.model_executor.model_loader import DefaultModelLoader, DummyModelLoader

    wrap(DefaultModelLoader, "load_weights", _load_weights)
    wrap(DummyModelLoader, "load_weights", _load_dummy_weights)
    wrap(VllmConfig, "compile_factors", _compile_factors)


def _create_model_config(original: Callable[..., Any], args: Any) -> Any:
    """vLLM asks plugins only about a config's label; files and parallelism matter too."""
    model_config = original(args)
    claim.by_contents(args, model_config)
    return model_config


def _maybe_untie(original: Callable[..., None], config: Any) -> None:
    """vLLM unties the head if any file in the folder holds one, also a file that we do not read."""
    if config.quantization in claim.QUANTIZATION_NAMES and Path(config.model).is_dir():
        names = sources.checkpoint(config, None).dense_names
        if not any(name.endswith("lm_head.weight") for name in names):
            return
    original(config)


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
    if config.quantization not in claim.QUANTIZATION_NAMES:
        return original(loader, model, config)
    from vllm_plugin.loader import load_weights

    return _fingerprints.append(load_weights(loader, model, config))


def _load_dummy_weights(
    original: Callable[..., None], loader: Any, model: Any, config: Any
) -> None:
    """Our layers have no storage to fill until something says how they are packed."""
    if config.quantization in claim.QUANTIZATION_NAMES:
        from vllm_plugin.loader import load_random_weights

        _fingerprints.append(load_random_weights(model, config))
    original(loader, model, config)


def _compile_factors(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Kernels and layouts are constants of a compiled graph, but not part of vLLM's cache key."""
    return {**original(*args, **kwargs), "quantdock": list(_fingerprints)}
