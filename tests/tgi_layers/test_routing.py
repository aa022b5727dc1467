"""Who loads which checkpoint: TGI keeps what it reads correctly, and we take the rest."""

import shutil
from pathlib import Path

import pytest
import torch

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.errors import QuantdockError
from tests.models import quantize_folder, save_dense, tiny_model
from tests.tgi_layers.layers import edit_config, edit_tensors
from tgi_layers.routing import Launch, checkpoint_refusal, open_packed, reason_to_load
from tgi_layers.shard import folders

LAYER = "model.layers.0.mlp.up_proj"


def reason_of(folder, launch):
    checkpoint = open_packed(folder, launch.quantize)
    return checkpoint and reason_to_load(checkpoint, launch)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_dense(tiny_model(num_hidden_layers=1), tmp_path_factory.mktemp("dense"))


@pytest.mark.parametrize(
    ("options", "launch"),
    [
        ({}, Launch()),
        ({}, Launch("gptq", shards=2)),
        ({"act_order": True}, Launch("gptq")),
        ({"bits": 8, "sym": True}, Launch("gptq", has_marlin=True)),
        ({"sym": True}, Launch("gptq")),
        ({"target": "awq", "sym": True}, Launch("awq")),
        ({"target": "awq"}, Launch("awq")),
        ({"target": "awq"}, Launch("gptq")),
    ],
)
def test_tgi_keeps_what_it_reads_correctly(dense, tmp_path, options, launch):
    assert reason_of(quantize_folder(dense, tmp_path / "q", **options), launch) is None


@pytest.mark.parametrize("method", [None, "fp8", "eetq", "bitsandbytes-nf4"])
def test_tgi_keeps_dense_models(dense, method):
    assert reason_of(dense, Launch(method)) is None


@pytest.mark.parametrize(
    "config",
    [{"quant_method": "fp8"}, {"quant_method": "gptq", "checkpoint_format": "marlin_24"}],
)
def test_tgi_keeps_formats_that_are_not_ours(dense, tmp_path, config):
    folder = shutil.copytree(dense, tmp_path / "other")
    edit_config(folder, quantization=config)
    assert reason_of(folder, Launch()) is None


@pytest.mark.parametrize(
    ("options", "config", "launch", "reason"),
    [
        ({"bits": 3}, {}, Launch("gptq"), "3-bit"),
        ({"target": "gptq_v2"}, {}, Launch("gptq"), "v2 zero points"),
        ({"target": "gptq_v2"}, {"checkpoint_format": "gptq_p"}, Launch("gptq"), "gptq_p layout"),
        ({}, {"sym": True}, Launch("gptq"), "ignore the zero points"),
        ({"bits": 8}, {"sym": True}, Launch("gptq"), "ignore the zero points"),
        ({"target": "awq"}, {"zero_point": False}, Launch("awq"), "ignore the zero points"),
        ({"target": "awq"}, {"modules_to_not_convert": ["gate"]}, Launch("awq"), "gate_proj for"),
        ({"target": "rotorquant"}, {}, Launch(), "'rotorquant'"),
        ({}, {"quant_method": "omniquant"}, Launch(), "'omniquant'"),
        ({}, {"quant_method": "GPTQ"}, Launch(), "'GPTQ'"),
        ({}, {"quant_method": None}, Launch(), "finds no method"),
        ({}, {"bits": "4"}, Launch("gptq"), "no plain bits"),
        ({"act_order": True}, {"desc_act": False}, Launch("gptq"), "miss the act-order"),
        ({"group_size": 128}, {}, Launch("gptq", shards=4), "whole groups"),
        ({"lm_head": True}, {}, Launch("gptq"), "lm_head to be dense"),
        ({"per_layer": {"up_proj": {"group_size": 64}}}, {}, Launch("gptq"), "per-layer"),
        ({"target": "awq", "per_layer": {"k_proj": None}}, {}, Launch("awq"), "to be packed"),
        ({}, {}, Launch("awq"), "gptq layout as awq"),
        ({}, {}, Launch("gptq", dtype="bfloat16"), "--dtype"),
        ({}, {}, Launch("gptq", has_flash=False), "cannot load a quantized llama"),
        ({}, {}, Launch("omniquant"), "--quantize omniquant"),
        ({"target": "awq"}, {}, Launch("awq-ipex"), "--quantize awq-ipex"),
        ({"sym": True}, {}, Launch("quantdock"), "--quantize quantdock"),
        ({"target": "awq"}, {}, Launch("quantdock"), "--quantize quantdock"),
        ({"target": "rotorquant"}, {}, Launch("quantdock"), "--quantize quantdock"),
    ],
)
def test_we_take_what_tgi_would_refuse_or_misread(dense, tmp_path, options, config, launch, reason):
    folder = quantize_folder(dense, tmp_path / "q", **options)
    edit_config(folder, quantization=config)
    assert reason in reason_of(folder, launch)


@pytest.mark.parametrize("name", ["ct-w4", "ct-fp8", "fp8-block"])
def test_what_tgi_misreads_in_gptq_it_misreads_in_other_formats_too(tmp_path, name):
    folder = shutil.copytree(Path(__file__).parents[1] / "published/files" / name, tmp_path / name)
    assert reason_of(folder, Launch()) is None
    for model_type in "gpt_neox", "gpt2":
        edit_config(folder, {"model_type": model_type})
        assert reason_of(folder, Launch()) == f"TGI cannot load a quantized {model_type}"
    edit_config(folder, {"model_type": "llama"})
    config = folder / "config.json"
    config.write_text(config.read_text(), "utf-8-sig")
    assert reason_of(folder, Launch()) == "TGI cannot read this config.json"


