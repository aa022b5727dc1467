import errno
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantdock import QuantdockError
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.modeling.evaluation import logits_of, measure
from quantdock.quantize import driver
from quantdock.quantize.data.calibration import read_windows
from quantdock.quantize.data.text import TextSource
from quantdock.quantize.journal import open_journal
from quantdock.quantize.recipe_file import load_recipe
from tests.models import dequantized_model, save_dense, tiny_model
from tests.quantize.tiny import contents, interrupt, quantize, stop_at

TEXT = " ".join(f"Sentence {number * 7919} has words." for number in range(100))


def test_the_command_writes_a_standard_folder_and_reports_it(cli, dense, tmp_path):
    text, output = tmp_path / "text.txt", tmp_path / "mon modèle"
    text.write_text(TEXT)
    flags = ["--bits", 3, "--group-size", 64, "--samples", 4, "--calibration", text]
    code, printed, error = cli("quantize", dense(), *flags, "--output", output)
    assert code == 0, error

    config = json.loads((output / "config.json").read_text())["quantization_config"]
    assert config == json.loads((output / "quantize_config.json").read_text())
    labels = [config[key] for key in ("quant_method", "checkpoint_format", "bits", "desc_act")]
    assert labels == ["gptq", "gptq", 3, False]
    assert config["meta"]["method"] == "omniquant"
    assert re.fullmatch("local text, and .* the model wrote", config["meta"]["calibration"])
    checkpoint = Checkpoint(output)
    assert checkpoint.zero_points.all_ones == 0 and (output / "tokenizer.json").exists()
    assert not list(tmp_path.glob(".*"))
    bits = 8 * sum(info.nbytes for info in checkpoint.layers.values())
    weights = sum(info.out_features * info.in_features for info in checkpoint.layers.values())
    assert f"{bits / weights:.2f} bits per weight" in printed

    held_out = read_windows(TextSource(text), driver.load_tokenizer(dense()), 6, 256, 0)[4:]
    models = (logits_of(dequantized_model(folder)) for folder in (output, dense()))
    reported = float(re.search(r"original: ([\d.]+)", printed)[1])
    assert reported == pytest.approx(measure(held_out, *models).kl_divergence, abs=2e-4)

    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(re.search(r"```yaml\n(.*)```", (output / "README.md").read_text(), re.S)[1])
    again = ["--recipe", recipe, "--calibration", text, "--output", tmp_path / "again"]
    assert cli("quantize", dense(), *again)[0] == 0
    assert contents(tmp_path / "again") == contents(output)


