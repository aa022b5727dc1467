"""``quantize --target vllm`` in a vLLM that has not loaded quantdock, on vLLM's own kernels."""

from importlib.metadata import entry_points

import pytest
import torch

from quantdock import load_model
from tests import engines
from tests.conformance.tiny import tiny
from tests.models import prompt_logprobs, save_dense
from tests.quantize.tiny import TOKENS, quantize

pytestmark = [pytest.mark.gpu, pytest.mark.engine]

CASES = {  # the config's changes, and the layers that are not in 4 bits
    "LlamaForCausalLM": ({}, {"down": 8, "o_proj": 2, r"1\.self_attn": 3}),
    # Each token takes every expert, or a near tie in the router would pass for a fault.
    "Qwen3MoeForCausalLM": (
        {"num_hidden_layers": 3, "num_experts_per_tok": 4, "moe_intermediate_size": 128},
        {r"1\.mlp\.experts": 3, r"2\.mlp\.experts": 2},
    ),
}


def alone(folder):
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    room = {"gpu_memory_utilization": 0.03, "kv_cache_memory_bytes": 64 << 20}
    llm = engines.load(folder, enforce_eager=True, max_num_batched_tokens=128, **room)
    assert "quantdock" not in QUANTIZATION_METHODS
    return engines.prompt_logprobs(llm, TOKENS)


def made(root, architecture):
    changes, widths = CASES[architecture]
    model = tiny(architecture, tie_word_embeddings=False, **changes).half()
    layers = [{"match": pattern, "bits": bits} for pattern, bits in widths.items()]
    settings = {"method": "rtn", "group_size": 64, "head_bits": 4, "held_out": 0, "layers": layers}
    quantize(save_dense(model, root / "dense"), root / "packed", target="vllm", **settings)
    return prompt_logprobs(load_model(root / "packed", dtype="float32", dequantize=True), TOKENS)


@pytest.mark.parametrize("architecture", CASES)
def test_it_gives_our_log_probabilities(tmp_path, architecture):
    expected = made(tmp_path, architecture)
    others = {each.name for each in entry_points(group="vllm.general_plugins")} - {"quantdock"}
    found = engines.run(alone, tmp_path / "packed", env={"VLLM_PLUGINS": ",".join(others)}).value
    print(f"mean error {(found - expected).abs().mean():.4f}")
    torch.testing.assert_close(found, expected, rtol=0, atol=0.05)
