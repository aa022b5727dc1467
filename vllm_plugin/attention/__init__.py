"""The low-bit KV cache: ``--kv-cache-dtype rotorquant4``, 3 or 2, on a GPU or a CPU."""

from typing import Any

import torch

from quantdock.cache import CACHE_BITS
from quantdock.hosting.patching import Original
from vllm_plugin import features, patches


def register() -> None:
    """Called in every process of every engine, so it imports little. Safe to call again."""
    from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype

    for name in CACHE_BITS:
        if not is_known_kv_cache_dtype(name):
            register_kv_cache_dtype(name)(type(name, (_CacheDtype,), {"name": name}))
    patches.install(_check_config, _init_device)


class _CacheDtype:
    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> Any:
        from vllm.v1.kv_cache_interface import KVQuantMode

        return KVQuantMode.CUSTOM


@features.patch("vllm.engine.arg_utils:EngineArgs.create_engine_config", features.LOW_BIT_CACHE)
def _check_config(original: Original, *args: Any, **kwargs: Any) -> Any:
    """What the cache cannot do is refused before any worker starts."""
    config = original(*args, **kwargs)
    if config.cache_config.cache_dtype in CACHE_BITS:
        from vllm_plugin.attention.support import check_config

        features.require(features.LOW_BIT_CACHE)
        check_config(config)
    return config


@features.patch("vllm.v1.worker.worker_base:WorkerWrapperBase.init_device", features.LOW_BIT_CACHE)
def _init_device(original: Original, wrapper: Any, /) -> None:
    """Every kind of worker passes here before it builds its model."""
    original(wrapper)
    if wrapper.vllm_config.cache_config.cache_dtype in CACHE_BITS:
        from vllm_plugin.attention.worker import equip

        equip(wrapper.worker)
