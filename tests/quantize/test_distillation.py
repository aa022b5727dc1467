import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import quantdock
from quantdock import QuantdockError
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.writer import CheckpointWriter
from quantdock.quantize.distillation import lessons, room, run, training
from quantdock.quantize.distillation.influence import output_moments
from quantdock.quantize.distillation.predictions import Predictions
from quantdock.quantize.distillation.student import Student
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.survey import survey
from quantdock.quantize.recipe import Recipe
from quantdock.weight.sharding import join_outputs
from tests import exl3_files
from tests.conformance.tiny import tiny
from tests.models import dequantized_model, save_dense, tiny_model
from tests.published.folders import FOLDERS, with_tokenizer
from tests.quantize.tiny import TOKENS, contents, divergence, quantize, slow

SHORT = {"distill": 2048, "sequence_length": 64, "held_out": 1, "bits": 2}
GPTQMODEL = Path(__file__).parents[1] / "vllm_plugin" / "gptqmodel"


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def changed(one, other):
    """The suffixes of the tensors that differ. Nothing else may."""
    before, after = tensors_in(one), tensors_in(other)
    forms = [{name: (t.shape, t.dtype) for name, t in each.items()} for each in (before, after)]
    assert forms[0] == forms[1]
    same = (
        before[n].flatten().view(torch.uint8).equal(after[n].flatten().view(torch.uint8))
        for n in before
    )
    return {name.rpartition(".")[2] for name, each in zip(before, same, strict=True) if not each}


