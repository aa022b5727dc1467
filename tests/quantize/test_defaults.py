"""Under default settings: no ruined model, no raw codes taken for weights, and no leak."""

import ctypes
import errno
import json
import os
import shutil
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.conformance.tiny import tiny
from tests.models import dequantized_model, save_dense, tiny_model
from tests.quantize.tiny import contents, divergence, quantize, stop_at

LETTERS = torch.randint(40, 90, (4352,), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("".join(map(chr, LETTERS[256:].tolist())))
    return tmp_path / "text.txt"


@pytest.fixture(scope="module")
def confident(tmp_path_factory):
    """As sure of the next token as a trained model, so that 2 bits ruin it."""
    model = tiny_model()
    model.lm_head.weight *= 3
    return save_dense(model, tmp_path_factory.mktemp("confident"))


def test_a_destroyed_model_is_written_only_when_asked(cli, confident, text, tmp_path, monkeypatch):
    command = ["quantize", confident, "--method", "rtn", "--bits", 2, "--calibration", text]
    command += ["-o", output := tmp_path / "out"]
    seen = stop_at(monkeypatch, "rtn", 0, lambda: None)
    code, printed, error = cli(*command)
    assert code == 1 and "destroyed" in error and "--allow-damage" in error
    assert "Serve it" not in printed and not output.exists()

    code, printed, _ = cli(*command, "--allow-damage")
    assert code == 0 and "destroyed" in printed and "Serve it" not in printed
    assert seen == [0, 1] and "destroyed" in (output / "config.json").read_text()
    assert divergence(dequantized_model(confident), dequantized_model(output)) > 1.39


def test_more_bits_replace_the_run_that_was_refused(cli, confident, text, tmp_path):
    command = ["quantize", confident, "--method", "rtn", "--calibration", text, "--bits"]
    assert cli(*command, 2, "-o", tmp_path / "out")[0] == 1
    code, printed, _ = cli(*command, 8, "-o", tmp_path / "out")
    assert code == 0 and "Serve it with" in printed
    cli(*command, 8, "-o", tmp_path / "fresh")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.parametrize(("is_measured", "cause"), [(True, "differs"), (False, "no text is held")])
def test_an_embedder_is_not_destroyed_in_silence(cli, text, tmp_path, is_measured, cause):
    source = save_dense(tiny("Qwen2Model"), tmp_path / "dense")
    flags = ["--method", "rtn", "--bits", 2, *["--calibration", text] * is_measured]
    code, _, error = cli("quantize", source, *flags, "-o", tmp_path / "out")
    assert code == 1 and cause in error and "--allow-damage" in error


@pytest.mark.parametrize(
    ("dtype", "scale", "side_file", "cause"),
    [
        (torch.float8_e4m3fn, "weight_scale", {"quant_algo": "W4A8_AWQ"}, "ModelOpt"),
        (torch.float8_e4m3fn, None, None, "FP8|float8"),
        (torch.int8, "SCB", None, "int8"),
    ],
)
def test_codes_are_not_taken_for_weights(dense, tmp_path, dtype, scale, side_file, cause):
    source = shutil.copytree(dense(), tmp_path / "source")
    tensors = {name: t.clone() for name, t in load_file(source / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        step = tensors[name].abs().max() / 127
        tensors[name] = (tensors[name] / step).to(dtype)
        tensors |= {name.removesuffix("weight") + scale: step} if scale else {}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    if side_file:
        described = {"producer": {"name": "modelopt"}, "quantization": side_file}
        (source / "hf_quant_config.json").write_text(json.dumps(described))
    with pytest.raises(ValueError, match=cause):
        quantize(source, tmp_path / "out", method="rtn")
    assert list(tmp_path.iterdir()) == [source]


def test_damage_in_a_part_that_is_only_copied_is_found_before_any_work(
    dense, tmp_path, monkeypatch
):
    source = shutil.copytree(dense(), tmp_path / "source")
    tensors = {name: t.clone() for name, t in load_file(source / "model.safetensors").items()}
    tensors["mtp.fc.weight"] = torch.full((32, 32), torch.nan)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    seen = stop_at(monkeypatch, "rtn", 0, lambda: None)
    with pytest.raises(ValueError, match=r"mtp\.fc\.weight.*NaN"):
        quantize(source, tmp_path / "out", method="rtn")
    assert not seen


def test_no_local_name_is_published(dense, text, tmp_path):
    home = tmp_path / "a-login"
    source = shutil.copytree(dense(), home / "model")
    shutil.copy(text, home / "a-login.txt")
    (home / "notes" / "a-login").mkdir(parents=True)
    shutil.copy(text, home / "notes" / "a-login")
    texts = [home / "a-login.txt", home / "notes" / "a-login"]
    report = quantize(
        source, home / "out", method="rotorquant", calibration=texts, samples=2, distill=128
    )
    assert list(report.by_text)[:2] == ["a-login.txt", "a-login"]
    assert [name for name, data in contents(home / "out").items() if b"a-login" in data] == []
    meta = json.loads((home / "out" / "config.json").read_text())["quantization_config"]["meta"]
    assert list(meta["quality"])[:2] == ["local text", "local text (2)"]


def test_a_folder_of_the_users_beside_the_output_stays(dense, text, tmp_path):
    (tmp_path / ".out.resume").mkdir()
    (notes := tmp_path / ".out.resume" / "notes.txt").write_text("mine")
    quantize(dense(), tmp_path / "out", method="rtn", calibration=text)
    assert notes.read_text() == "mine"


def test_a_disk_that_fills_while_widths_are_measured(cli, dense, text, tmp_path, monkeypatch):
    real = torch.save

    class Full:
        def write(self, data):
            if len(data) > 1000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return len(data)

    def save(value, file):
        real(value, Full() if isinstance(value, torch.Tensor) else file)

    monkeypatch.setattr(torch, "save", save)
    flags = ["--size", "300kB", "--samples", 2, "--calibration", text, "-o", tmp_path / "out"]
    code, _, error = cli("quantize", dense(), *flags)
    assert code == 1 and "No space left on device; make room" in error
    assert list(tmp_path.iterdir()) == [text]


@contextmanager
def bound_by_permissions():
    """Root too: this thread gives up CAP_DAC_OVERRIDE for a while."""
    libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0)
    libc.capget(header, held := (ctypes.c_uint32 * 6)())
    libc.capset(header, (ctypes.c_uint32 * 6)(held[0] & ~2, *held[1:]))
    try:
        yield
    finally:
        libc.capset(header, held)


def test_a_read_only_output_is_found_before_any_work(dense, text, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir(0o555)
    seen = stop_at(monkeypatch, "rtn", 0, lambda: None)
    with bound_by_permissions(), pytest.raises(ValueError, match="Permission denied"):
        quantize(dense(), tmp_path / "out", method="rtn", calibration=text)
    assert not seen


@pytest.mark.parametrize("method", ["omniquant", "rotorquant"])
@pytest.mark.parametrize(("faintness", "every"), [(1e-4, 4), (1e-6, 128)])
def test_faint_channels_do_no_harm(text, tmp_path, method, faintness, every):
    model = tiny_model()
    for name, norm in model.named_parameters():
        if name.endswith("layernorm.weight"):
            norm *= torch.where(torch.arange(128) % every == 0, every**0.5, faintness)
    source = save_dense(model, tmp_path / "dense")
    own, plain = (
        quantize(source, tmp_path / each, method=each, calibration=text, held_out=8).by_text[
            "text.txt"
        ]
        for each in (method, "rtn")
    )
    assert own.kl_divergence < 0.4 * plain.kl_divergence


@pytest.mark.parametrize("method", ["omniquant", "rotorquant", "awq"])
def test_text_that_wakes_faint_channels_is_still_served(text, tmp_path, method):
    model = tiny_model()
    model.model.embed_tokens.weight[:100] *= torch.where(torch.arange(128) % 4 == 0, 2, 1e-2)
    source, unseen = save_dense(model, tmp_path / "dense"), LETTERS[:256] + 100
    for each in method, "rtn":
        quantize(source, tmp_path / each, method=each, calibration=text, own_text=0)
    own, plain = (
        divergence(model, dequantized_model(tmp_path / each), unseen) for each in (method, "rtn")
    )
    assert own < 2 * plain
