"""EXL3 folders in real vLLM, with no flag, against the twin that GPTQModel's decoder gives."""

import pytest

from tests import engines, exl3_files
from tests.exl3_files import PADDED, twin
from tests.vllm_plugin.compare import EXACT, FLOAT32_ERROR, measure, scores_of, stored_bytes
from tests.vllm_plugin.folders import add_adapter

pytestmark = pytest.mark.engine
slow = pytest.mark.slow
TENSOR = {"tensor_parallel_size": 2}


@pytest.mark.parametrize(
    ("family", "codebook", "options"),
    [
        ("qwen2", "mcg", TENSOR),
        ("mixtral", "mul1", {}),
        pytest.param("llama", "3inst", {}, marks=slow),
        pytest.param("gemma3", "mul1", {}, marks=slow),
        pytest.param("qwen3", "mul1", {"pipeline_parallel_size": 2}, marks=slow),
        pytest.param("mixtral", "mcg", TENSOR, marks=slow),
        pytest.param("mixtral", "mcg", TENSOR | {"enable_expert_parallel": True}, marks=slow),
    ],
    ids=str,
)
def test_padded_layers_of_every_width(tmp_path, family, codebook, options):
    folder = exl3_files.folder(tmp_path, family, codebook, **PADDED)
    scores = measure(folder, env={} if codebook == "mul1" else EXACT, **options).value
    assert scores.error(twin(folder)) < FLOAT32_ERROR
    assert "lm_head" in scores.packed_layers or "pipeline_parallel_size" in options  # first rank's
    assert scores.packed_bytes < 1.25 * stored_bytes(folder)


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        ({"embedding_bits": 3}, {}),
        pytest.param({"embedding_bits": 6, "tie_word_embeddings": False}, TENSOR, marks=slow),
        pytest.param({}, {"pipeline_parallel_size": 2}, marks=slow),
        pytest.param({"widths": (16, 2.5), "tie_word_embeddings": False}, {}, marks=slow),
        pytest.param({"widths": (16, 2.5), "embedding_bits": 4}, {}, marks=slow),
    ],
    ids=str,
)
def test_a_model_that_vllm_builds_with_no_head_gets_the_stored_one(tmp_path, stored, options):
    folder = exl3_files.folder(tmp_path, "gemma2", **stored, **PADDED)
    scores = measure(folder, **options).value
    assert scores.error(twin(folder)) < FLOAT32_ERROR
    assert ("lm_head" in scores.packed_layers) == ("widths" not in stored)
    assert ("embed_tokens" in scores.packed_layers) == ("embedding_bits" in stored)


@slow
def test_with_a_lora_adapter(tmp_path):
    folder = exl3_files.folder(tmp_path, **PADDED)
    reference = twin(folder)
    adapter = add_adapter(reference, tmp_path / "adapter")

    def serve():
        from vllm.lora.request import LoRARequest

        llm = engines.load(folder, dtype="float32", enable_lora=True)
        return scores_of(llm, lora_request=LoRARequest("adapter", 1, str(adapter)))

    assert engines.run(serve).value.error(reference) < FLOAT32_ERROR
