"""Fewer launches in a decoding step of vLLM's GPU runner. With fast layers, its host sets the pace.

Both functions stand in for parts of the method that they patch, so they check themselves against
it: in vLLM's warm-up, and then ever more rarely. One difference turns both off.
"""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np
import torch

from vllm_plugin import features

SWITCH_VARIABLE = "QUANTDOCK_QUICK_STEPS"


@dataclasses.dataclass
class _Memory:
    """What a runner keeps from one step to the next."""

    batch: Any = None
    identity: Any = None  # of the steps that ``batch`` describes
    scheduler_fields: set[str] = dataclasses.field(default_factory=set)  # that vLLM's step reads
    kept: Counter[bool] = dataclasses.field(default_factory=Counter)  # with drafts, and without
    sampled: int = 0


class _Watched:
    """Notes which of an object's attributes are read."""

    def __init__(self, watched: Any, names: set[str]) -> None:
        self._watched, self._names = watched, names

    def __getattr__(self, name: str) -> Any:
        self._names.add(name)
        return getattr(self._watched, name)


@features.patch(
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_inputs", features.QUICK_STEPS
)
def prepare_inputs(original: Any, runner: Any, scheduled: Any, /, *args: Any, **kwargs: Any) -> Any:
    """vLLM describes the batch to the GPU anew at each step.

    While the same requests go on decoding, only their tokens and positions change.
    """
    memory, batch = _memory(runner), None
    if features.has(features.QUICK_STEPS):
        with features.failing_safe(features.QUICK_STEPS):
            if _decodes_plainly(runner, args[0]):
                batch = _decoding_batch(original, runner, memory, scheduled, *args, **kwargs)
    if batch is None:
        memory.identity, batch = None, original(runner, scheduled, *args, **kwargs)
    return batch


@features.patch("vllm.v1.worker.gpu.model_runner:GPUModelRunner.sample", features.QUICK_STEPS)
def sample(original: Any, runner: Any, hidden_states: Any, batch: Any, /, *rest: Any) -> Any:
    """vLLM gathers the tokens that need logits even when all do. Three views then serve."""
    memory = _memory(runner)
    is_quick = features.has(features.QUICK_STEPS) and batch is memory.batch
    # The verification of drafts hands the indices to a kernel.
    if not is_quick or batch.num_draft_tokens or runner.batch_sharder is not None:
        return original(runner, hidden_states, batch, *rest)
    memory.sampled += 1
    viewed = (hidden_states, batch.positions, batch.input_ids) if is_due(memory.sampled) else ()
    copies = [each.clone() for each in viewed]
    indices, batch.logits_indices = batch.logits_indices, slice(batch.num_tokens)
    try:
        result = original(runner, hidden_states, batch, *rest)
    except (TypeError, AttributeError):
        result = None
    finally:
        batch.logits_indices = indices
    if result is not None and all(map(_have_same_bits, viewed, copies)):
        return result
    features.lose(features.QUICK_STEPS, "does more than read by a batch's logits_indices")
    for each, copy in zip(viewed, copies, strict=True):
        each.copy_(copy)
    return original(runner, hidden_states, batch, *rest) if result is None else result


def _decoding_batch(
    original: Any, runner: Any, memory: _Memory, scheduled: Any, state: Any, *sizes: Any
) -> Any:
    def vllms_own() -> Any:
        memory.batch = original(runner, _Watched(scheduled, memory.scheduler_fields), state, *sizes)
        memory.identity = _identity(runner, memory, scheduled, state, sizes)
        return memory.batch

    if memory.batch is None:  # no step of the warm-up need follow another, so make up one before
        _move(runner.req_states, -1)
        try:
            vllms_own()
        finally:
            _move(runner.req_states, 1)
    if memory.identity != _identity(runner, memory, scheduled, state, sizes):
        return vllms_own()
    has_drafts = state.num_draft_tokens_np is not None
    memory.kept[has_drafts] += 1
    memory.batch = _advance(runner, memory.batch, state)
    if is_due(memory.kept[has_drafts]):
        ours, theirs = _values(runner, memory.batch), _values(runner, vllms_own())
        if ours != theirs or theirs["logits_indices"] != list(range(state.num_tokens)):
            fields = ", ".join(name for name in theirs if ours.get(name) != theirs[name])
            features.lose(features.QUICK_STEPS, f"derives {fields or 'logits'} in another way")
    return memory.batch


def _memory(runner: Any) -> _Memory:
    if not hasattr(runner, "quantdock_steps"):
        runner.quantdock_steps = _Memory()
    memory: _Memory = runner.quantdock_steps
    return memory


def is_due(count: int) -> bool:
    """A check waits for the GPU, so only the powers of four get one."""
    return count.bit_count() == count.bit_length() % 2 == 1


def _decodes_plainly(runner: Any, state: Any) -> bool:
    """One token and its drafts for each request, in an engine that derives nothing more."""
    drafts = state.num_draft_tokens_np
    return (
        state.num_tokens == len(state.req_ids) + (0 if drafts is None else drafts.sum())
        and not (state.has_prefill or runner.use_pp)
        and runner.model_state.num_new_sampled_tokens_per_step == 1
        and runner.adaptive_verification is None
        and runner.pcp_manager is runner.fast_prefill is runner.model_config.rswa_window is None
    )


def _identity(runner: Any, memory: _Memory, scheduled: Any, state: Any, sizes: Any) -> Any:
    """A dummy run overwrites the shared buffers without passing here, but torch counts writes."""
    writes = runner.input_buffers.query_start_loc._version, runner.input_buffers.is_padding._version
    orders = {name: getattr(scheduled, name) for name in memory.scheduler_fields}
    return (
        state.idx_mapping_np.tobytes(),
        state.num_scheduled_tokens.tobytes(),
        sizes,
        writes,
        orders,
    )


def _move(requests: Any, steps: int) -> None:
    requests.num_computed_tokens_np += steps
    requests.num_computed_tokens.gpu += steps
    requests.last_sampled_tokens += steps
    requests.draft_tokens += steps


def _values(runner: Any, batch: Any) -> dict[str, Any]:
    found = {f"the buffer {name}": each for name, each in vars(runner.input_buffers).items()}
    found |= {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return {name: v.tolist() if hasattr(v, "tolist") else v for name, v in found.items()}


def _have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first.nan_to_num(), second.nan_to_num())


def _advance(runner: Any, batch: Any, state: Any) -> Any:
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
        batch.num_tokens,
    )
    computed = requests.num_computed_tokens_np[state.idx_mapping_np]
    lengths = np.zeros(batch.num_reqs_after_padding, np.int32)
    lengths[: batch.num_reqs] = computed + state.num_scheduled_tokens
    return dataclasses.replace(
        batch,
        req_ids=state.req_ids,
        dcp_local_seq_lens=None,  # the runner fills it in later
        seq_lens_cpu_upper_bound=torch.from_numpy(lengths),
        num_computed_tokens_np=computed,
        prefill_len_np=state.prefill_len_np,
        num_computed_prefill_tokens_np=state.num_computed_prefill_tokens_np,
    )
