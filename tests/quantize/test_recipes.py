from pathlib import Path

import pytest

from quantdock import CheckpointWarning, QuantdockError
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.quantize import driver
from quantdock.quantize.recipe_file import load_recipe
from tests.models import dequantized_model
from tests.quantize.tiny import divergence, quantize

RECIPES = sorted((Path(__file__).parents[2] / "configs" / "recipes").glob("*.yaml"))


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_each_shipped_recipe_runs_and_its_config_describes_its_tensors(dense, tmp_path, path):
    recipe = load_recipe(Path(path.stem), samples=4, sequence_length=64)
    driver.Run(dense(), recipe, device="cpu").quantize(tmp_path / "out")
    checkpoint = Checkpoint(tmp_path / "out")
    for name in Checkpoint(dense()).dense_names:
        if name.endswith("proj.weight"):
            layer = name.removesuffix(".weight")
            info = checkpoint.layers.get(layer)
            found = info and (info.bits, info.group_size)
            override = recipe.override_for(layer)
            stated = (override.bits or recipe.bits, override.group_size or recipe.group_size)
            assert (
                found
                == (None if override.skip else stated)
                == checkpoint.spec.layer_settings(layer)
            )
    assert checkpoint.spec.sym == recipe.symmetric
    assert divergence(dequantized_model(dense()), dequantized_model(tmp_path / "out")) < 1.5


@pytest.mark.parametrize(
    ("method", "asked", "expected"),
    [("omniquant", 128, {128}), ("rtn", -1, {160, 192}), ("rotorquant", 128, {32, 64})],
)
def test_a_group_size_that_divides_no_layer(dense, tmp_path, method, asked, expected):
    source = dense(hidden_size=192, intermediate_size=160, num_attention_heads=6)
    quantize(source, tmp_path / "out", method=method, group_size=asked)
    assert {info.group_size for info in Checkpoint(tmp_path / "out").layers.values()} == expected
    assert divergence(dequantized_model(source), dequantized_model(tmp_path / "out")) < 0.6


def test_awq_shrinks_its_one_group_size_and_lists_what_it_skips(dense, tmp_path):
    source = dense(hidden_size=192, intermediate_size=160, num_attention_heads=6)
    skip = [{"match": r"layers\.0\.|o_proj", "skip": True}]
    with pytest.warns(CheckpointWarning, match="using group size 32"):
        quantize(source, tmp_path / "out", method="awq", group_size=128, layers=skip)
    checkpoint = Checkpoint(tmp_path / "out")
    assert (checkpoint.spec.format, checkpoint.spec.group_size) == ("awq_gemm", 32)
    assert len(checkpoint.layers) == 6
    assert checkpoint.spec.layer_settings("model.layers.1.self_attn.o_proj") is None
    assert divergence(dequantized_model(source), dequantized_model(tmp_path / "out")) < 0.2


def test_layers_that_cannot_be_packed_stay_dense(dense, tmp_path):
    with pytest.warns(CheckpointWarning, match="6 layers stay dense"):
        quantize(dense(intermediate_size=200), tmp_path / "out")
    assert all("self_attn" in name for name in Checkpoint(tmp_path / "out").layers)


def test_flags_win_and_a_file_loads_however_it_was_saved(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_bytes("bits: 3\r\nlwc_lr: 1e-3\r\nsamples:\r\ngroup_size: '64'\r\n".encode("utf-16"))
    recipe = load_recipe(path, bits=2, method="rtn", rotation=None)
    assert (recipe.method, recipe.bits, recipe.group_size, recipe.lwc_lr) == ("rtn", 2, 64, 1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nbits: 9", "line 2: bits is 9: should be 2, 3, 4 or 8"),
        ("bits: 3\nseed: 1\nbits: 4", "line 3: bits is already set on line 1"),
        ("layers:\n- match: a\n  bits: 3\n  match: b", "line 4: layers.0.match is already"),
        ("bitz: 4", "bitz is no setting; known: method, bits"),
        ("group_size: 48", "multiple of 32"),
        ("lwc_lr: .nan", "lwc_lr is nan"),
        ("rotation: planar", "no effect on method omniquant"),
        ("- 4", "must hold settings"),
        ("bits: [", "not valid YAML"),
        ("bits: !!python/name:os.getcwd", "not valid YAML"),
        ("layers: [{match: '('}]", "no regular expression"),
        ("layers: [{match: q_prj, skip: true}]", "matches no layer"),
        ("layers: [{match: '', skip: true}]", "no layer to quantize"),
        ("method: awq\nbits: 3", "AWQ's layout has 4 bits"),
        ("method: rotorquant\nbits: 8", "no 8-bit codebook"),
        ("method: rotorquant\ngroup_size: -1", "power of two"),
    ],
)
def test_a_bad_recipe_is_refused(dense, tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(QuantdockError, match=message):
        driver.Run(dense(), load_recipe(tmp_path / "recipe.yaml")).quantize(tmp_path / "out")
