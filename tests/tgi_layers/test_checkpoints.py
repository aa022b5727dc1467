"""Formats, packed tables, and untidy or damaged folders in the real TGI."""

import json
import os
import shutil

import pytest
import torch

from quantdock.errors import QuantdockError
from quantdock.layers.embedding import QuantEmbedding
from quantdock.layers.linear import QuantLinear
from tests import awq_layouts
from tests.golden_layers import GOLDEN
from tests.models import dequantized_model, quantize_folder, save_dense, tiny_model
from tests.quantize.tiny import quantize
from tests.tgi_layers import real, tiny
from tests.tgi_layers.layers import (
    edit_config,
    edit_tensors,
)
from tests.tgi_layers.tiny import NO_WINDOW, TOLERANCE, error_of, quantized

pytestmark = [pytest.mark.engine, real.needs_server]
exact_arithmetic = tiny.exact_arithmetic

LAYER = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("options", "quantize"),
    [
        ({"bits": 2, "target": "gptq_v2"}, None),
        ({"bits": 8, "group_size": -1}, "gptq"),
        ({"act_order": True}, "omniquant"),
        ({"target": "awq"}, "awq-ipex"),
        ({"sym": True}, "quantdock"),
        ({"target": "rotorquant", "bits": 3, "rotation": "rotor"}, "rotorquant"),
        ({"per_layer": {"k_proj": None, "v_proj": {"bits": 8}, "up": {"act_order": True}}}, None),
        ({"lm_head": True, "embeddings": True}, None),
    ],
)
def test_formats_and_mixed_layers(options, quantize, tmp_path):
    folder = quantized(tmp_path, "qwen2", **options)
    assert error_of(folder, quantize)[0] < TOLERANCE


def test_marlin_on_any_device(tmp_path):
    wide = {"hidden_size": 256, "num_key_value_heads": 4}
    folder = quantized(tmp_path, config=wide, target="marlin", group_size=128)
    assert error_of(folder, "omniquant")[0] < TOLERANCE


@pytest.mark.parametrize("version", awq_layouts.VERSIONS)
def test_other_awq_layouts(version, tmp_path):
    folder, twin = awq_layouts.model_and_twin(tmp_path, version)
    assert real.run(real.load(folder, None)).error(dequantized_model(twin)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", NO_WINDOW),
        ("granite", {"embedding_multiplier": 3.0}),
        ("opt", {}),
    ],
)
def test_an_embedding_stays_packed_even_where_tgi_scales_it(family, config, tmp_path):
    folder = quantized(tmp_path, family, config, embeddings=True)
    model = real.load(folder)
    assert sum(isinstance(module, QuantEmbedding) for module in model.model.modules()) == 1
    assert real.run(model).error(dequantized_model(folder)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "tied", "method"),
    [
        ("llama", True, "omniquant"),
        ("qwen2", False, "rotorquant"),
        ("gemma", True, "omniquant"),
        ("olmo2", True, "rtn"),  # on Transformers
        ("mixtral", False, "omniquant"),
    ],
)
def test_our_own_packed_tables_stay_packed(family, tied, method, tmp_path):
    dense = save_dense(tiny_model(family, tie_word_embeddings=tied), tmp_path / "dense")
    quantize(dense, tmp_path / "out", method=method, head_bits=4, embedding_bits=4, samples=4)
    model = real.load(tmp_path / "out")
    assert not [name for name, p in model.model.named_parameters() if p.shape == (256, 128)]
    assert real.run(model).error(dequantized_model(tmp_path / "out")) < TOLERANCE


@pytest.mark.parametrize("name", sorted(os.listdir(GOLDEN / "checkpoints")))
def test_folders_as_omniquant_itself_saves_them(name, tmp_path):
    folder = shutil.copytree(GOLDEN / "checkpoints" / name, tmp_path / name)
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    for file in save_dense(tiny_model(vocab_size=vocabulary), tmp_path / "dense").glob("*token*"):
        shutil.copy(file, folder)
    error, packed = error_of(folder)
    assert error < TOLERANCE
    assert packed


@pytest.mark.skipif(torch.cuda.is_available(), reason="IPEX runs on the CPU")
def test_awq_on_ipex_adds_each_bias_once(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTDOCK_KERNEL", "ipex")
    folder = quantized(tmp_path, "qwen2", target="awq")
    edit_tensors(folder, lambda all_: [t.mul_(5) for k, t in all_.items() if k.endswith("bias")])
    model = real.load(folder, "awq-ipex", "bfloat16")
    assert {m.kernel for m in model.model.modules() if isinstance(m, QuantLinear)} == {"ipex"}
    assert real.run(model).error(dequantized_model(folder)) < 0.05


def test_tgi_loads_its_own_checkpoints_as_before(tmp_path):
    folder = quantized(tmp_path, bits=3)
    real.load(folder)
    assert error_of(tmp_path / "dense")[1] == 0
    plain = real.load(quantize_folder(tmp_path / "dense", tmp_path / "plain"), dtype=None)
    assert plain.quantize == "gptq"


def test_a_byte_order_mark_a_null_a_stray_file_and_an_odd_path(tmp_path):
    folder = quantized(tmp_path)
    reference = dequantized_model(folder)
    shutil.copy(tmp_path / "dense" / "model.safetensors", folder / "backup.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": None}
    (folder / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert (
        real.run(real.load(folder.rename(tmp_path / "modèle 4 bits"))).error(reference) < TOLERANCE
    )


def drop_layer(tensors):
    for name in [name for name in tensors if name.startswith(LAYER)]:
        del tensors[name]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_layer, f"{LAYER}.weight is missing"),
        (lambda all_: all_.pop(f"{LAYER}.qzeros"), f"{LAYER}.qzeros is missing"),
        (lambda all_: all_.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda all_: all_[f"{LAYER}.scales"][0].fill_(torch.nan), f"{LAYER}: .*(NaN|finite)"),
        (lambda all_: all_[f"{LAYER}.g_idx"].fill_(-1), f"{LAYER}: .*g_idx"),
        (lambda all_: all_.update({f"{LAYER}.bias": torch.ones(256)}), f"{LAYER}.bias is not zero"),
        (
            lambda all_: all_["model.norm.weight"].fill_(1e5),
            "norm.weight holds inf, beyond",
        ),
        ({"intermediate_size": 512}, r"_proj contradicts config.json: .* not \[.*512"),
        ({"num_hidden_layers": 1, "model_type": "mistral"}, "no place for model.layers.1"),
    ],
)
def test_damage_is_refused_at_load_by_name(damage, message, tmp_path):
    folder = quantized(tmp_path)
    if callable(damage):
        edit_tensors(folder, damage)
    else:
        edit_config(folder, damage)
    with pytest.raises(QuantdockError, match=message):
        real.load(folder, "omniquant")
