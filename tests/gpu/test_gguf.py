"""GGUF files in vLLM on the card, compiled and in CUDA graphs."""

import pytest

from tests.gguf_files.written import write
from tests.vllm_plugin.compare import measure

pytestmark = [pytest.mark.gpu, pytest.mark.engine]


@pytest.mark.parametrize("experts", [False, True], ids=["with_a_grid", "experts"])
def test_a_file_of_mixed_types(experts, tmp_path):
    kinds = {"attn_output": ("Q5_K", "Q8_0" if experts else "IQ3_S")}
    twin = write(path := tmp_path / "model.gguf", kinds=kinds, experts=experts)
    result = measure(path, env={}, dtype="float16", gpu_memory_utilization=0.1)
    assert result.value.error(twin) < 0.05
    assert "kernel cuda" + ", reference" * (not experts) + "\n" in result.log
