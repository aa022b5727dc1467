"""The functions of vLLM that our CPU platform stands in for."""

from typing import Any

import torch

from quantdock.hosting.patching import Original
from vllm_plugin import features
from vllm_plugin.cpu.operators.recurrent import gated_delta_rule
from vllm_plugin.cpu.operators.sampling import keep_likeliest
from vllm_plugin.cpu.start_up import untouched_zeros
from vllm_plugin.features import patch

_LAYERS = "vllm.model_executor.layers"


def _keeps_the_same_tokens(original: Original) -> bool:
    logits = torch.arange(120.0).sin().view(3, -1) * 4
    limits = torch.tensor([40, 9, 5]), torch.tensor([0.6, 0.8, 1.0])
    return torch.equal(original(logits.clone(), *limits), keep_likeliest(logits, *limits))


@patch(
    "vllm.v1.worker.cpu.sampler:apply_top_k_top_p",
    features.CPU_SAMPLING,
    agrees=_keeps_the_same_tokens,
)
def _keep_likeliest(
    original: Original, logits: Any, k: Any, p: Any, *more: Any, **named: Any
) -> Any:
    """vLLM sorts the vocabulary with its indices, where the values alone would do."""
    return original(logits, k, p, *more, **named) if more or named else keep_likeliest(logits, k, p)


def _allocates_zeros(original: Original) -> bool:
    theirs, ours = original(100, torch.device("cpu")), untouched_zeros(100)
    return theirs.dtype == ours.dtype and torch.equal(theirs, ours)


@patch(
    "vllm.v1.worker.utils:_allocate_kv_cache_buffer",
    features.CPU_QUICK_CACHE,
    agrees=_allocates_zeros,
)
def _allocate_cache(original: Original, raw_size: int, device: Any) -> Any:
    """vLLM writes zeros to the whole cache, which takes seconds and all of its memory."""
    is_ours = raw_size and device.type == "cpu"
    return untouched_zeros(raw_size) if is_ours else original(raw_size, device)


@patch(
    f"{_LAYERS}.mamba.ops.cpu.gdn_attention:register_cpu_gdn_attention_ops", features.CPU_RECURRENT
)
def _register_delta_rule(original: Original) -> None:
    """vLLM's operator takes only bfloat16, and needs kernels that this wheel lacks."""
    vars(torch.ops.vllm)["cpu_gdn_attention_core"] = gated_delta_rule


@patch(f"{_LAYERS}.mamba.abstract:_get_mamba_checkpoint_alignment_info", features.CPU_CACHED_STATES)
def _export_no_states(original: Original, vllm_config: Any) -> tuple[None, bool]:
    """Our recurrences keep no state from inside a prompt, so vLLM must split it there."""
    return None, False


@patch(f"{_LAYERS}.fused_moe.config:FusedMoEConfig.__post_init__", features.CPU_UNGATED_EXPERTS)
def _check_experts(original: Original, config: Any, /, *args: Any) -> None:
    """vLLM refuses them on a CPU before it asks which method would run them."""
    try:
        original(config, *args)
    except NotImplementedError as refusal:  # its last check
        if "is_act_and_mul" not in str(refusal):
            raise


CPU_PATCHES = (
    _keep_likeliest,
    _allocate_cache,
    _register_delta_rule,
    _export_no_states,
    _check_experts,
)
