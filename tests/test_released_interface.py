"""The examples in the manual of commit b932bcd, on a tiny model and at its sizes.

Its GPTQModel examples run in test_gptqmodel.py, and serving in the engines' own tests.
"""

import contextlib
import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch

import quantdock
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.cli import main
from tests.golden_layers import GOLDEN
from tests.modeling.folders import error, packed_layers
from tests.models import dequantized_model, save_dense, tiny_model

pytestmark = pytest.mark.slow

# A local folder of this name wins over the hub's model.
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIRST = [
    "quantize my-run --calibration my-run/train.jsonl --repo-id me/my-model -o my-model",
    f"quantize {SMOL} --method rotorquant --bits 3 --output smol-rotor",
    "quantize my-run --recipe marlin --calibration my-run/train.jsonl -o MODEL",
]
WRITING = {
    f"quantize {SMOL} --bits 3 --group-size 64 --output DIR": "GPTQ 3-bit, group 64",
    f"quantize {SMOL} --bits 3.5 --output DIR": "GPTQ",
    "quantize my-run --size 1MB --output DIR": "GPTQ",
    "quantize my-run --method rotorquant --codebook trellis --bits 3 --output DIR": "trellis",
    "quantize my-run --group-size 64 --head-bits 4 --samples 16 -o DIR": "4-bit, group 64",
    "quantize my-run --recipe recipe.yaml -o DIR": "3/4-bit, group 64",
    "quantize llama --replay omni_parameters.pth --bits 3 --output DIR": "3-bit",
    "convert MODEL --to dense --output DIR --verify --generate": "dense",
    "convert MODEL --to gptq --output DIR --verify": "zero points v1",
    "convert MODEL --to gptq_v2 --output DIR": "zero points v2",
    "convert MODEL --to awq --output DIR --verify": "AWQ",
    "convert MODEL --to marlin --output DIR --verify": "Marlin",
    "convert my-model --to compressed-tensors --output DIR --verify": "compressed-tensors",
}
READING = {
    "--version": quantdock.__version__,
    f"quantize {SMOL} --size 0.75MB --dry-run": "B",
    "eval my-model --baseline my-run --text my-run/test.jsonl": "KL",
    "eval my-model --text my-run/test.jsonl --zero-points v1": "erplexity",
    "inspect my-model": "vllm serve my-model",
    "inspect my-model --capability 7.5": "dtype float16",
    'chat smol-rotor --prompt "What is the capital of France?"': "\n",
    'chat my-model --prompt "Hello" --system TEXT --max-new-tokens 128 --dtype float32': "\n",
}
RECIPE = r"""
method: omniquant
bits: 3
group_size: 64
layers:
  - match: 'layers\.0\.mlp'
    skip: true
  - match: 'down_proj'
    bits: 4
"""
PYTHON = """
import quantdock.hf
from transformers import AutoModelForCausalLM, pipeline

model = AutoModelForCausalLM.from_pretrained("my-model", device_map="auto")
answer = pipeline("text-generation", model="my-model")("The capital of France is")

from peft import LoraConfig, get_peft_model

tuned = get_peft_model(quantdock.load_model("my-model"), LoraConfig(target_modules="all-linear"))

loaded = quantdock.load_model(
    "my-model",
    dtype=None,
    device_map=None,
    revision=None,
    zero_points=None,
    dequantize=False,
    trust_remote_code=False,
)
layer = quantdock.load_linear(
    "my-model", "model.layers.0.mlp.up_proj", device="cpu", dtype=torch.float32
)

from rotorquant_weights import dequantize_to_state_dict, load_quantized_package

package = load_quantized_package("smol-rotor")
rotor = AutoModelForCausalLM.from_pretrained(package["model_id"])
rotor.load_state_dict(dequantize_to_state_dict(package, dtype=torch.float32, device="cpu"))
"""


@pytest.fixture(scope="module", autouse=True)
def users_folder(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("user")):
        shape = {"hidden_size": 256, "num_key_value_heads": 4, "max_position_embeddings": 64}
        run = save_dense(tiny_model(**shape), Path("my-run"))
        for name, numbers in ("train.jsonl", range(900)), ("test.jsonl", range(900, 920)):
            lines = (json.dumps({"text": f"Week {n} cost {n * 7919} crowns."}) for n in numbers)
            (run / name).write_text("\n".join(lines))
        shutil.copytree(run, SMOL)
        upstream = GOLDEN / "checkpoints" / "llama_w3_let_v2"
        Path("llama").mkdir()
        shutil.copy(upstream / "config.json", "llama")
        shutil.copy(upstream / "base.safetensors", "llama/model.safetensors")
        shutil.copy(upstream / "omni_parameters.pth", ".")
        Path("recipe.yaml").write_text(RECIPE)
        for command in FIRST:
            with pytest.raises(SystemExit) as stop:
                main(shlex.split(command))
            assert not stop.value.code, command
        yield


@pytest.mark.parametrize("command", WRITING)
def test_a_command_that_writes(cli, command):
    shutil.rmtree("DIR", ignore_errors=True)
    code, _, message = cli(*shlex.split(command))
    assert code == 0, message
    assert WRITING[command] in Checkpoint("DIR").describe()


@pytest.mark.parametrize("command", READING)
def test_a_command_that_reads(cli, command):
    code, printed, message = cli(*shlex.split(command))
    assert code == 0 and READING[command] in printed, message


def test_the_python_examples(monkeypatch):
    monkeypatch.setitem(sys.modules, "gptqmodel", None)  # PEFT would import it, which is slow
    monkeypatch.setenv("QUANTDOCK_KERNEL", "cpu-exact")
    names = {"torch": torch}
    exec(PYTHON, names)
    twin = dequantized_model("my-model")
    for name in "model", "tuned", "loaded":
        assert packed_layers(names[name]) and error(names[name], twin) < 1e-3
    assert names["answer"][0]["generated_text"].startswith("The capital of France is")
    expected = twin.model.layers[0].mlp.up_proj.weight
    torch.testing.assert_close(names["layer"](torch.eye(256)).T, expected)
    assert error(names["rotor"], dequantized_model("smol-rotor")) < 1e-3


@pytest.mark.parametrize(
    "name",
    [
        *(f"serve/gemma-{card}.yaml" for card in ("2-9b-t4", "2-27b-two-t4", "3-t4")),
        *("serve/gemma-2-quick-start.yaml", "serve/cpu.yaml", "recipes/quick.yaml"),
        *("tgi/Dockerfile", "tgi/omniquant.env", "tgi/omniquant-gemma2-t4.env"),
        *("tgi/awq-ipex-cpu.env", "tgi/rotorquant.env"),
    ],
)
def test_a_file_that_the_examples_name_is_still_there(name):
    assert (Path(__file__).parent.parent / "configs" / name).is_file()
