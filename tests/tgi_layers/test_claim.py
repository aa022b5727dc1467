"""Who loads which checkpoint: TGI keeps what it reads correctly, and we take the rest."""

import shutil

import pytest
import torch

from quantdock.errors import QuantdockError
from tests.models import quantize_folder, save_dense, tiny_model
from tests.tgi_layers.layers import edit_config, edit_tensors
from tgi_layers import startup
from tgi_layers.claim import Request, claim

LAYER = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_dense(tiny_model(num_hidden_layers=1), tmp_path_factory.mktemp("dense"))


@pytest.mark.parametrize(
    ("options", "request_"),
    [
        ({}, Request()),
        ({}, Request("gptq", shards=2)),
        ({"act_order": True}, Request("gptq")),
        ({"bits": 8, "sym": True}, Request("gptq", has_marlin=True)),
        ({"target": "awq"}, Request("awq")),
        ({"target": "awq"}, Request("gptq")),
    ],
)
def test_tgi_keeps_what_it_reads_correctly(dense, tmp_path, options, request_):
    assert claim(quantize_folder(dense, tmp_path / "q", **options), request_) is None


@pytest.mark.parametrize("method", [None, "fp8", "eetq", "bitsandbytes-nf4"])
def test_tgi_keeps_dense_models(dense, method):
    assert claim(dense, Request(method)) is None


@pytest.mark.parametrize(
    "config",
    [{"quant_method": "fp8"}, {"quant_method": "gptq", "checkpoint_format": "marlin_24"}],
)
def test_tgi_keeps_formats_that_are_not_ours(dense, tmp_path, config):
    folder = shutil.copytree(dense, tmp_path / "other")
    edit_config(folder, quantization=config)
    assert claim(folder, Request()) is None


@pytest.mark.parametrize(
    ("options", "config", "request_", "reason"),
    [
        ({"bits": 3}, {}, Request("gptq"), "3-bit"),
        ({"target": "gptq_v2"}, {}, Request("gptq"), "v2 zero points"),
        ({"target": "rotorquant"}, {}, Request(), "'rotorquant'"),
        ({}, {"quant_method": "omniquant"}, Request(), "'omniquant'"),
        ({}, {"quant_method": "GPTQ"}, Request(), "'GPTQ'"),
        ({}, {"quant_method": None}, Request(), "finds no method"),
        ({}, {"bits": "4"}, Request("gptq"), "no plain bits"),
        ({"act_order": True}, {"desc_act": False}, Request("gptq"), "miss the act-order"),
        ({"group_size": 128}, {}, Request("gptq", shards=4), "whole groups"),
        ({"lm_head": True}, {}, Request("gptq"), "lm_head to be dense"),
        ({"per_layer": {"up_proj": {"group_size": 64}}}, {}, Request("gptq"), "per-layer"),
        ({"target": "awq", "per_layer": {"k_proj": None}}, {}, Request("awq"), "to be packed"),
        ({}, {}, Request("awq"), "gptq layout as awq"),
        ({}, {}, Request("gptq", dtype="bfloat16"), "--dtype"),
        ({}, {}, Request("gptq", has_own_model=False), "cannot load a quantized llama"),
        ({}, {}, Request("omniquant"), "--quantize omniquant"),
        ({"target": "awq"}, {}, Request("awq-ipex"), "--quantize awq-ipex"),
    ],
)
def test_we_take_what_tgi_would_refuse_or_misread(
    dense, tmp_path, options, config, request_, reason
):
    folder = quantize_folder(dense, tmp_path / "q", **options)
    edit_config(folder, quantization=config)
    assert reason in claim(folder, request_).reason


def test_marlin_stays_with_tgi_only_where_its_kernel_runs(tmp_path):
    wide = tiny_model(num_hidden_layers=1, hidden_size=256, num_key_value_heads=4)
    folder = quantize_folder(save_dense(wide, tmp_path / "d"), tmp_path / "q", "marlin", 4, 128)
    assert claim(folder, Request("marlin", has_marlin=True)) is None
    assert "capability 8.0" in claim(folder, Request("marlin")).reason


def test_what_tgi_would_skip_or_trip_over_is_ours_to_judge(dense, tmp_path):
    folder = quantize_folder(dense, tmp_path / "q")
    edit_tensors(folder, lambda tensors: tensors.update({f"{LAYER}.bias": torch.zeros(256)}))
    assert claim(folder, Request("gptq")) is None
    edit_tensors(folder, lambda tensors: tensors[f"{LAYER}.scales"][0].fill_(torch.nan))
    assert f"{LAYER}.scales" in claim(folder, Request("gptq")).reason
    edit_tensors(folder, lambda tensors: tensors[f"{LAYER}.bias"].fill_(1))
    assert f"drop {LAYER}.bias" in claim(folder, Request("gptq")).reason
    shutil.copy(dense / "model.safetensors", folder / "old.safetensors")
    assert "stray" in claim(folder, Request("gptq")).reason


def test_a_damaged_checkpoint_is_refused_even_where_tgi_would_load_it(dense, tmp_path):
    folder = quantize_folder(dense, tmp_path / "q")
    edit_tensors(folder, lambda tensors: tensors[f"{LAYER}.g_idx"].fill_(99))
    with pytest.raises(QuantdockError, match=f"{LAYER}.*g_idx"):
        claim(folder, Request("gptq"))
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(QuantdockError, match=r"model\.safetensors is truncated"):
        claim(folder, Request("gptq"))


def test_a_method_that_does_not_fit_names_the_one_that_does(dense, tmp_path):
    folder = quantize_folder(dense, tmp_path / "q", "awq")
    with pytest.raises(QuantdockError, match="not rotorquant: pass --quantize awq-ipex"):
        claim(folder, Request("rotorquant"))
    with pytest.raises(QuantdockError, match=r"already quantized .*: drop --quantize eetq"):
        claim(folder, Request("eetq"))
    with pytest.raises(QuantdockError, match="quantdock quantize --method omniquant"):
        claim(dense, Request("omniquant"))


def test_a_hub_model_whose_weights_lie_elsewhere(dense, tmp_path, monkeypatch):
    folder = quantize_folder(dense, tmp_path / "q", bits=3)
    snapshot = shutil.copytree(
        folder, tmp_path / "snapshot", ignore=lambda *_: ["model.safetensors"]
    )
    monkeypatch.setattr(startup, "locate", lambda *_, **__: snapshot)
    monkeypatch.setenv("WEIGHTS_CACHE_OVERRIDE", str(folder))
    (tmp_path / "scratch").mkdir()
    whole = startup._whole_folder("someone/model", None, tmp_path / "scratch")
    assert "3-bit" in claim(whole, Request()).reason