@pytest.mark.parametrize("method", ["rotorquant", "awq", "rtn"])
def test_an_interrupted_run_resumes_to_the_same_bytes(dense, tmp_path, monkeypatch, method):
    quantize(dense(), tmp_path / "whole", method=method)
    seen = stop_at(monkeypatch, method, 1, interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize(dense(), tmp_path / "out", method=method)
    assert not (tmp_path / "out").exists()
    quantize(dense(), tmp_path / "out", method=method)
    assert seen == [0, 1, 1]
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert not list(tmp_path.glob(".*"))


def test_changed_settings_refuse_to_resume(dense, tmp_path, monkeypatch):
    stop_at(monkeypatch, "awq", 1, interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize(dense(), tmp_path / "out", method="awq")
    (tmp_path / "text.txt").write_text(TEXT)
    other = save_dense(tiny_model(seed=1), tmp_path / "other")
    for source, change, message in [
        (dense(), {"group_size": 64}, "group_size was 32 and is now 64"),
        (dense(), {"calibration": tmp_path / "text.txt"}, "calibration text"),
        (other, {}, "the model's checksum"),
    ]:
        with pytest.raises(QuantdockError, match=f"{message}.* delete .*resume"):
            quantize(source, tmp_path / "out", method="awq", **change)
    assert (tmp_path / ".out.quantdock-resume" / "block-0").exists()


def test_one_changed_norm_refuses_to_resume(cli, dense, tmp_path, monkeypatch, caplog):
    source = Path(shutil.copytree(dense(), tmp_path / "in"))
    edit_tensors(lambda _: None)(source)
    stop_at(monkeypatch, "rtn", 1, interrupt)
    command = ["quantize", source, "--method", "rtn", "--recipe", tmp_path / "recipe.yaml"]
    command += ["--output", tmp_path / "out"]
    (tmp_path / "recipe.yaml").write_text("held_out: 0")
    assert cli(*command)[0] == 130
    assert (
        f"Saved 1 of 2 blocks in {tmp_path / '.out.quantdock-resume'}: run the same" in caplog.text
    )
    edit_tensors(lambda t: t["model.layers.0.input_layernorm.weight"][7].add_(1))(source)
    code, _, error = cli(*command)
    assert code == 1 and "the model's checksum" in error


def test_a_full_disk_leaves_no_output_and_loses_no_block(dense, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_the_disk():
        monkeypatch.setattr(torch, "save", full)

    save, seen = torch.save, stop_at(monkeypatch, "rtn", 1, fill_the_disk)
    with pytest.raises(QuantdockError, match=r"No space left.* resume"):
        quantize(dense(), tmp_path / "out", method="rtn")
    monkeypatch.setattr(torch, "save", save)
    with monkeypatch.context() as patch, pytest.raises(QuantdockError, match="No space left"):
        patch.setattr("quantdock.checkpoint.write.writer.save_file", full)
        quantize(dense(), tmp_path / "out", method="rtn")
    assert [path.name for path in tmp_path.iterdir()] == [".out.quantdock-resume"]
    quantize(dense(), tmp_path / "out", method="rtn")
    assert seen == [0, 1, 1]


def test_two_runs_cannot_share_an_output(dense, tmp_path):
    with open_journal(tmp_path / "out", {}), pytest.raises(QuantdockError, match="another run"):
        quantize(dense(), tmp_path / "out")


def test_training_that_diverges_keeps_the_starting_point(dense, tmp_path):
    settings = {"initialization": "paper", "error_feedback": False, "tuning_epochs": 0, "bits": 2}
    untrained = quantize(dense(), tmp_path / "a", epochs=0, **settings)
    diverged = quantize(dense(), tmp_path / "b", epochs=1, let_lr=1e4, **settings)
    trained = quantize(dense(), tmp_path / "c", epochs=3, lwc_lr=0.1, **settings)
    assert diverged.by_text == untrained.by_text
    assert trained.kl_divergence < 0.8 * untrained.kl_divergence


def edit_config(**changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return edit


def edit_tensors(change):
    def edit(folder):
        tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return edit


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_config(model_type="lama"), "does not know the model_type 'lama'"),
        (edit_config(quantization_config={"bits": 4}), "says GPTQ, but no tensor"),
        (edit_config(intermediate_size=64), "config.json implies"),
        (edit_config(hidden_size="wide"), "describes no valid model"),
        (edit_config(num_hidden_layers=1), "no place for model.layers.1"),
        (edit_tensors(lambda t: t.pop(f"{UP}.weight")), f"{UP}.weight is missing"),
        (edit_tensors(lambda t: t.update({f"{UP}.bias": torch.ones(256)})), f"for {UP}.bias"),
        (edit_tensors(lambda t: t[f"{UP}.weight"].fill_(torch.nan)), f"{UP}.weight holds NaN"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "cannot load the tokenizer"),
    ],
)
def test_a_bad_model_gets_one_line(cli, dense, tmp_path, damage, message):
    damage(source := Path(shutil.copytree(dense(), tmp_path / "source")))
    code, _, error = cli("quantize", source, "--method", "rtn", "-o", tmp_path / "out")
    assert code == 1 and message in error and error.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_remote_code_is_not_run_unasked(dense, tmp_path):
    source = Path(shutil.copytree(dense(), tmp_path / "source"))
    (source / "custom.py").write_text("raise SystemExit('ran')")
    edit_config(auto_map={"AutoConfig": "custom.A", "AutoModelForCausalLM": "custom.B"})(source)
    assert quantize(source, tmp_path / "out", method="rtn").kl_divergence > 0


def test_an_output_is_replaced_only_when_asked(dense, tmp_path):
    quantize(dense(), tmp_path / "out", method="rtn")
    with pytest.raises(QuantdockError, match="--overwrite"):
        quantize(dense(), tmp_path / "out", method="rtn", bits=8)
    recipe = load_recipe(method="rtn", bits=8, held_out=0)
    assert driver.Run(dense(), recipe).quantize(tmp_path / "out", overwrite=True).by_text == {}
    assert Checkpoint(tmp_path / "out").spec.bits == 8
