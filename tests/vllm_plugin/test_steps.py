"""Quick steps against vLLM's own GPU runner, whose Triton kernels are interpreted on a CPU.

tests/gpu/test_vllm.py runs them in an engine.
"""

import dataclasses
import importlib
import inspect
import random
import re
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests import engines
from tests.vllm_plugin.releases import A_COMMENT, rewrite

pytestmark = pytest.mark.engine

RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
SLOTS, TOKENS, VOCABULARY, DRAFTS = 4, 16, 50, 2


def interpreted(function, *arguments):
    def with_triton():
        import triton.language
        from vllm import triton_utils
        from vllm.v1.worker.gpu import input_batch, model_runner

        triton_utils.triton, triton_utils.tl = triton, triton.language  # vLLM found no GPU
        importlib.reload(input_batch)
        importlib.reload(model_runner)
        return function(*arguments)

    return engines.run(with_triton, env={"TRITON_INTERPRET": "1"})


def new_requests():
    def numbers(*shape):
        values = torch.randint(1, VOCABULARY, shape, dtype=torch.int32)
        return SimpleNamespace(gpu=values, np=values.numpy())

    computed = numbers(SLOTS)
    return SimpleNamespace(
        req_id_to_index={},
        all_token_ids=numbers(SLOTS, 16),
        prefill_len=numbers(SLOTS),
        prompt_len=numbers(SLOTS),
        max_seq_len=numbers(SLOTS).np,
        num_computed_tokens=computed,
        num_computed_tokens_np=computed.np,
        last_sampled_tokens=numbers(SLOTS, 1).gpu.long(),
        next_prefill_tokens=numbers(1, SLOTS).gpu,
        draft_tokens=numbers(SLOTS, DRAFTS).gpu.long(),
    )


def new_runner(requests, unusual):
    """Without its model, which takes a GPU."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner, InputBuffers

    runner, device = object.__new__(GPUModelRunner), torch.device("cpu")
    absent = "adaptive_verification batch_sharder fast_prefill masked_token_ids pcp_manager"
    vars(runner).update(
        dict.fromkeys(absent.split()),
        device=device,
        req_states=requests,
        input_buffers=InputBuffers(SLOTS, TOKENS, device),
        max_num_reqs=SLOTS,
        decode_query_len=1,
        rejection_sampler=None,
        use_pp=False,
        model_config=SimpleNamespace(rswa_window=None),
        model_state=SimpleNamespace(
            num_new_sampled_tokens_per_step=1, compute_sample_logits=lambda hidden: hidden
        ),
        sampler=lambda logits, batch: SimpleNamespace(
            num_sampled=logits.clone(),
            num_rejected=batch.positions[batch.logits_indices],
            address=logits.data_ptr(),
        ),
    )
    vars(runner).update(unusual)
    return runner


def schedules(requests, draw, count, drafting):
    """Requests come, take their prompts in chunks, sit steps out, and give up their slots."""
    running, computed = requests.req_id_to_index, requests.num_computed_tokens_np
    lengths = requests.prefill_len.np
    for step in range(count):
        if draw.random() < 0.1 or not running:
            slot = draw.randrange(SLOTS)
            for name in [name for name, own in running.items() if own == slot]:
                del running[name]
            running[f"request {step}"], lengths[slot] = slot, draw.randint(1, 9)
            computed[slot] = draw.choice([0, lengths[slot] - 1, lengths[slot]])
        names = [name for name in running if draw.random() < 0.95] or list(running)
        tokens = {n: int(np.clip(lengths[running[n]] - computed[running[n]], 1, 3)) for n in names}
        decoding = [n for n in names if drafting and computed[running[n]] >= lengths[running[n]]]
        drafts = {name: [-1] * (DRAFTS - (draw.random() < 0.05)) for name in decoding}
        tokens |= {name: 1 + len(own) for name, own in drafts.items()}
        requests.num_computed_prefill_tokens = np.minimum(computed, lengths)
        yield SimpleNamespace(
            num_scheduled_tokens=tokens,
            total_num_scheduled_tokens=sum(tokens.values()),
            scheduled_spec_decode_tokens=drafts,
            has_structured_output_requests=draw.random() < 0.05,
            mamba_prefill_checkpoints={0: {names[0]: (step, 1)}} if draw.random() < 0.05 else None,
        )
        for name, taken in tokens.items():
            computed[running[name]] += taken - draw.randint(0, len(drafts.get(name, ())))
        requests.last_sampled_tokens.random_(VOCABULARY)
        requests.draft_tokens.random_(VOCABULARY)


def values_of(batch):
    found = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return {k: (v.dtype, v.tolist()) if hasattr(v, "tolist") else v for k, v in found.items()}


def steps_beside_stock(count, drafting=False, **unusual):
    """How many batches were kept, and how many were sampled without a gather."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner, InputBatch

    from vllm_plugin import patches
    from vllm_plugin.speed import steps

    torch.manual_seed(0)
    requests, draw, views = new_requests(), random.Random(0), 0
    unusual |= {"decode_query_len": 1 + DRAFTS * drafting}
    stock, quick = new_runner(requests, unusual), new_runner(requests, unusual)
    patches.install(*patches.QUICK_STEPS)
    prepare, sample = map(inspect.unwrap, [GPUModelRunner.prepare_inputs, GPUModelRunner.sample])
    with torch.inference_mode(), patch.object(steps, "_advance", wraps=steps._advance) as advance:
        for scheduled in schedules(requests, draw, count, drafting):
            if draw.random() < 0.1:
                for runner in stock, quick:
                    InputBatch.make_dummy(2, 7, runner.input_buffers)
            state, _ = stock.gather_batch_req_state(scheduled, False)
            rows = SLOTS if draw.random() < 0.9 else None  # padded for a CUDA graph, or not
            size = SimpleNamespace(num_tokens=max(state.num_tokens, rows or 0), num_reqs=rows)
            expected = prepare(stock, scheduled, state, size, 0)
            batch = quick.prepare_inputs(scheduled, state, size, 0)
            hidden = torch.randn(size.num_tokens, 3)
            _, *wanted = sample(stock, before := hidden.clone(), expected, None)
            output, *sampled = quick.sample(hidden, batch, None)
            assert all(map(torch.equal, [hidden, *sampled], [before, *wanted]))
            assert values_of(batch) == values_of(expected)
            views += output.address == hidden.data_ptr()
    return advance.call_count, views


