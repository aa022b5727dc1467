"""What the low-bit cache refuses, by name and at start-up."""

from typing import Any

import torch
import vllm.envs as envs
from vllm.platforms import current_platform as platform

from quantdock.cache import CACHE_BITS
from quantdock.cache.layout import RowLayout
from quantdock.errors import QuantdockError


def refusal(what: str) -> QuantdockError:
    return QuantdockError(
        f"a RotorQuant KV cache does not work with {what}: leave out one or the other"
    )


def tokens_together() -> int:
    """That a kernel reads at once."""
    return 32 if platform.is_cpu() else 16


def check_config(config: Any) -> None:
    model, parallel, cache = config.model_config, config.parallel_config, config.cache_config
    context_ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    unsupported = {
        f"{platform.device_name} devices": not (platform.is_cuda() or platform.is_cpu()),
        "latent attention (MLA)": model.use_mla,
        "an encoder-decoder model": model.is_encoder_decoder,
        "an encoder, which has no KV cache": model.attn_type == "encoder_only",
        "a diffusion model": model.is_diffusion,
        "float32 on a GPU": model.dtype == torch.float32 and not platform.is_cpu(),
        "--kv-cache-dtype-skip-layers on the CPU": (
            cache.kv_cache_dtype_skip_layers and platform.is_cpu()
        ),
        "context parallelism": context_ranks > 1,
        "elastic expert parallelism": parallel.enable_elastic_ep,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        f"a --block-size that {tokens_together()} does not divide": (
            cache.user_specified_block_size and cache.block_size % tokens_together()
        ),
    }
    for what, applies in unsupported.items():
        if applies:
            raise refusal(what)
    if model.get_head_size() and not cache.kv_cache_dtype_skip_layers:
        RowLayout.of(CACHE_BITS[cache.cache_dtype], model.get_head_size())
