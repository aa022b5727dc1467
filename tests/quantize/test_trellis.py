"""``--codebook trellis``, from the command to the stored bytes and back."""

import json

import pytest
import torch

import quantdock
from quantdock.checkpoint.formats import read_layer, write_layer
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import convert
from quantdock.errors import QuantdockError
from quantdock.quantize.distillation import run
from quantdock.quantize.recipe_file import load_recipe
from quantdock.quantize.rounding.grid import Precision
from quantdock.quantize.rounding.hessian import damped
from quantdock.quantize.rounding.matrix import Rounding
from quantdock.weight import INTEGER_LEVELS, TRELLIS
from tests.kernels.test_trellis import WIDTHS, inputs, level_by_the_manual, trellis_weight
from tests.models import dequantized_model, prompt_logprobs
from tests.quantize.test_driver import TEXT
from tests.quantize.tiny import TOKENS, contents, interrupt, quantize, stop_at

SHAPE = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
PLAIN = {"method": "rotorquant", "group_size": 64}
STREAMS = PLAIN | {"codebook": "trellis"}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def stated(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def rounded(matrix, hessian, bits, **settings):
    rounding = Rounding(Precision(bits, 64), load_recipe(**settings), [matrix], hessian.diagonal())
    return rounding.solve(hessian, [matrix])


@pytest.mark.parametrize("bits", WIDTHS)
def test_it_errs_less_than_version_1_in_fewer_bytes(bits):
    x = inputs(2048, 256) @ (torch.eye(256) + 0.08 * inputs(256, 256, seed=1))
    matrix, hessian = inputs(32, 256, seed=2), damped(x.T @ x, 0.01)
    ours, plain = (rounded(matrix, hessian, bits, **each) for each in (STREAMS, PLAIN))
    blind = rounded(matrix, hessian.diagonal().diag(), bits, **STREAMS)
    loss = {w: ((w.dequantize() - matrix) @ x.T).square().sum() for w in (ours, plain, blind)}
    assert loss[ours] < 0.9 * loss[plain] and loss[ours] < 0.7 * loss[blind]
    size = {w: sum(t.nbytes for t in write_layer("rotorquant", w).values()) for w in (ours, plain)}
    assert size[ours] < size[plain]


def test_empty_rows_columns_and_inputs_do_no_harm():
    matrix = inputs(16, 192)
    matrix[3], matrix[:, 64:128] = 0, 0
    error = rounded(matrix, damped(torch.zeros(192, 192), 0.01), 4, **STREAMS).dequantize() - matrix
    assert error.norm() < 0.12 * matrix.norm() and error[3].abs().max() < 1e-4


def test_the_command_and_everything_that_reads_its_output(cli, dense, text, tmp_path, monkeypatch):
    source, output = dense(**SHAPE | {"intermediate_size": 160}), tmp_path / "out"
    flags = ["--method", "rotorquant", "--codebook", "Trellis", "--head-bits", 4, "--samples", 4]
    flags += ["--embedding-bits", 4, "--calibration", text, "--output", output]
    code, printed, error = cli("quantize", source, *flags)
    assert code == 0, error
    assert "RotorQuant version 2" in printed and stated(output)["version"] == 2
    assert "trellis" in cli("inspect", output)[1]
    checkpoint = Checkpoint(output)
    for name in checkpoint.layers:  # 160 inputs make no whole streams
        assert checkpoint.weight(name).decoding == (INTEGER_LEVELS if "down" in name else TRELLIS)

    monkeypatch.setenv("QUANTDOCK_KERNEL", "cpu-exact")
    model = quantdock.load_model(output, dtype="float32")
    expected = prompt_logprobs(dequantized_model(output), TOKENS)
    torch.testing.assert_close(prompt_logprobs(model, TOKENS), expected, atol=1e-3, rtol=0)
    model.save_pretrained(tmp_path / "saved")
    assert stated(tmp_path / "saved")["version"] == 2
    saved = prompt_logprobs(dequantized_model(tmp_path / "saved"), TOKENS)
    torch.testing.assert_close(saved, expected, atol=1e-3, rtol=0)
    with pytest.raises(QuantdockError, match="no integer zero points"):
        convert(checkpoint, "gptq", tmp_path / "gptq")


def test_experts_and_tuning_beat_version_1_which_stays_the_default(dense, text, tmp_path):
    source = dense("mixtral", **SHAPE)
    settings = {"calibration": text, "held_out": 8, "tuning_epochs": 0.5}
    ours = quantize(source, tmp_path / "ours", **STREAMS, **settings)
    plain = quantize(source, tmp_path / "plain", **PLAIN, **settings)
    assert ours.kl_divergence < plain.kl_divergence
    assert ours.sizes.total_bytes < plain.sizes.total_bytes
    assert stated(tmp_path / "plain")["version"] == 1
    assert "codebook" not in stated(tmp_path / "plain")["meta"]["recipe"]


@pytest.mark.slow
def test_a_size_is_met_and_a_stopped_run_gives_the_same_bytes(dense, text, tmp_path, monkeypatch):
    source, size = dense(**SHAPE), 160_000
    settings = STREAMS | {"calibration": text, "size": size}
    quantize(source, tmp_path / "whole", **settings)
    assert 0.95 * size < (tmp_path / "whole" / "model.safetensors").stat().st_size <= size
    stop_at(monkeypatch, "rotorquant", 1, interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize(source, tmp_path / "resumed", **settings)
    quantize(source, tmp_path / "resumed", **settings)
    whole, resumed = (contents(tmp_path / n)["model.safetensors"] for n in ("whole", "resumed"))
    assert whole == resumed


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"group_size": 32}, "a trellis needs groups of 64 or more"),
        ({"method": "awq"}, "--codebook has no effect on method awq"),
        ({"codebook": "lattice"}, "--codebook is 'lattice': should be 'lloyd-max' or 'trellis'"),
    ],
)
def test_settings_that_cannot_work_are_refused(dense, tmp_path, settings, cause):
    with pytest.raises(QuantdockError, match=cause):
        quantize(dense(**SHAPE), tmp_path / "out", **STREAMS | settings)


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_stored_bytes_are_as_the_manual_says(bits):
    weight = trellis_weight(2, 128, bits)
    stored = write_layer("rotorquant", weight)
    stream = int.from_bytes(stored["codes"][1].numpy().tobytes(), "little")
    row = [stream >> bits * k & (1 << bits) - 1 for k in range(128)]
    levels = [level_by_the_manual(row, k, stored["codebook"].tolist(), bits) for k in range(128)]
    expected = torch.tensor(levels) * stored["scales"][1, 0].float()
    assert torch.equal(read_layer("rotorquant", stored, "butterfly").decode()[1], expected)


