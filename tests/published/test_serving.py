"""Published folders in real vLLM, and our export in engines that have never heard of us."""

import re

import pytest
import torch

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import convert
from tests import engines
from tests.models import dequantized_model, prompt_logprobs
from tests.published.folders import FOLDERS
from tests.vllm_plugin.compare import EXACT, FLOAT32_ERROR, TOKENS, measure, scores_of
from tests.vllm_plugin.folders import add_adapter, quantized

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:.*the config asks for")]
QUICK = ("ar-widths", "ct-embedding", "ct-fp8-static", "ct-mixed-qwen3_moe", "ct-old-actorder")
ADAPTED = [name for name in FOLDERS if re.fullmatch("(ct-mixed|ar-widths)(-smollm2)?", name)]


def quick_or_slow(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", quick_or_slow(FOLDERS, QUICK))
def test_our_cpu_platform_takes_it_with_no_flag(name):
    result = measure(FOLDERS[name])
    assert result.value.error(dequantized_model(FOLDERS[name])) < FLOAT32_ERROR
    assert result.value.packed_bytes > 0
    assert ("without that rounding" in result.log) == bool(Checkpoint(FOLDERS[name]).spec.changes)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FOLDERS if "smollm2" not in name])  # 9 heads
def test_on_two_ranks(name):
    result = measure(FOLDERS[name], tensor_parallel_size=2, quantization="quantdock")
    assert result.value.error(dequantized_model(FOLDERS[name])) < FLOAT32_ERROR


@pytest.mark.parametrize("name", quick_or_slow(ADAPTED, ()))
def test_with_a_lora_adapter(name, tmp_path):
    reference = dequantized_model(FOLDERS[name])
    adapter = add_adapter(reference, tmp_path / "adapter")

    def serve():
        from vllm.lora.request import LoRARequest

        llm = engines.load(FOLDERS[name], dtype="float32", enable_lora=True)
        return scores_of(llm, lora_request=LoRARequest("adapter", 1, str(adapter)))

    assert engines.run(serve, env=EXACT).value.error(reference) < FLOAT32_ERROR


@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 4},
        {"bits": 3, "per_layer": {"o_proj": None}},
        {"bits": 3, "sym": True, "per_layer": {"down_proj": {"bits": 8, "group_size": -1}}},
        {"target": "awq", "lm_head": True},
        {"bits": 2, "sym": True},
    ],
    ids=str,
)
def test_our_export_loads_in_stock_transformers(settings, tmp_path):
    from transformers import CompressedTensorsConfig as Config
    from transformers import LlamaForCausalLM

    from quantdock.modeling.loader import stock_from_pretrained

    folder = quantized(tmp_path, **settings)
    convert(Checkpoint(folder), "compressed-tensors", tmp_path / "export", verify=True)
    # Transformers cannot keep zero points packed, from llm-compressor's own files either.
    expanded = {} if "sym" in settings else {"quantization_config": Config(dequantize=True)}
    model = stock_from_pretrained(
        LlamaForCausalLM, tmp_path / "export", dtype=torch.float32, **expanded
    )
    assert not [m for m in model.modules() if type(m).__module__.startswith("quantdock")]
    expected = prompt_logprobs(dequantized_model(folder), TOKENS)
    torch.testing.assert_close(prompt_logprobs(model, TOKENS), expected, rtol=0, atol=5e-3)
