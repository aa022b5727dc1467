"""What the real writers wrote, in our reader, commands and Transformers."""

import hashlib
import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import quantdock
from quantdock.checkpoint.read.architecture import check_against_model
from quantdock.checkpoint.read.dummy import random_weight
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import convert
from quantdock.weight import FP8
from tests.models import dequantized_model, prompt_logprobs
from tests.published.folders import FOLDERS, with_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*the config asks for")
each_folder = pytest.mark.parametrize("folder", FOLDERS.values(), ids=FOLDERS)
TOKENS = list(range(27, 64))  # on SmolLM2's special tokens, the float32 twin is itself 0.01 off


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    monkeypatch.setenv("QUANTDOCK_KERNEL", "cpu-exact")


def decoded(checkpoint, layer, dtype=torch.float32):
    if layer not in checkpoint.layers:
        return checkpoint.tensor(f"{layer}.weight").to(dtype)
    weight = checkpoint.weight(layer)
    if weight.decoding == FP8:  # AutoRound rounds a float32 scale before it multiplies
        weight = replace(weight, scales=weight.scales.to(dtype))
    return weight.dequantize(dtype)


@each_folder
@pytest.mark.filterwarnings("error:.*does not know")
def test_every_layer_decodes_as_its_writer_decodes_it(folder):
    checkpoint, recorded = Checkpoint(folder), json.loads((folder / "decoded.json").read_text())
    assert len(recorded["layers"]) == len(checkpoint.layers) + len(checkpoint.scaled)
    samples = folder / "decoded.samples"
    for layer, (dtype, digest) in recorded["layers"].items():
        weight = decoded(checkpoint, layer, getattr(torch, dtype))
        if samples.exists():  # its writer multiplies in another order
            rows = load_file(samples)[layer]
            torch.testing.assert_close(weight[: len(rows)], rows, rtol=3e-7, atol=0)
        else:
            values = (weight.float() + 0.0).numpy().tobytes()
            assert hashlib.sha256(values).hexdigest()[:16] == digest, layer


@each_folder
def test_a_layer_asks_for_eight_bit_inputs_if_its_file_does(folder):
    checkpoint = Checkpoint(folder)
    asks = "w8a8|w4a4|static|ar-(fp8|..fp4)|^fp8|mo-(?!int8|fp8-block|nvfp4-w4a16)"
    name, layer = next(iter(checkpoint.layers.items()))
    drawn = random_weight(checkpoint.spec, name, layer.out_features, layer.in_features)
    expected = bool(re.search(asks, folder.name))
    assert checkpoint.weight(name).rounds_inputs == drawn.rounds_inputs == expected


@each_folder
def test_it_runs_packed_in_transformers_and_is_saved_whole(folder, tmp_path):
    expected = prompt_logprobs(dequantized_model(folder), TOKENS)
    model = quantdock.load_model(folder, dtype="float32")
    assert any(".packed_" in name for name, _ in model.named_buffers())
    torch.testing.assert_close(prompt_logprobs(model, TOKENS), expected, rtol=0, atol=1e-3)
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path)
    again = quantdock.load_model(tmp_path, dtype="float32")
    torch.testing.assert_close(prompt_logprobs(again, TOKENS), expected, rtol=0, atol=1e-3)


@each_folder
def test_it_converts_to_compressed_tensors_exactly(folder, tmp_path):
    source = check_against_model(Checkpoint(folder))
    if source.has_act_order:
        with pytest.raises(quantdock.QuantdockError, match="activation order"):
            convert(source, "compressed-tensors", tmp_path / "out", mixed_widths=True)
        return
    convert(source, "compressed-tensors", tmp_path / "out", mixed_widths=True)
    written = Checkpoint(tmp_path / "out")
    assert not written.irregularities
    for layer in source.layers:
        assert torch.equal(decoded(written, layer), decoded(source, layer))


@pytest.mark.slow
@each_folder
def test_eval_and_chat_agree_with_the_converted_dense_model(folder, cli, tmp_path):
    packed, dense = with_tokenizer(folder, tmp_path / "packed"), tmp_path / "dense"
    assert cli("convert", packed, "--to=dense", "--dtype=float32", "-o", dense)[0] == 0
    (tmp_path / "text.txt").write_text(" ".join(str(n * 7919) for n in range(12)))
    code, output, _ = cli(
        "eval", packed, "--baseline", dense, "--text", tmp_path / "text.txt", "--json"
    )
    assert code == 0 and json.loads(output)["kl_divergence"] < 1e-6
    answers = [cli("chat", each, "--prompt=1+2", "--max-new-tokens=4") for each in (packed, dense)]
    assert answers[0][:2] == answers[1][:2] and answers[0][0] == 0


@each_folder
def test_inspect_names_the_format_and_a_fast_kernel(folder, cli):
    code, output, _ = cli("inspect", folder)
    assert code == 0 and f"vllm serve {folder}" in output and "reference" not in output
    assert ("7-bit held as 8-bit" in output) == (folder.name in ("ar-widths", "ct-widths"))
    assert "5-bit held" not in output and "6-bit held" not in output
