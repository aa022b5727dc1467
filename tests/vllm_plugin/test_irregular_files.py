"""Files that a loader misreads if it drops what it does not know."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models import dequantized_model
from tests.vllm_plugin.compare import FLOAT32_ERROR, measure
from tests.vllm_plugin.folders import quantized

pytestmark = pytest.mark.engine

FP8, STALE = "model.layers.1.mlp.down_proj.weight", "model.layers.0.self_attn.o_proj.weight"


@pytest.mark.parametrize(
    "options", [{"safetensors_load_strategy": "eager"}, pytest.param({}, marks=pytest.mark.slow)]
)
def test_fp8_a_stale_weight_and_settings_in_tensors(tmp_path, options):
    folder = quantized(tmp_path, per_layer={r"1\.mlp\.down_proj": None})
    reference, tensors = dequantized_model(folder), load_file(folder / "model.safetensors")
    scales = torch.tensor([[1e-3, 3e-3]])
    spread = scales.repeat_interleave(128, 1)
    tensors[FP8] = (tensors[FP8] / spread).to(torch.float8_e4m3fn)
    reference.get_parameter(FP8).data = tensors[FP8].float() * spread
    settings = {"gptq_bits": [4], "gptq_groupsize": [32], "gptq_sym": [False]}
    tensors |= {f"{FP8}_scale_inv": scales} | {k: torch.tensor(v) for k, v in settings.items()}

    (folder / "model.safetensors").unlink()
    save_file(tensors | {STALE: torch.ones(128, 128)}, folder / "model-1.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "model-1.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert measure(folder, **options).value.error(reference) < FLOAT32_ERROR
