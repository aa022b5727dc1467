"""Fewer launches in a decoding step of vLLM's GPU runner. With fast layers, its host sets the pace.

Both functions stand in for parts of the method that they patch, so they fit only its known source.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from vllm_plugin import features

SWITCH_VARIABLE = "QUANTDOCK_QUICK_STEPS"


def prepare_inputs(
    original: Any, runner: Any, scheduled: Any, state: Any, batch_desc: Any, num_active_loras: int
) -> Any:
    """While the same requests go on decoding, only their tokens and positions change."""
    is_plain = _decodes_plainly(runner, state)
    kept_for, batch = getattr(runner, "quantdock_batch", (None, None))
    if is_plain and kept_for == _identity(runner, state, batch_desc):
        return _advance(runner, batch, scheduled, state)
    batch = original(runner, scheduled, state, batch_desc, num_active_loras)
    runner.quantdock_batch = _identity(runner, state, batch_desc) if is_plain else None, batch
    return batch


def sample(original: Any, runner: Any, hidden_states: Any, batch: Any, *rest: Any) -> Any:
    """Where every token needs logits, three gathers become views."""
    if not _decodes_plainly(runner, batch) or runner.batch_sharder is not None:
        return original(runner, hidden_states, batch, *rest)
    indices, batch.logits_indices = batch.logits_indices, slice(batch.num_tokens)
    try:
        return original(runner, hidden_states, batch, *rest)
    finally:
        batch.logits_indices = indices


def _decodes_plainly(runner: Any, batch: Any) -> bool:
    """One token for each request, in an engine that derives nothing more from them."""
    return (
        features.has(features.QUICK_STEPS)
        and batch.num_tokens == len(batch.req_ids)
        and not (batch.has_prefill or runner.num_speculative_steps or runner.use_pp)
        and runner.model_state.num_new_sampled_tokens_per_step == 1
        and runner.pcp_manager is runner.fast_prefill is runner.model_config.rswa_window is None
    )


def _identity(runner: Any, state: Any, batch_desc: Any) -> tuple[Any, ...]:
    """A dummy run overwrites the shared buffers without passing here, but torch counts writes."""
    writes = runner.input_buffers.query_start_loc._version, runner.input_buffers.is_padding._version
    return state.idx_mapping_np.tobytes(), batch_desc, writes


def _advance(runner: Any, batch: Any, scheduled: Any, state: Any) -> Any:
    from vllm.v1.worker.gpu import input_batch

    requests, buffers = runner.req_states, runner.input_buffers
    input_batch.prepare_pos_seq_lens(
        batch.idx_mapping,
        batch.query_start_loc,
        requests.num_computed_tokens.gpu,
        buffers.positions,
        buffers.seq_lens,
    )
    input_batch.combine_sampled_and_draft_tokens(
        buffers.input_ids,
        batch.idx_mapping,
        requests.last_sampled_tokens,
        batch.query_start_loc,
        batch.seq_lens,
        requests.prefill_len.gpu,
        requests.draft_tokens,
        batch.cu_num_logits,
        batch.num_reqs,
    )
    computed = requests.num_computed_tokens_np[state.idx_mapping_np]
    lengths = np.zeros(batch.num_reqs_after_padding, np.int32)
    lengths[: batch.num_reqs] = computed + 1
    return replace(
        batch,
        req_ids=state.req_ids,
        seq_lens_cpu_upper_bound=torch.from_numpy(lengths),
        num_computed_tokens_np=computed,
        prefill_len_np=state.prefill_len_np,
        num_computed_prefill_tokens_np=state.num_computed_prefill_tokens_np,
        has_structured_output_reqs=scheduled.has_structured_output_requests,
    )
