"""The CPU platform's native paths inside real vLLM, and its sampler."""

import importlib
import os

import pytest
import torch

from tests import engines
from tests.models import dequantized_model, prompt_logprobs, quantize_folder, save_dense, tiny_model
from tests.vllm_plugin.compare import generate_together
from vllm_plugin.cpu.sampling import sample


def generate(folder):
    results, llm = generate_together(folder, quantization="omniquant", dtype="float32")
    return results, llm.apply_model(home_of_the_heads_product)[0]


def home_of_the_heads_product(model):
    head = model.lm_head if hasattr(model, "lm_head") else model.model.embed_tokens
    return head.cpu_linear.__module__


@pytest.mark.engine
@pytest.mark.parametrize(
    "family",
    ["qwen2", "gemma2"]
    + [
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("llama", "mistral", "qwen3", "gemma3")
    ],
)
def test_fused_layers_and_the_narrowed_head_match_transformers(tmp_path, family):
    dense = save_dense(tiny_model(family).bfloat16(), tmp_path / "dense")
    folder = quantize_folder(dense, tmp_path / "packed")
    run = engines.run(generate, folder, env={"QUANTDOCK_KERNEL": "cpu-exact"})
    (results, head), reference = run.value, dequantized_model(folder)
    assert "2 decoder layers fused" in run.log
    assert head == "vllm_plugin.cpu.head"
    for tokens, logprobs in results:
        wanted = prompt_logprobs(reference, tokens)[-len(logprobs) :]
        torch.testing.assert_close(logprobs, wanted, rtol=0, atol=1e-3)


@pytest.mark.engine
@pytest.mark.slow
def test_threads_follow_a_containers_quota(tmp_path):
    def threads_under_a_quota():
        from vllm.utils import torch_utils

        torch_utils._cgroup_cpu_limit = lambda: 1.5
        torch.set_num_threads(2)
        os.environ.pop("OMP_NUM_THREADS", None)
        return engines.load(folder).apply_model(lambda _: torch.get_num_threads())

    folder = save_dense(tiny_model(), tmp_path)
    assert engines.run(threads_under_a_quota).value == [1]


@pytest.mark.engine
def test_a_users_own_program_is_never_forked(tmp_path):
    def after_each_config():
        from vllm import EngineArgs

        from vllm_plugin.cpu import start_up

        del os.environ[engines.START_METHOD]
        importlib.reload(start_up)  # as if the program had started without it
        methods = []
        for _ in range(2):
            EngineArgs(str(folder), max_model_len=64).create_engine_config()
            methods.append(os.environ[engines.START_METHOD])
        return methods

    folder = save_dense(tiny_model(), tmp_path)
    assert engines.run(after_each_config).value == ["spawn", "spawn"]


def filter_both_ways():
    from vllm.v1.worker.cpu import sampler

    from vllm_plugin import patches

    theirs = sampler.apply_top_k_top_p
    assert "apply_top_k_top_p" in sampler.CPUSampler._sample_random.__code__.co_names
    patches.install(patches.CPU_TOP_P)
    logits = 3 * torch.randn(6, 500, generator=torch.Generator().manual_seed(0))
    logits[4] = logits[4].round()
    logits[5, 40:] = -torch.inf
    k, p = torch.tensor([500, 1, 20, 500, 30, 50]), torch.tensor([1, 1, 0.8, 1e-6, 0.7, 0.95])
    return [
        [
            each(logits.clone(), *limits).sort().values
            for each in (theirs, sampler.apply_top_k_top_p)
        ]
        for limits in [(k, p), (k, None), (None, p), (None, None)]
    ]


@pytest.mark.engine
def test_top_k_and_top_p_keep_what_vllm_keeps():
    for theirs, ours in engines.run(filter_both_ways).value:
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("temperature", [0.0, 0.5])
def test_draws_follow_the_distribution(temperature):
    logits, draws = torch.tensor([1.0, -torch.inf, 0.0, 1.5, -torch.inf]), 4000
    state = torch.zeros(draws, dtype=torch.int32), torch.tensor([temperature]), torch.tensor([-7])
    tokens = sample(logits.expand(draws, -1), *state, torch.arange(draws), True, False, False)
    shares = tokens.bincount(minlength=5) / draws
    wanted = (logits / max(temperature, 1e-3)).softmax(0)
    assert not shares[wanted == 0].any()
    torch.testing.assert_close(shares, wanted, rtol=0, atol=0.025)
