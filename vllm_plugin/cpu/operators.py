"""Stand-ins for the ``torch.ops._C`` operators that vLLM's CPU runner calls."""

from collections.abc import Callable
from typing import Any

import torch

from quantdock.kernels.cpu.attention import decode_latent
from vllm_plugin.cpu import batch, recurrent, sampling


def _nothing(*arguments: Any) -> None:
    return None


def _as_it_is(weight: torch.Tensor) -> torch.Tensor:
    return weight


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    def operator(*arguments: Any) -> Any:
        result = function(*(a.numpy() if isinstance(a, torch.Tensor) else a for a in arguments))
        return None if result is None else torch.from_numpy(result)

    return operator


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
    "compute_slot_mapping_kernel_impl": _on_arrays(batch.encoder_slots),
    "gather_block_table_cpu": _on_arrays(batch.gather_block_table),
    "compute_slot_mapping_cpu": _on_arrays(batch.cache_slots),
    "prepare_prefill_inputs_cpu": _on_arrays(batch.prompt_inputs),
    "get_prompt_logprobs_token_ids_cpu": _on_arrays(batch.prompt_targets),
    "prepare_pos_seq_lens_cpu": _on_arrays(batch.positions_and_lengths),
    "prepare_mrope_positions_cpu": _on_arrays(batch.multimodal_positions),
    "combine_sampled_and_draft_tokens_cpu": _on_arrays(batch.decode_inputs),
    "post_update_cpu": _on_arrays(batch.record_step),
    "gumbel_sample_cpu": sampling.sample,
    "apply_logit_bias_cpu": sampling.apply_logit_bias,
    "mla_decode_kvcache": decode_latent,
    "causal_conv1d_weight_pack": _as_it_is,
    "causal_conv1d_update_cpu_vec": recurrent.convolution_step,
    "mamba_chunk_scan_fwd_cpu": recurrent.mamba_scan,
    "selective_state_update_cpu": recurrent.mamba_step,
}


def install() -> None:
    for name, function in OPERATORS.items():
        setattr(torch.ops._C, name, function)