def test_every_field_of_every_batch_is_as_vllm_makes_it():
    kept, views = interpreted(steps_beside_stock, 200).value
    assert 50 < kept < views < 200


def test_so_it_is_with_drafts():
    kept, views = interpreted(steps_beside_stock, 120, True).value
    assert kept > 20 and views == 0


def test_engines_that_derive_more_from_a_batch_are_left_alone():
    def with_each():
        unusual = {
            "use_pp": True,
            "adaptive_verification": object(),
            "model_config": SimpleNamespace(rswa_window=8),
            "fast_prefill": SimpleNamespace(prepare=lambda *_, **__: None),
        }
        return [steps_beside_stock(12, **dict([item])) for item in unusual.items()]

    usual, others = interpreted(lambda: (steps_beside_stock(12), with_each())).value
    assert min(usual) > 0 and set(others) == {(0, 0)}


def after_edits(edits, drafting=False):
    for method, *edit in edits:
        rewrite(f"{RUNNER}.{method}", *edit)
    return steps_beside_stock(30, drafting)


def test_they_stay_on_through_new_comments():
    result = interpreted(after_edits, [("prepare_inputs", *A_COMMENT), ("sample", *A_COMMENT)])
    assert min(result.value) > 5 and "is off" not in result.log


GATHER = r"hidden_states\[input_batch.logits_indices\]"
CHANGES = {
    "a field from the positions": (
        "prepare_inputs",
        "prompt_lens=prompt_lens",
        "prompt_lens=seq_lens * 2",
    ),
    "other tokens": (
        "prepare_inputs",
        "fast_prefill = None",
        "fast_prefill = None; self.input_buffers.input_ids[:num_reqs] += 1",
    ),
    "a real gather": (
        "sample",
        GATHER,
        "hidden_states.index_select(0, input_batch.logits_indices)",
    ),
    "writing to what was gathered": ("sample", GATHER, r"\g<0>.mul_(2)"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_they_turn_off_at_the_first_step_where_vllm_does_something_else(name):
    """``steps_beside_stock`` holds every step to vLLM's own."""
    result = interpreted(after_edits, [CHANGES[name]])
    assert result.value[0] == 1
    assert re.search("fewer launches is off, .* decodes a sixth slower", result.log)


def test_they_turn_off_where_vllm_does_something_else_with_drafts():
    edit = "prepare_inputs", "=expanded_local_pos,", "=expanded_local_pos + seq_lens[0],"
    result = interpreted(after_edits, [edit], True)
    assert result.value[0] == 1 and "derives expanded_local_pos in another way" in result.log
