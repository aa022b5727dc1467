"""What ``auto`` leaves for the experts on a card."""

from typing import Any

import torch
from torch import nn

from vllm_plugin import features

_FIXED_BYTES = 5 << 29  # for logits, CUDA graphs and the context, until vLLM measures them
_ROWS_PER_TOKEN = 32  # of the hidden size, for a step's activations and the gaps between them
_KV_MARGIN = 1 << 29  # vLLM sizes its cache again once the graphs are captured
_KV_PADDING = 1.15  # of hybrids, whose kinds of layer are padded to equal groups
_KV_SHARE, _FITTED_KV_SHARE = 1 / 8, 1 / 4


def for_kv_cache(config: Any, spare: int) -> int:
    """One request of the full length at least. Many users gain little from cached experts."""
    if given := config.cache_config.kv_cache_memory_bytes:
        return int(given)
    if config.model_config.original_max_model_len != -1:  # or vLLM fits the length to the cache
        with features.failing_safe(features.MEASURED_EXPERT_MEMORY):
            from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

            layers = get_kv_cache_layer_configs(config).values()
            request = sum(layer.max_memory_usage_bytes(config) for layer in layers)
            return int(max(_KV_PADDING * request + _KV_MARGIN, _KV_SHARE * spare))
    return int(_FITTED_KV_SHARE * spare)


def before_loading(model: nn.Module, layers: list[Any], config: Any, device: torch.device) -> int:
    """An estimate, in which all that is not among the ``layers`` of experts counts as dense."""
    experts = {id(weight) for layer in layers for weight in (layer.w13_weight, layer.w2_weight)}
    others = sum(each.nbytes for each in model.parameters() if id(each) not in experts)
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * config.cache_config.resolved_gpu_memory_utilization
    row = config.model_config.get_hidden_size() * config.model_config.dtype.itemsize
    working = _FIXED_BYTES + _ROWS_PER_TOKEN * row * config.scheduler_config.max_num_batched_tokens
    spare = int(min(allowed, free + torch.cuda.memory_reserved(device)) - others - working)
    return spare - for_kv_cache(config, spare)
