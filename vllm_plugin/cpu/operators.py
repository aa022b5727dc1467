"""Stand-ins for the ``torch.ops._C`` operators that vLLM's CPU runner calls."""

from collections.abc import Callable
from typing import Any

import torch

from vllm_plugin.cpu import attention, batch, sampling


def _nothing(*arguments: Any) -> None:
    return None


def _tanh_gelu(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(torch.nn.functional.gelu(x, approximate="tanh"))


def _quick_gelu(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(x * torch.sigmoid(1.702 * x))


OPERATORS: dict[str, Callable[..., Any]] = {
    "init_cpu_memory_env": _nothing,
    "get_scheduler_metadata": _nothing,
    "gelu_new": _tanh_gelu,
    "gelu_fast": _tanh_gelu,
    "gelu_quick": _quick_gelu,
    "cpu_attn_reshape_and_cache": attention.write_cache,
    "cpu_attention_with_kv_cache": attention.attend,
    "compute_slot_mapping_kernel_impl": batch.encoder_slots,
    "gather_block_table_cpu": batch.gather_block_table,
    "compute_slot_mapping_cpu": batch.cache_slots,
    "prepare_prefill_inputs_cpu": batch.prompt_inputs,
    "get_prompt_logprobs_token_ids_cpu": batch.prompt_targets,
    "prepare_pos_seq_lens_cpu": batch.positions_and_lengths,
    "prepare_mrope_positions_cpu": batch.multimodal_positions,
    "combine_sampled_and_draft_tokens_cpu": batch.decode_inputs,
    "post_update_cpu": batch.record_step,
    "gumbel_sample_cpu": sampling.sample,
    "apply_logit_bias_cpu": sampling.apply_logit_bias,
}


def install() -> None:
    for name, function in OPERATORS.items():
        setattr(torch.ops._C, name, function)
