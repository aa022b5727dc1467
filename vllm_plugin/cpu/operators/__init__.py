"""Stand-ins for the ``torch.ops._C`` operators that vLLM's CPU runner calls.

Their parameters have vLLM's names, which lets `probe` see that they still come in our order.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch

from quantdock.kernels.cpu.attention import decode_latent
from vllm_plugin import features
from vllm_plugin.cpu.operators import batch, recurrent, sampling

Operators = dict[str, Callable[..., Any]]


def _nothing(*arguments: Any) -> None:
    return None


def _as_it_is(weight: torch.Tensor) -> torch.Tensor:
    return weight


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def operator(*arguments: Any) -> Any:
        result = function(*(a.numpy() if isinstance(a, torch.Tensor) else a for a in arguments))
        return None if result is None else torch.from_numpy(result)

    return operator


def _tanh_gelu(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(torch.nn.functional.gelu(x, approximate="tanh"))


def _quick_gelu(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(x * torch.sigmoid(1.702 * x))


_CALLED_DIRECTLY: Operators = {
    "init_cpu_memory_env": _nothing,
    "get_scheduler_metadata": _nothing,
    "gelu_new": _tanh_gelu,
    "gelu_fast": _tanh_gelu,
    "gelu_quick": _quick_gelu,
    "compute_slot_mapping_kernel_impl": _on_arrays(batch.encoder_slots),
    "causal_conv1d_weight_pack": _as_it_is,
}
# Each of the others has a wrapper in ``vllm._cpu_ops``.
_OF_RUNNER: Operators = {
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
}
_OF_LATENT_ATTENTION: Operators = {"mla_decode_kvcache": decode_latent}
_OF_RECURRENT_LAYERS: Operators = {
    "causal_conv1d_update_cpu_vec": recurrent.convolution_step,
    "mamba_chunk_scan_fwd_cpu": recurrent.mamba_scan,
    "selective_state_update_cpu": recurrent.mamba_step,
}
_OF_FEATURE = {
    features.CPU_RUNNER: _OF_RUNNER,
    features.CPU_LATENT_ATTENTION: _OF_LATENT_ATTENTION,
    features.CPU_RECURRENT: _OF_RECURRENT_LAYERS,
}


def install() -> None:
    for operators in _CALLED_DIRECTLY, *_OF_FEATURE.values():
        vars(torch.ops._C).update(operators)


def probe() -> None:
    """Turns off each feature with an operator that vLLM calls in another way than we expect."""
    for feature, operators in _OF_FEATURE.items():
        for name, ours in operators.items():
            if not _is_called_as_expected(name, inspect.signature(ours)):
                features.lose(feature, f"calls the operator {name} in another way")


def _is_called_as_expected(name: str, ours: inspect.Signature) -> bool:
    """vLLM's wrapper gets its parameters' names as their values. A new name is no difference."""
    from vllm import _cpu_ops

    try:
        wrapper = getattr(_cpu_ops, name, None) or getattr(_cpu_ops, f"{name}_cpu")
        with patch.object(torch.ops._C, name) as operator:
            wrapper(**{each: each for each in inspect.signature(wrapper).parameters})
        taken = ours.bind(*operator.call_args.args, **operator.call_args.kwargs).arguments
    except (AttributeError, TypeError):
        return False
    return all(given == own or given not in ours.parameters for own, given in taken.items())
