"""Speculation on our CPU platform, and vLLM's GPU runner with our shortcuts, interpreted."""

import json
import random
from functools import cache, partial

import numpy as np
import pytest

from tests import engines
from tests.models import dequantized_model
from tests.vllm_plugin import drafts, gpu_runner, speculating
from tests.vllm_plugin.compare import EXACT
from tests.vllm_plugin.folders import add_adapter, edited, quantized
from tests.vllm_plugin.speculating import GREEDY, SAMPLED, answers, drafted_and_accepted

pytestmark = pytest.mark.engine
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return drafts.every_kind(tmp_path_factory.mktemp("kinds"))


def serve(folder, draft, options):
    from vllm.sampling_params import StructuredOutputsParams

    llm = speculating.load(folder, draft, skip_tokenizer_init=False, **options)
    greedy, counts = answers(llm, GREEDY), drafted_and_accepted(llm)
    grammar = {"structured_outputs": StructuredOutputsParams(regex="(#!?\\$%){30}")}
    others = answers(llm, SAMPLED, logprobs=2) + answers(llm, SAMPLED[:1], **grammar)
    scores = [
        step[token].logprob
        for answer in others[:-1]
        for step, token in zip(answer.logprobs, answer.token_ids, strict=True)
    ]
    preemptions = speculating.counters(llm)["vllm:num_preemptions"]
    return [answer.token_ids for answer in greedy + others], scores, counts, preemptions


@pytest.fixture(scope="module")
def served(cases):
    @cache
    def of(kind, options):
        return engines.run(serve, *cases[kind], json.loads(options), env=EXACT)

    return lambda kind, **options: of(kind, json.dumps(options))


def assert_changes_nothing(served, kind, **options):
    tokens, scores, counts, _ = served(kind, **options).value
    plain = served("none", **options).value
    assert tokens == plain[0]
    assert scores == pytest.approx(plain[1], abs=1e-3)
    return counts


@pytest.mark.parametrize(
    ("kind", "least_accepted", "fused"),
    [
        ("ngram", 0.5, 3),
        ("draft_model", 0.6, 6),
        pytest.param("eagle", 0.6, 3, marks=slow),
        pytest.param("eagle3", 0.2, 3, marks=slow),
        ("mtp", 0.6, 4),
    ],
)
def test_greedy_and_seeded_answers_are_those_without_it(served, kind, least_accepted, fused):
    drafted, accepted = assert_changes_nothing(served, kind)
    assert least_accepted * drafted < accepted < drafted
    assert f"{fused} decoder layers fused" in served(kind).log
    assert "is off" not in served(kind).log


@slow
@pytest.mark.parametrize("kind", ["ngram", "draft_model", "eagle"])
def test_on_two_ranks(served, kind):
    drafted, accepted = assert_changes_nothing(served, kind, tensor_parallel_size=2)
    assert accepted > drafted / 2


@slow
@pytest.mark.parametrize("kind", ["ngram", "draft_model", "eagle"])
def test_with_preemption(served, kind):
    tight = {"block_size": 32, "num_gpu_blocks_override": 8}
    drafted, accepted = assert_changes_nothing(served, kind, **tight)
    assert accepted > drafted / 2 and served(kind, **tight).value[3] > 0


@slow
def test_under_torch_compile(served):
    compiled = served("eagle", compilation_config={"mode": 3}).value
    assert compiled[0] == served("none").value[0] and compiled[2] == served("eagle").value[2]


@slow
@pytest.mark.parametrize("kind", ["ngram", "draft_model", "eagle"])
def test_with_a_low_bit_cache(served, kind):
    result, plain = (served(each, kv_cache_dtype="rotorquant4") for each in (kind, "none"))
    tokens, _, (drafted, accepted), _ = result.value
    assert tokens[: len(GREEDY)] == plain.value[0][: len(GREEDY)] and accepted > drafted / 2
    assert " 0 decoder layers fused" not in result.log


def greedy(folder, draft, adapter=None):
    from vllm.lora.request import LoRARequest

    llm = speculating.load(folder, draft, enable_lora=bool(adapter), kv_cache_memory_bytes=64 << 20)
    if adapter:
        llm.generate = partial(llm.generate, lora_request=LoRARequest("own", 1, str(adapter)))
    return [answer.token_ids for answer in answers(llm, GREEDY, 20)], drafted_and_accepted(llm)


def assert_greedy_tokens_stay(folder, draft, *adapter):
    runs = (engines.run(greedy, folder, each, *adapter, env=EXACT) for each in (draft, None))
    (tokens, counts), (plain, _) = (run.value for run in runs)
    assert tokens == plain and counts[0] > 0
    return counts


@slow
@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3", "opt", "mixtral"])
def test_other_families_draft_for_themselves(tmp_path, family):
    folder = quantized(tmp_path, family)
    draft = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 3}
    drafted, accepted = assert_greedy_tokens_stay(folder, draft)
    assert drafted - accepted <= 3


@slow
def test_an_mtp_block_with_packed_experts(tmp_path):
    (folder, draft), (twin, _) = drafts.mtp_after_the_layers(tmp_path, "Glm4MoeForCausalLM")
    counts = assert_greedy_tokens_stay(folder, draft)
    assert engines.run(greedy, twin, draft).value[1] == counts and counts[1] > 10


