"""Checkpoints from the original packers, and one of each other format, in real vLLM."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import awq_layouts, engines
from tests.models import dequantized_model, prompt_logprobs, save_dense, tiny_model
from tests.vllm_plugin.compare import EXACT, TOKENS, rounded_at_load
from tests.vllm_plugin.folders import quantized

pytestmark = pytest.mark.engine

GOLDEN = Path(__file__).parents[1] / "golden" / "checkpoints"
GPTQMODEL = Path(__file__).parent / "gptqmodel"
# The exact kernel in float32, and what a user gets with no options.
ARITHMETIC = pytest.mark.parametrize(
    "exact", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["exact", "default"]
)


def assert_served(folder, expected, exact, tokens=TOKENS, **options):
    """Returns the plugin's log line."""
    options |= {"dtype": "float32"} if exact else {}
    options["max_model_len"] = len(tokens) + 1
    result = engines.score(folder, tokens, EXACT if exact else None, **options)
    error = (result.value - expected).abs().mean()
    print(f"mean log-probability error {error:.5f}")
    assert error < (0.005 if exact else 0.1)
    (line,) = (line for line in result.log.splitlines() if "; kernel " in line)
    return line


def upstream_model(source):
    """Transformers on the weights that OmniQuant itself gave without packing."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source)).float().eval()
    tensors = load_file(source / "model.safetensors") | load_file(source / "expected.safetensors")
    assert set(model.load_state_dict(tensors, strict=False).missing_keys) <= {"lm_head.weight"}
    return model


@ARITHMETIC
@pytest.mark.parametrize(
    ("name", "options", "described"),
    [
        ("llama_w3_let_v2", {}, "GPTQ 3-bit, group 32, zero points v2 (detected"),
        ("llama_w4_v1", {"quantization": "omniquant"}, "4-bit, group 32, zero points v1"),
        ("opt_w4_let_v2", {}, "4-bit, group 32, zero points v2"),
    ],
)
def test_omniquant_as_upstream_saves_it(tmp_path, name, options, described, exact):
    folder = shutil.copytree(GOLDEN / name, tmp_path / "modèle quantifié")  # stray files and all
    expected = prompt_logprobs(upstream_model(folder), TOKENS)
    line = assert_served(folder, expected, exact, **options)
    assert described in line
    assert line.endswith("kernel cpu-exact" if exact else "kernel cpu")


@ARITHMETIC
@pytest.mark.parametrize("name", ["w2", "w3", "w4_act_order"])
def test_written_by_gptqmodel(name, exact):
    expected = json.loads((GPTQMODEL / "expected.json").read_text())
    line = assert_served(
        GPTQMODEL / name, torch.tensor(expected[name]), exact, tokens=expected["tokens"]
    )
    assert ("act-order" in line) == ("act_order" in name)


@ARITHMETIC
@pytest.mark.parametrize(
    ("target", "options", "title"),
    [
        ("awq", {"quantization": "awq-ipex"}, "AWQ"),
        ("marlin", {}, "Marlin"),
        ("rotorquant", {}, "RotorQuant"),
    ],
)
def test_other_formats(tmp_path, target, options, title, exact):
    wide = {"hidden_size": 256, "num_key_value_heads": 4}  # Marlin's tiles
    folder = quantized(tmp_path, "qwen2", wide, target=target, group_size=128)
    expected = prompt_logprobs(dequantized_model(folder), TOKENS)
    assert title in assert_served(folder, expected, exact, **options)


@pytest.mark.parametrize("version", awq_layouts.VERSIONS)
def test_other_awq_layouts(tmp_path, version):
    folder, twin = awq_layouts.model_and_twin(tmp_path, version)
    assert "AWQ" in assert_served(folder, prompt_logprobs(dequantized_model(twin), TOKENS), True)


@ARITHMETIC
def test_rotorquant_at_load(tmp_path, exact):
    model = tiny_model()
    for parameter in model.parameters():  # some CPUs default to bfloat16, which would move codes
        parameter.copy_(parameter.bfloat16())
    folder = save_dense(model, tmp_path)
    unrounded = prompt_logprobs(model, TOKENS)
    expected = prompt_logprobs(rounded_at_load(model, 3, 64), TOKENS)
    assert (expected - unrounded).abs().mean() > 0.2
    settings = {"rotorquant": {"bits": 3, "group_size": 64, "allow_damage": True}}
    options = {"quantization": "rotorquant", "additional_config": settings}
    assert "3-bit, group 64, quantized at load" in assert_served(folder, expected, exact, **options)