@pytest.mark.parametrize(
    ("suffix", "damage", "cause"),
    [
        ("codes", lambda t: t[:, :-1], "make 3.75 bits"),
        ("scales", lambda t: t.repeat(1, 2), r"scales has shape \[4, 2\]"),
        ("scales", lambda t: t / 0, "NaN or infinity"),
        ("rotation", lambda t: t.view(4, 32), "groups of 32; a trellis needs"),
        ("rotation", lambda t: t[0, 0], r"rotation has shape \[\]"),
        ("input_scales", lambda t: t[:0], "groups of 0"),
        ("codebook", lambda t: t.flip(0), "not a table of odd levels"),
        ("codebook", lambda t: t * torch.tensor([[1], [2]], dtype=t.dtype), "within 63"),
        ("codebook", lambda t: t[:, :8], "or a trellis's two tables"),
    ],
)
def test_damage_is_refused_by_name(suffix, damage, cause):
    stored = write_layer("rotorquant", trellis_weight(4, 128))
    with pytest.raises(QuantdockError, match=cause):
        read_layer("rotorquant", stored | {suffix: damage(stored[suffix])}, "butterfly")


@pytest.mark.parametrize("sizes", [[96], [50, 43, 3]])
def test_later_rows_make_up_for_the_errors_that_the_model_feels(sizes):
    matrix, hessian = inputs(96, 128), torch.eye(128)
    felt = [torch.cat([inputs(4, n, seed=n), 0.3 * torch.eye(n)]) for n in sizes]
    rounding = Rounding(Precision(3, 64), load_recipe(**STREAMS), [matrix], hessian.diagonal())
    plain, guided = (
        rounding.solve(hessian, [matrix], output_moments=moments).dequantize() - matrix
        for moments in ([], [each.T @ each for each in felt])
    )
    costs = [(torch.block_diag(*felt) @ error).square().sum() for error in (plain, guided)]
    assert costs[1] < 0.6 * costs[0] and guided.norm() < 1.4 * plain.norm()


def test_a_distilled_trellis_is_searched_by_the_models_gradient(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(run.Distillation, "train", lambda *_: ({}, []))
    source, settings = dense(**SHAPE), STREAMS | {"bits": 3, "samples": 48, "held_out": 8}
    plain, guided = (
        quantize(source, tmp_path / str(tokens), distill=tokens, **settings).by_text
        for tokens in (0, 512)
    )
    before, after = (sum(each.kl_divergence for each in t.values()) for t in (plain, guided))
    assert after < 0.95 * before
