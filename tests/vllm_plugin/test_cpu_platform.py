"""The CPU platform's native paths inside real vLLM, and its sampler."""

import importlib
import os
import re

import pytest
import torch
from safetensors.torch import load_file

from tests import engines
from tests.conformance.tiny import tiny
from tests.conformance.twins import write_twins
from tests.models import dequantized_model, prompt_logprobs, quantize_folder, save_dense, tiny_model
from tests.vllm_plugin.compare import TOKENS, generate_together
from tests.vllm_plugin.folders import edited
from vllm_plugin.cpu.operators.sampling import sample

FILE = "model.safetensors"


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
    in_parts = {r"0\.self_attn\.k_proj": {"bits": 8}, r"0\.mlp\.up_proj": {"bits": 3}}
    folder = quantize_folder(dense, tmp_path / "packed", per_layer=in_parts)
    run = engines.run(generate, folder, env={"QUANTDOCK_KERNEL": "cpu-exact"})
    (results, head), reference = run.value, dequantized_model(folder)
    assert "2 decoder layers fused" in run.log
    assert head == "vllm_plugin.cpu.head"
    for tokens, logprobs in results:
        wanted = prompt_logprobs(reference, tokens)[-len(logprobs) :]
        torch.testing.assert_close(logprobs, wanted, rtol=0, atol=1e-3)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        ("Gemma2ForCausalLM", "float32"),  # its norms and its head are copied
        pytest.param("LlamaForCausalLM", "bfloat16", marks=pytest.mark.slow),
        ("GptOssForCausalLM", "bfloat16"),  # its sinks are
    ],
)
def test_load_weights_reaches_what_native_code_has_copied(tmp_path, architecture, dtype):
    _, first = write_twins(tiny(architecture).bfloat16().float(), tmp_path)

    def change(tensors):
        for name in filter(re.compile("norm|sinks|embed_tokens|lm_head").search, tensors):
            tensors[name] = tensors[name].flip(0) * (4 if "sinks" in name else 1)

    def before_and_after():
        llm = engines.load(first, dtype=dtype, enable_prefix_caching=False)
        before, weights = engines.prompt_logprobs(llm, TOKENS), load_file(second / FILE)
        llm.collective_rpc(lambda worker: worker.get_model().load_weights(weights.items()))
        return before, engines.prompt_logprobs(llm, TOKENS)

    second = edited(first, tmp_path / "second", tensors=change)
    before, after = engines.run(before_and_after).value
    assert torch.equal(after, engines.score(second, TOKENS, dtype=dtype).value)
    assert not torch.equal(after, before)


@pytest.mark.engine
@pytest.mark.parametrize(
    "architecture",
    ["Qwen3NextForCausalLM", pytest.param("NemotronHForCausalLM", marks=pytest.mark.slow)],
)
def test_a_recurrent_layers_cached_prefix_gives_what_the_whole_prompt_gave(tmp_path, architecture):
    """In bfloat16, where vLLM 0.36 would ask the delta rule for a state from inside a prompt."""

    def twice():
        from vllm import SamplingParams

        options = {"enable_prefix_caching": True, "kv_cache_memory_bytes": 64 << 20}
        llm = engines.load(folder, dtype="bfloat16", max_model_len=512, **options)
        size = llm.llm_engine.vllm_config.cache_config.block_size
        prompt = {"prompt_token_ids": (TOKENS * 10)[: size + 2]}
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=20, detokenize=False)
        outputs = [llm.generate(prompt, params, use_tqdm=False)[0] for _ in range(2)]
        tops = [[each.logprob for each in o.outputs[0].logprobs[0].values()] for o in outputs]
        return outputs[1].num_cached_tokens, torch.tensor(tops)

    _, folder = write_twins(tiny(architecture), tmp_path)
    cached, (whole, resumed) = engines.run(twice).value
    assert cached > 0
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0.02)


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

    from vllm_plugin.cpu.worker import supply_layers

    theirs = sampler.apply_top_k_top_p
    supply_layers()
    assert sampler.apply_top_k_top_p is not theirs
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