def test_marlin_stays_with_tgi_only_where_its_kernel_runs(tmp_path):
    wide = tiny_model(num_hidden_layers=1, hidden_size=256, num_key_value_heads=4)
    folder = quantize_folder(save_dense(wide, tmp_path / "d"), tmp_path / "q", "marlin", 4, 128)
    assert reason_of(folder, Launch("marlin", has_marlin=True)) is None
    assert "capability 8.0" in reason_of(folder, Launch("marlin", has_marlin=False))


def test_what_tgi_would_skip_or_trip_over_is_ours_to_judge(dense, tmp_path):
    folder = quantize_folder(dense, tmp_path / "q")
    edit_tensors(folder, lambda tensors: tensors.update({f"{LAYER}.bias": torch.zeros(256)}))
    assert reason_of(folder, Launch("gptq")) is None
    huge = {f"{LAYER}.scales": torch.full((4, 256), 1e5)}
    edit_tensors(folder, lambda tensors: tensors.update(huge))
    assert f"{LAYER}.scales" in reason_of(folder, Launch("gptq"))
    edit_tensors(folder, lambda tensors: tensors[f"{LAYER}.bias"].fill_(1))
    assert f"drop {LAYER}.bias" in reason_of(folder, Launch("gptq"))
    shutil.copy(dense / "model.safetensors", folder / "old.safetensors")
    assert "stray" in reason_of(folder, Launch("gptq"))


def test_a_damaged_checkpoint_is_refused_even_where_tgi_would_load_it(dense, tmp_path):
    folder = quantize_folder(dense, tmp_path / "q")
    edit_tensors(folder, lambda tensors: tensors[f"{LAYER}.g_idx"].fill_(99))
    with pytest.raises(QuantdockError, match=f"{LAYER}.*g_idx"):
        reason_of(folder, Launch("gptq"))
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(QuantdockError, match=r"model\.safetensors is truncated"):
        reason_of(folder, Launch("gptq"))


def test_a_method_that_does_not_fit_names_the_one_that_does(dense, tmp_path):
    folder = quantize_folder(dense, tmp_path / "q", "awq")
    with pytest.raises(QuantdockError, match="not rotorquant: pass --quantize awq-ipex"):
        reason_of(folder, Launch("rotorquant"))
    with pytest.raises(QuantdockError, match=r"already quantized .*: drop --quantize eetq"):
        reason_of(folder, Launch("eetq"))
    with pytest.raises(QuantdockError, match="quantdock quantize --method omniquant"):
        reason_of(dense, Launch("omniquant"))
    with pytest.raises(QuantdockError, match="run `quantdock quantize` on it"):
        reason_of(dense, Launch("quantdock"))


def test_a_hub_model_whose_weights_lie_elsewhere(dense, tmp_path, monkeypatch):
    folder = quantize_folder(dense, tmp_path / "q", bits=3)
    snapshot = shutil.copytree(
        folder, tmp_path / "snapshot", ignore=lambda *_: ["model.safetensors"]
    )
    monkeypatch.setattr(folders, "locate", lambda *_, **__: snapshot)
    monkeypatch.setenv("WEIGHTS_CACHE_OVERRIDE", str(folder))
    with folders.whole_folder("someone/model", None) as whole:
        assert "3-bit" in reason_of(whole, Launch())


def test_a_model_card_can_ask_whether_stock_tgi_serves_a_checkpoint(dense, tmp_path):
    def refusal(name, **options):
        return checkpoint_refusal(Checkpoint(quantize_folder(dense, tmp_path / name, **options)))

    assert checkpoint_refusal(Checkpoint(dense)) is None
    assert refusal("gptq") is refusal("awq", target="awq") is None
    assert refusal("three", bits=3) == "TGI has no fast kernel for 3-bit weights"
    edit_config(tmp_path / "gptq", {"model_type": "qwen3"})
    assert checkpoint_refusal(Checkpoint(tmp_path / "gptq")) == "TGI cannot load a quantized qwen3"


@pytest.mark.parametrize("setting", [{"rotation": "hadamard"}, {"checkpoint_format": "unheard_of"}])
@pytest.mark.parametrize("method", [None, "gptq", "omniquant"])
def test_what_neither_of_us_reads_correctly_is_refused(dense, tmp_path, setting, method):
    folder = quantize_folder(dense, tmp_path / "q")
    edit_config(folder, quantization=setting)
    with pytest.raises(QuantdockError, match=next(iter(setting.values()))):
        reason_of(folder, Launch(method))


def test_only_a_dense_model_may_repeat_a_key(dense, tmp_path):
    for folder in shutil.copytree(dense, tmp_path / "d"), quantize_folder(dense, tmp_path / "q"):
        config = folder / "config.json"
        config.write_text(config.read_text().replace("{", '{"vocab_size": 7,', 1))
    assert folders.model_config(tmp_path / "d")["vocab_size"] == 256
    assert reason_of(tmp_path / "d", Launch()) is None
    with pytest.raises(QuantdockError, match="vocab_size twice"):
        folders.model_config(tmp_path / "q")
