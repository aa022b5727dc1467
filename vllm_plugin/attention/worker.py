"""A worker's start with a low-bit cache: its back end, its share of the memory, and calibration."""

from typing import Any

from vllm.model_executor.layers.attention.attention import Attention
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from quantdock.cache import CACHE_BITS
from quantdock.cache.layout import copies_for
from quantdock.cache.state import CacheState
from quantdock.hosting.patching import Original
from vllm_plugin import features, patches
from vllm_plugin.attention import backend
from vllm_plugin.attention.calibration import calibrate
from vllm_plugin.attention.layer import LowBitAttention
from vllm_plugin.attention.support import refusal


def equip(worker: Any) -> None:
    """Before the model is built."""
    if backend.NAME not in AttentionBackendEnum.__members__:
        AttentionBackendEnum.register(backend.NAME, f"{backend.__name__}.RotorQuantBackend")
    owner, needed = f"{type(worker).__module__}:{type(worker).__qualname__}", features.LOW_BIT_CACHE
    patches.install(
        _select,
        features.patch(f"{owner}.determine_available_memory", needed)(_share_memory),
        features.patch(f"{owner}.compile_or_warm_up_model", needed)(_warm_up),
    )
    features.require(needed)


@features.patch("vllm.v1.attention.selector:_cached_get_attn_backend", features.LOW_BIT_CACHE)
def _select(original: Original, *, attn_selector_config: Any, **options: Any) -> Any:
    """vLLM chooses only among its own back ends, and one that is named gets every layer."""
    if attn_selector_config.kv_cache_dtype in CACHE_BITS:
        return backend.backend_for(attn_selector_config)
    return original(attn_selector_config=attn_selector_config, **options)


def _layers(config: Any) -> dict[str, LowBitAttention]:
    found = {}
    for name, layer in config.compilation_config.static_forward_context.items():
        if getattr(layer, "kv_cache_dtype", None) not in CACHE_BITS:
            continue
        # Any other may fill its pages behind our back.
        is_ours = isinstance(getattr(layer, "impl", None), LowBitAttention)
        if not is_ours or type(layer).forward is not Attention.forward:
            raise refusal(f"{type(layer).__name__}, the attention of {name}")
        found[name] = layer.impl
    return found


def _share_memory(original: Original, worker: Any, /) -> int:
    """The copies of recent tokens are paid for from the cache's memory."""
    config = worker.vllm_config
    layers, states = _layers(config), {}
    for name, layer in layers.items():  # in the model's order, so a shared layer comes first
        owner = layer.kv_sharing_target_layer_name
        if owner is None:
            states[name] = CacheState(
                layer.layout, layer.num_kv_heads, layer.head_size, worker.device
            )
        layer.attach(states[name] if owner is None else layers[owner].state, config)
    available: int = original(worker)
    if not states:
        return available
    token_bytes = sum(state.heads * state.layout.row_bytes for state in states.values())
    copy_bytes = sum(state.heads * state.layout.copy_bytes for state in states.values())
    step_tokens = 1 + config.num_speculative_tokens
    copies = copies_for(
        config.scheduler_config.max_num_seqs, step_tokens, available, token_bytes, copy_bytes
    )
    for state in states.values():
        state.keep_copies(copies)
    return available - copies * copy_bytes


def _warm_up(original: Original, worker: Any, /) -> Any:
    """Here the model can run, and has neither CUDA graphs nor requests yet."""
    if worker.vllm_config.cache_config.cache_dtype in CACHE_BITS:
        calibrate(worker, _layers(worker.vllm_config))
    return original(worker)