@slow
@pytest.mark.parametrize("kind", ["ngram", "eagle"])
def test_with_an_adapter(cases, tmp_path, kind):
    folder, draft = cases[kind]
    adapter = add_adapter(dequantized_model(folder), tmp_path / "adapter")
    assert assert_greedy_tokens_stay(folder, draft, adapter)[1] > 0


@slow
def test_a_dense_model_with_a_packed_draft(cases):
    folder, draft = cases["draft_model"]
    drafted, accepted = assert_greedy_tokens_stay(folder.with_name("plain"), draft)
    assert accepted > drafted / 2


@slow
def test_a_drafts_copy_of_the_head_follows_a_reload(cases, tmp_path):
    folder, draft = cases["eagle"]
    other = edited(folder, tmp_path / "other", tensors=lambda found: found["lm_head.weight"].neg_())

    def accepted_after_a_reload():
        llm = speculating.load(other, draft)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        answers(llm, GREEDY)
        return drafted_and_accepted(llm)

    drafted, accepted = engines.run(accepted_after_a_reload, env=EXACT).value
    assert accepted > drafted / 2


@slow
def test_a_model_that_drafts_for_itself_is_always_right(cases):
    """So the draft's cache misses no token, whatever the chunks, the prefixes and the limits."""
    folder, draft = cases["draft_model"]

    def counts():
        llm = speculating.load(folder, draft | {"model": str(folder)})
        answers(llm, GREEDY)
        return drafted_and_accepted(llm), speculating.shortlists(llm)

    (drafted, accepted), shortlists = engines.run(counts, env=EXACT).value
    assert accepted > 150 and shortlists == 1
    assert drafted - accepted == 3  # with which the scheduler pads the prompt that it has cached


def test_what_it_cannot_do_is_refused_by_name(cases):
    folder, draft = cases["ngram"]
    synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}
    asked = {
        "pipeline parallelism": {"speculative_config": draft, "pipeline_parallel_size": 2},
        "synthetic rejection": {"speculative_config": draft | synthetic},
        "the method suffix": {"speculative_config": {"method": "suffix"}},
    }

    def refusals():
        from vllm import EngineArgs

        for what, options in asked.items():
            with pytest.raises(ValueError, match=f"cannot run speculative decoding with {what}"):
                EngineArgs(str(folder), **options).create_engine_config()

    engines.run(refusals)


def test_n_grams_continue_the_latest_of_the_longest_matches():
    def check():
        from vllm_plugin.cpu.speculation.ngrams import continuation

        draw = random.Random(0)
        for _ in range(2000):
            tokens = draw.choices(range(3), k=draw.randint(1, 14))
            shortest, longest = sorted(draw.choices(range(1, 5), k=2))
            matches = [
                (size, end)
                for size in range(shortest, longest + 1)
                for end in range(size, len(tokens))
                if tokens[end - size : end] == tokens[-size:]
            ]
            count = draw.randint(0, 5)
            expected = (tokens[max(matches)[1] :] * count)[:count] if matches else []
            assert continuation(np.array(tokens), shortest, longest, count) == expected

    engines.run(check)


def on_the_gpu_runner(folder, draft):
    gpu_runner.install()
    llm = speculating.load(folder, draft, kv_cache_memory_bytes=16 << 20)
    return speculating.quick_and_stock_steps(llm, 2, tokens=70)


@slow
@pytest.mark.parametrize("kind", ["ngram", "draft_model", "eagle", "mtp"])
def test_quick_steps_and_replays_change_no_token_of_the_gpu_runner(tmp_path, kind):
    cases = drafts.every_kind(tmp_path, vocab_size=512)
    result = engines.run(on_the_gpu_runner, *cases[kind], env=EXACT | gpu_runner.ENVIRONMENT)
    quick, stock = result.value
    assert quick[0] > 30 and quick[1] > 5 and stock[:2] == (0, 0)
    assert quick[2] == stock[2]
    assert speculating.gaps_to_the_best(cases["none"][0], quick[2][0]).max() < 1e-3


def proposals(folder, draft, is_vllms):
    """The drafts after each number of tokens of one request, whose prompt comes in chunks."""
    if is_vllms:
        gpu_runner.install()
    llm = speculating.load(folder, draft, kv_cache_memory_bytes=16 << 20)
    (runner,), found = llm.collective_rpc(lambda worker: worker.model_runner), []
    drafter = runner.speculator if is_vllms else runner.drafter
    propose = drafter.propose

    def noting(*arguments, **options):
        drafts = propose(*arguments, **options)
        found.append([int(token) for token in drafts[0]])
        return drafts

    drafter.propose = noting
    answers(llm, GREEDY[:1], tokens=60)
    return found[2:14]


@slow
@pytest.mark.parametrize("kind", ["eagle", "eagle3", "mtp"])
def test_drafts_are_those_of_vllms_own_speculator(cases, kind):
    env = EXACT | gpu_runner.ENVIRONMENT
    ours, theirs = (engines.run(proposals, *cases[kind], each, env=env) for each in (False, True))
    assert ours.value == theirs.value and len(ours.value) == 12
