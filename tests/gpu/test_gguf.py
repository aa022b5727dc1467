"""GGUF files in vLLM on the card, compiled and in CUDA graphs."""

import pytest
import torch

from quantdock.modeling.loader import load_model
from tests import engines
from tests.gguf_files.written import TOKENS, write
from tests.vllm_plugin.compare import scores_of

pytestmark = pytest.mark.gpu

# The types that differ from the usual mix, and the kernels that they need.
CASES = {
    "with_a_grid": ({"attn_output": ("Q5_K", "IQ3_S")}, "cuda, reference"),
    "fast_experts": ({}, "cuda"),
    "grid_experts": ({"ffn_down_exps": ("Q6_K", "IQ3_S")}, "reference"),
}


def copies_of_the_table(model):
    ends = torch.nn.ModuleList([model.model.embed_tokens, model.lm_head])
    held = sum(tensor.nbytes for tensor in [*ends.buffers(), *ends.parameters()])
    return round(held / (len(TOKENS) * 210))  # a row is one block of Q6_K


@pytest.mark.engine
@pytest.mark.parametrize("case", CASES)
def test_a_file_of_mixed_types(case, tmp_path):
    kinds, kernels = CASES[case]
    twin = write(path := tmp_path / "model.gguf", kinds=kinds, experts="experts" in case)
    memory = {"gpu_memory_utilization": 0.03, "kv_cache_memory_bytes": 64 << 20}

    def serve():
        llm = engines.load(path, dtype="float16", max_model_len=64, **memory)
        return scores_of(llm), llm.apply_model(copies_of_the_table)

    result = engines.run(serve, env={})
    scores, copies = result.value
    assert scores.error(twin) < 0.05 and copies == [1]
    assert f"{kernels}\n" in result.log
    assert ("no CUDA graphs" in result.log) == (case == "grid_experts")
    assert ("Graph capturing finished" in result.log) == (case != "grid_experts")


def test_load_model_holds_a_tied_embedding_once_on_either_device(tmp_path):
    twin, ids = write(path := tmp_path / "model.gguf"), torch.arange(len(TOKENS))
    model = load_model(path, dtype=torch.float16, device_map="cuda")
    for device in "cuda", "cpu", "cuda":
        rows = model.to(device).model.embed_tokens(ids.to(device))
        torch.testing.assert_close(rows.cpu(), twin.model.embed_tokens(ids).half())
        assert copies_of_the_table(model) == 1
