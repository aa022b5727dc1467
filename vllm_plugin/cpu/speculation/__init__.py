"""Speculative decoding, which vLLM's runner for CPUs without Triton lacks."""

from collections.abc import Callable
from typing import Any

from vllm_plugin import features

NGRAMS = ("ngram", "ngram_gpu")
_DRAFT_MODELS = ("draft_model", "eagle", "eagle3", "mtp")


@features.patch(
    "vllm.config.vllm:VllmConfig._get_standalone_cpu_model_runner_unsupported_features",
    features.CPU_SPECULATION,
)
def allow(original: Callable[..., list[str]], config: Any, /) -> list[str]:
    """Our worker brings a runner that speculates."""
    return [feature for feature in original(config) if feature != "speculative decoding"]


def obstacle(config: Any) -> str | None:
    """What keeps the runner from speculating as it is asked to."""
    drafts, parallel = config.speculative_config, config.parallel_config
    model, has_model = drafts.target_model_config, drafts.method in _DRAFT_MODELS
    models = model, drafts.draft_model_config or model
    obstacles = {
        f"the method {drafts.method}": not has_model and drafts.method not in NGRAMS,
        f"{drafts.rejection_sample_method} rejection": drafts.rejection_sample_method != "standard",
        "sampled drafts": drafts.draft_sample_method != "greedy",
        "adaptive verification": drafts.enable_adaptive_verification,
        "parallel drafting": drafts.parallel_drafting,
        "several MTP modules": drafts.use_multi_module_mtp(),
        "recurrent layers": any(each.is_hybrid or each.is_attention_free for each in models),
        "latent attention": any(each.use_mla for each in models),  # it decodes a token at a time
        "an encoder-decoder model": model.is_encoder_decoder,
        "a draft model beside images or sound": has_model and model.supports_multimodal_inputs,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "trace replay": model.enable_trace_replay,
        "sampling masks": model.return_sampling_mask,
    }
    return next((what for what, applies in obstacles.items() if applies), None)