@pytest.fixture(scope="module")
def rounded(dense, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounded") / "model"
    quantize(dense(), folder, method="rtn", **SHORT | {"distill": 0})
    return folder


def test_it_helps_and_says_what_it_saw(dense, rounded, tmp_path):
    report = quantize(dense(), tmp_path / "out", method="rtn", **SHORT | {"distill": 4096})
    assert {"scales", "weight"} <= changed(rounded, tmp_path / "out")
    original, *models = map(dequantized_model, (dense(), rounded, tmp_path / "out"))
    before, after = (divergence(original, each) for each in models)
    assert after < 0.95 * before

    meta = Checkpoint(tmp_path / "out").config["quantization_config"]["meta"]
    card = (tmp_path / "out" / "README.md").read_text()
    assert meta["recipe"]["distill"] == 4096 and "distilled on 4,096 tokens of `prose, code" in card
    for text in "standard prose", "standard code", "standard chat":
        now = report.by_text[text].kl_divergence
        assert now < report.distilled.before[text].kl_divergence
        assert meta["quality"][text]["kl_divergence"] == pytest.approx(now, abs=1e-5)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@torch.no_grad()
def check_that_the_file_is_the_student(folder, output, is_roomy=True):
    """Before and after all that it may train is shaken. Gives what changed in the file."""
    model = StreamedModel(folder, torch.device("cpu"))
    model.open_files()
    student, tokens = (
        Student(model.open_another(folder), is_roomy),
        TOKENS[None, :16] % model.config.vocab_size,
    )

    def check(path):
        options = {"dequantize": True, "dtype": torch.float32}
        expected = quantdock.load_model(path, **options)(tokens).logits
        assert (student(tokens) - expected).norm() < 0.02 * expected.norm()
        return expected

    before = check(folder)
    torch.manual_seed(0)
    for change in student.parameters():
        change.normal_(0, 0.1)
    student.code_rate.fill_(0.3)
    for layer in student.moving:
        layer.move(torch.randn(layer.positions.shape))
    with CheckpointWriter(output, source=folder) as writer:
        run.write_changed(writer, model, student.tensors())
    assert (check(output) - before).norm() > 0.1 * before.norm()
    return changed(folder, output) - {"bias"}


GPTQ, PACKED = {"qweight", "scales", "weight"}, {"weight_packed", "weight_scale", "weight"}


@pytest.mark.parametrize(
    ("name", "free"),
    [
        ("w3", GPTQ),
        ("w4_act_order", GPTQ),
        ("ct-w4-asymmetric", PACKED),
        ("ct-nvfp4", {"weight_packed", "weight"}),
        ("fp8-block", {"weight"}),
        *slow(
            ("w2", GPTQ),
            ("ar-w4-awq", GPTQ),
            ("ar-widths", GPTQ),
            ("ar-w4-gptq-qwen3_moe", GPTQ),
            ("ct-w4-mixtral", PACKED),
            ("ct-embedding", PACKED),
            ("ct-mxfp4", {"weight_packed", "weight"}),
            ("ct-w8a8", {"weight_scale", "weight"}),
        ),
    ],
)
def test_another_tools_file_takes_what_its_format_leaves_free(tmp_path, name, free):
    folder = FOLDERS.get(name, GPTQMODEL / name)
    assert check_that_the_file_is_the_student(folder, tmp_path / "out") == free


def test_exl3_takes_both_of_its_scales(tmp_path):
    folder = exl3_files.folder(tmp_path)
    assert check_that_the_file_is_the_student(folder, tmp_path / "out") == {"suh", "svh", "weight"}


@pytest.mark.parametrize(
    ("settings", "is_roomy", "codes"),
    [
        ({"head_bits": 4, "embedding_bits": 4}, True, {"codes"}),
        ({"codebook": "trellis"}, False, set()),
        *slow(({"codebook": "trellis"}, True, set()), ({"rotation": "planar"}, False, set())),
    ],
)
def test_rotated_layers_can_still_be_fused(dense, tmp_path, settings, is_roomy, codes):
    settings = settings | {"samples": 1, "held_out": 0, "group_size": 64, "bits": 3}
    quantize(dense(), tmp_path / "in", method="rotorquant", **settings)
    free = check_that_the_file_is_the_student(tmp_path / "in", tmp_path / "out", is_roomy)
    assert free == codes | {"scales", "input_scales", "weight"}
    names = (f"model.layers.0.self_attn.{each}_proj" for each in "qkv")
    assert len(join_outputs(list(map(Checkpoint(tmp_path / "out").weight, names)))) == 1


def test_moving_codes_alone_helps(dense, rounded, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_RATE", 0.0)
    monkeypatch.setattr(training, "_CODE_RATE", 0.8)  # to cross a level in so few steps
    settings = SHORT | {"distill": 4096, "held_out": 8}
    report = quantize(dense(), tmp_path / "out", method="rtn", **settings)
    assert changed(rounded, tmp_path / "out") == {"qweight"}
    before = report.distilled.before["standard prose"].kl_divergence
    assert report.by_text["standard prose"].kl_divergence < 0.95 * before


@pytest.mark.parametrize("rate", [1e30, *slow((30.0,))])
def test_training_that_goes_wrong_changes_nothing(dense, rounded, tmp_path, monkeypatch, rate):
    monkeypatch.setattr(training, "_RATE", rate)
    report = quantize(dense(), tmp_path / "out", method="rtn", **SHORT | {"distill": 256})
    assert not changed(rounded, tmp_path / "out")
    assert any("no better" in line for line in report.lines())


def test_a_state_that_is_worse_on_real_text_is_not_kept(dense, rounded, tmp_path, monkeypatch):
    worse = {"model.norm.weight": 5 * tensors_in(rounded)["model.norm.weight"]}
    monkeypatch.setattr(run.Distillation, "train", lambda *_: (worse, ["norms"]))
    report = quantize(dense(), tmp_path / "out", method="rtn", **SHORT)
    assert not changed(rounded, tmp_path / "out") and not report.distilled.parts
    assert report.by_text == report.distilled.before


def test_a_killed_run_resumes_to_the_same_bytes(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_CODE_RATE", 0.8)
    quantize(dense(), tmp_path / "whole", method="rtn", **SHORT)
    real, steps = training.Training.step, []

    def step(self, number):
        steps.append(number)
        real(self, number)
        if len(steps) == 20:
            raise KeyboardInterrupt

    monkeypatch.setattr(training.Training, "step", step)
    monkeypatch.setattr(training, "_SAVE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        quantize(dense(), tmp_path / "out", method="rtn", **SHORT)
    monkeypatch.setattr(lessons, "whole_model", None)  # the original is not asked again
    assert quantize(dense(), tmp_path / "out", method="rtn", **SHORT).distilled.parts
    assert 0 < steps[20] <= 19 and steps[-1] == 31
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_stored_predictions_are_unbiased_and_give_the_gradient():
    generator = torch.Generator().manual_seed(0)
    true = 2 * torch.randn(2000, generator=generator)
    own = (true + 0.5 * torch.randn(2000, generator=generator)).expand(1, 1000, -1)
    stored = Predictions.of(torch.zeros(1, 1000), true.expand_as(own), generator)
    logs = true.log_softmax(0)
    exact = (logs.exp() * (logs - own[0, 0].log_softmax(0))).sum()
    assert float(stored.divergence(own)) / 1000 == pytest.approx(float(exact), rel=0.03)
    difference = own[0, 0].softmax(0) - logs.exp()
    assert (stored.gradient(own).mean(1) - difference).norm() < 0.1 * difference.norm()


def test_with_less_memory_the_codes_are_held_and_then_it_is_refused(dense, tmp_path, monkeypatch):
    model = StreamedModel(dense(), torch.device("cpu"))
    monkeypatch.setattr(room, "room_on", lambda _: room._bytes(model, 16, 32, 64) - 1)
    report = quantize(dense(), tmp_path / "out", method="rtn", **SHORT)
    assert "scales" in report.distilled.parts and "codes" not in report.distilled.parts
    monkeypatch.setattr(room, "room_on", lambda _: 1000)
    with pytest.raises(QuantdockError, match=r"takes about .* has .* free"):
        quantize(dense(), tmp_path / "none", method="rtn", **SHORT)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Of GPTQModel's files."""
    shape = {"hidden_size": 64, "intermediate_size": 128}
    model = tiny_model(**shape, num_attention_heads=2, num_key_value_heads=1)
    return save_dense(model.half(), tmp_path_factory.mktemp("original"))


def test_the_command_distils_gptqmodels_file(cli, original, tmp_path):
    source, output = with_tokenizer(GPTQMODEL / "w2", tmp_path / "in"), tmp_path / "out"
    (text := tmp_path / "a-login.txt").write_text(" ".join(map(str, range(500))))
    flags = ["--original", original, "--tokens", "8k", "--calibration", text, "-o", output]
    code, printed, error = cli("distill", source, *flags)
    assert code == 0, error
    assert "8,000 tokens of a-login.txt, and prose" in printed and "without distilling" in printed
    assert {"scales"} <= changed(source, output) <= GPTQ
    for name in "config.json", "quantize_config.json":
        assert json.loads((output / name).read_text()) == json.loads((source / name).read_text())
    card = (output / "README.md").read_text()
    assert "another tool" in card and "standard chat" in card and "a-login" not in card
    true, *models = map(dequantized_model, (original, source, output))
    before, after = (divergence(true, each) for each in models)
    assert after < before


def test_bad_requests_get_one_line(cli, dense, original, rounded, tmp_path):
    embedder = save_dense(tiny("Qwen2Model"), tmp_path / "embedder")
    for model, flags, message in [
        (rounded, ["--original", original, "--tokens", "1k"], "differ in lm_head.weight"),
        (dense(), ["--original", dense(), "--tokens", "1k"], "is not quantized"),
        (embedder, ["--original", embedder, "--tokens", "1k"], "does not write text"),
        (rounded, ["--original", dense(), "--tokens", "0"], "nothing to train on"),
        (rounded, ["--original", dense(), "--device", "cpu"], "say how many"),
    ]:
        code, _, error = cli("distill", model, *flags, "-o", tmp_path / "out")
        assert code == 1 and message in error and error.count("\n") == 1
    assert list(tmp_path.iterdir()) == [embedder]


# As under torchrun, but meeting in a file: its store would listen on every address.
ONE_RANK = """
import functools, os, torch
from quantdock.cli import main
join, store = torch.distributed.init_process_group, "{STORE}&rank={RANK}".format(**os.environ)
torch.distributed.init_process_group = functools.partial(join, init_method=store)
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_two_processes_share_the_work(dense, tmp_path, tmp_path_factory, family):
    quantize(dense(family), tmp_path / "in", method="rtn", bits=2)
    command = [sys.executable, "-c", ONE_RANK, "distill", tmp_path / "in", "-o", tmp_path / "out"]
    command += ["--original", dense(family), "--tokens", "32k", "--device", "cpu"]
    launched = os.environ | {"TORCHELASTIC_RUN_ID": "test", "GLOO_SOCKET_IFNAME": "lo"}
    launched["STORE"] = f"file://{tmp_path_factory.mktemp('store')}/store?world_size=2"
    ranks = [
        subprocess.Popen(command, env=launched | {"RANK": rank}, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        printed = [each.communicate(timeout=600)[0] for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    assert [each.returncode for each in ranks] == [0, 0]
    assert "Distilled" in printed[0] and not printed[1]
    true, *models = map(dequantized_model, (dense(family), tmp_path / "in", tmp_path / "out"))
    before, after = (divergence(true, each) for each in models)
    assert after < 0.95 * before and sorted(p.name for p in tmp_path.iterdir()) == ["in", "out"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture",
    [
        "GPT2LMHeadModel",
        "Gemma4ForCausalLM",
        "GptOssForCausalLM",
        "Llama4ForCausalLM",
        "NemotronHForCausalLM",
        "Qwen3_5MoeForConditionalGeneration",
    ],
)
def test_other_kinds_of_block_are_trained(tmp_path, architecture):
    source = save_dense(tiny(architecture), tmp_path / "dense")
    (model := StreamedModel(source, torch.device("cpu"))).open_files()
    with torch.no_grad():
        layers = [n for n, stage in survey(model, Recipe()).stages().items() if not stage.experts]
        moments = output_moments(model, layers, TOKENS[None], 0, lambda _: None)
    rows = {name: sum(map(len, blocks)) for name, blocks in moments.items()}
    assert rows == {name: len(model.module.get_parameter(f"{name}.weight")) for name in layers}

    report = quantize(source, tmp_path / "out", method="rtn", **SHORT | {"distill": 4096})
    assert {"codes", "scales", "norms"} <= set(report.distilled.parts)
    before = sum(each.kl_divergence for each in report.distilled.before.values())
    assert sum(each.kl_divergence for each in report.by_text.values()) < before
