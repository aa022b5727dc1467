"""Architectures in the real TGI, in this process, against Transformers on the decoded weights."""

from unittest import mock

import pytest

from quantdock.errors import QuantdockError
from tests import vendor_files
from tests.models import dequantized_model, quantize_folder, save_dense, tiny_model
from tests.tgi_layers import real, tiny
from tests.tgi_layers.layers import (
    edit_config,
    edit_tensors,
)
from tests.tgi_layers.tiny import NO_WINDOW, TOLERANCE, error_of, quantized
from tgi_layers.models import OWN_MODEL_TYPES
from tgi_layers.shard import patches

pytestmark = [pytest.mark.engine, real.needs_server]
exact_arithmetic = tiny.exact_arithmetic


def test_we_know_tgis_own_model_types():
    listed = {entry.value["type"] for entry in real.import_models().ModelType}
    assert listed - {"llama4"} == set(OWN_MODEL_TYPES)  # TGI hands that one to Transformers


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("cohere", {}),
        ("gemma", {}),
        ("gemma2", NO_WINDOW),
        ("gemma3", NO_WINDOW),
        ("gpt_neox", {}),
        ("granite", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {}),
        ("opt", {}),
        ("phi3", {}),
        ("qwen2", {}),
        ("starcoder2", {}),
    ],
)
def test_tgis_own_models(family, config, tmp_path):
    error, packed = error_of(quantized(tmp_path, family, config, bits=3))
    assert error < TOLERANCE
    assert packed == (12 if family == "opt" else 8)


@pytest.mark.parametrize("build", [vendor_files.in_parts, vendor_files.stored_fused])
def test_layers_that_are_fused_otherwise_than_in_the_class(build, tmp_path):
    folder = build(tmp_path)
    assert real.run(real.load(folder)).error(dequantized_model(folder)) < TOLERANCE


@pytest.mark.parametrize("family", ["olmo2", "qwen3", "stablelm"])
def test_models_that_tgi_runs_on_transformers(family, tmp_path):
    error, packed = error_of(quantized(tmp_path, family, target="rotorquant"))
    assert error < TOLERANCE
    assert packed == 14


def test_transformers_attention_scale_reaches_tgis_attention(tmp_path):
    folder = quantized(tmp_path, "granite", bits=3)
    with mock.patch.object(real.import_models(), "FLASH_ATTENTION", False):
        assert error_of(folder)[0] < TOLERANCE


def test_a_model_that_tgi_runs_on_transformers_is_never_sharded_or_random(tmp_path, monkeypatch):
    folder = quantized(tmp_path, "qwen3", target="rotorquant")
    rows = [row for row in patches.WHILE_WE_LOAD if "from_pretrained" not in row.target]
    unpatched = mock.patch.object(patches, "WHILE_WE_LOAD", rows)
    with unpatched, pytest.raises(QuantdockError, match="without its packed weights"):
        real.load(folder)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(QuantdockError, match=r"qwen3 on Transformers.*--num-shard 1"):
        real.load(folder)


@pytest.mark.parametrize("family", ["llama4", "m2m_100"])
def test_fallbacks_that_we_cannot_serve_are_refused_by_name(family, tmp_path):
    folder = quantized(tmp_path, bits=3)
    edit_config(folder, {"model_type": family})
    with pytest.raises(QuantdockError, match=f"no way to load a quantized {family}"):
        real.load(folder)


def test_gpt2_whose_matrices_tgi_would_transpose(tmp_path):
    dense = save_dense(tiny_model("gpt2"), tmp_path / "dense")

    def as_linear(tensors):
        tensors.update(
            {k: v.T.contiguous() for k, v in tensors.items() if ".c_" in k and v.ndim == 2}
        )

    edit_tensors(dense, as_linear)
    error, packed = error_of(quantize_folder(dense, tmp_path / "q", per_layer={r"\.c_": {}}))
    assert error < TOLERANCE
    assert packed == 8


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 3},
        {"target": "awq"},
        {"target": "rotorquant"},
        {"per_layer": {r"\.gate$": {"bits": 8}}},
    ],
)
def test_mixtral_keeps_its_experts_packed(options, tmp_path):
    from quantdock.layers.experts import QuantExperts

    folder = quantized(tmp_path, "mixtral", **options)
    model = real.load(folder)
    assert sum(isinstance(module, QuantExperts) for module in model.model.modules()) == 2
    assert real.run(model).error(dequantized_model(folder)) < TOLERANCE


def test_mixtral_with_a_dense_expert(tmp_path):
    folder = quantized(tmp_path, "mixtral", per_layer={r"experts\.1\.": None})
    assert error_of(folder)[0] < TOLERANCE


def test_deepseek_v3_routing_is_refused_by_name():
    real.import_models()
    from tgi_layers.loading.moe import RoutedLayer

    with pytest.raises(QuantdockError, match=r"mlp\.experts: sigmoid routing"):
        RoutedLayer(prefix="mlp.experts", weights=None, n_experts=8, scoring_func="sigmoid")
