"""--size and a fractional --bits."""

import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantdock import QuantdockError
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.quantize import driver
from quantdock.quantize.data.text import TextSource
from quantdock.quantize.recipe_file import load_recipe
from quantdock.quantize.rounding.grid import Precision, round_to_nearest
from quantdock.quantize.sizing import sensitivity
from quantdock.quantize.sizing.budget import best_mix
from tests.conformance.tiny import tiny
from tests.models import dequantized_model, save_dense, tiny_model
from tests.quantize.tiny import SMALL, contents, divergence, quantize

UNIT = st.lists(st.tuples(st.integers(0, 50), st.integers(0, 99)), min_size=1, max_size=3)


def weight_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    tokens = torch.randint(33, 127, (6000,), generator=torch.Generator().manual_seed(0))
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("".join(map(chr, tokens.tolist())))
    return path


@given(st.lists(UNIT, min_size=1, max_size=5), st.integers(0, 120))
def test_the_mix_is_the_best_that_fits(units, spare):
    loads, losses = ([[choice[i] for choice in unit] for unit in units] for i in (0, 1))
    room = sum(map(min, loads)) + spare
    chosen = [unit[i] for unit, i in zip(units, best_mix(loads, losses, room), strict=True)]
    fitting = (mix for mix in itertools.product(*units) if sum(load for load, _ in mix) <= room)
    assert sum(load for load, _ in chosen) <= room
    assert sum(loss for _, loss in chosen) == min(sum(loss for _, loss in m) for m in fitting)


@pytest.mark.parametrize("tied", [False, True])
def test_a_measured_cost_is_the_divergence_that_rounding_that_layer_gives(tmp_path, text, tied):
    model = tiny_model(tie_word_embeddings=tied, initializer_range=0.05)
    source = save_dense(model, tmp_path / "dense")
    recipe = load_recipe(method="rtn", bits=3.5, group_size=32, sequence_length=64, held_out=0)
    run = driver.Run(source, recipe, calibration=[TextSource(text)])
    with torch.no_grad():
        run._open()
        costs = run._costs(run._given, None)
    paths = [
        "model.embed_tokens",
        "model.layers.0.self_attn.v_proj",
        "model.layers.1.mlp.down_proj",
    ]
    for path in paths + ["lm_head"] * (not tied):
        changed = dequantized_model(source)
        weight = changed.get_parameter(f"{path}.weight").data
        weight.copy_(round_to_nearest(weight, Precision(4, 32), False).dequantize())
        true = [divergence(model, changed, window) for window in run._given.windows[:16]]
        assert costs[path][2] == pytest.approx(sum(true) / 16, rel=0.3), path
        assert costs[path] == sorted(costs[path], reverse=True) and costs[path][-1] == 0


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Its second block hardly matters."""
    model = tiny_model(tie_word_embeddings=True)
    for layer in model.model.layers[1].self_attn.o_proj, model.model.layers[1].mlp.down_proj:
        layer.weight.data *= 0.05
    return save_dense(model, tmp_path_factory.mktemp("uneven"))


@pytest.mark.parametrize("method", ["omniquant", "rotorquant"])
def test_the_mix_beats_one_width_of_the_same_size(uneven, text, tmp_path, method):
    settings = {"method": method, "calibration": text, "held_out": 8}
    single = quantize(uneven, tmp_path / "single", bits=3, head_bits=3, **settings)
    size = weight_bytes(tmp_path / "single")
    mixed = quantize(uneven, tmp_path / "mixed", size=size, **settings)
    assert 0.95 * size < weight_bytes(tmp_path / "mixed") <= size
    assert mixed.kl_divergence < 0.8 * single.kl_divergence
    layers = Checkpoint(tmp_path / "mixed").layers
    down = [layers[f"model.layers.{block}.mlp.down_proj"].bits for block in (0, 1)]
    assert down[0] > down[1]


def test_experts_and_fused_parts_share_a_width_and_the_average_holds(text, tmp_path):
    model = tiny("Qwen3MoeForCausalLM", num_experts=12, num_local_experts=12)
    source = save_dense(model, tmp_path / "dense")
    pinned = [{"match": r"0\.self_attn\.o_proj", "bits": 8}]
    quantize(source, tmp_path / "out", method="rtn", bits=3.5, calibration=text, layers=pinned)
    layers, widths = Checkpoint(tmp_path / "out").layers, {}
    for name, layer in layers.items():
        unit = re.sub(r"experts\.\d+|[qkv](?=_proj)|(gate|up)(?=_proj)", "", name)
        assert widths.setdefault(unit, layer.bits) == layer.bits
    assert layers["model.layers.0.self_attn.o_proj"].bits == 8
    counts = [(each.bits, each.in_features * each.out_features) for each in layers.values()]
    assert 3.3 < sum(bits * n for bits, n in counts) / sum(n for _, n in counts) <= 3.5


def test_a_dry_run_prints_the_plan_that_the_real_one_follows(cli, uneven, text, tmp_path):
    command = ["quantize", uneven, "--size", "0.2 mb", "--calibration", text, "--samples", 2]
    code, plan, error = cli(*command, "--dry-run", "-o", tmp_path / "out")
    assert code == 0 and not list(tmp_path.iterdir()), error
    assert "model.embed_tokens and the head: " in plan and "q_proj, k_proj, v_proj: " in plan
    assert cli(*command, "-o", tmp_path / "out")[1].startswith(plan)
    assert weight_bytes(tmp_path / "out") <= 200_000

    card = (tmp_path / "out" / "README.md").read_text()
    (tmp_path / "recipe.yaml").write_text(re.search(r"```yaml\n(.*)```", card, re.S)[1])
    again = ["--recipe", tmp_path / "recipe.yaml", "--calibration", text, "--dry-run"]
    assert cli("quantize", uneven, *again)[1] == plan
    assert "down_proj: 3 bits\n" in cli("quantize", uneven, "--bits", 3, "--dry-run")[1]
    assert "--output" in cli("quantize", uneven)[2]


def test_the_smallest_size_that_a_refusal_names_can_be_had(uneven, tmp_path):
    with pytest.raises(QuantdockError, match="smallest possible size") as refusal:
        quantize(uneven, tmp_path / "out", method="rtn", size="1kB")
    least = int(re.search(r"--size (\d+)", str(refusal.value))[1])
    quantize(uneven, tmp_path / "out", method="rtn", size=least)
    assert 0.97 * least < weight_bytes(tmp_path / "out") <= least
    assert {layer.bits for layer in Checkpoint(tmp_path / "out").layers.values()} == {2}


def test_a_run_that_stops_while_measuring_goes_on_from_there(uneven, text, tmp_path, monkeypatch):
    settings = SMALL | {"bits": 3.5, "calibration": text, "samples": 4}
    quantize(uneven, tmp_path / "whole", **settings)
    real, tried = sensitivity.Sensitivity._rounder, []

    def stopping(self, path, x):
        tried.append(path)
        if path == "model.layers.0.mlp.up_proj" and tried.count(path) == 1:
            raise KeyboardInterrupt
        return real(self, path, x)

    monkeypatch.setattr(sensitivity.Sensitivity, "_rounder", stopping)
    with pytest.raises(KeyboardInterrupt):
        quantize(uneven, tmp_path / "out", **settings)
    quantize(uneven, tmp_path / "out", **settings)
    assert tried.count("model.layers.1.mlp.up_proj") == 1
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize(
    ("typed", "size"),
    [("75MB", 75e6), (" 75 mb ", 75e6), ("75M", 75e6), ("75,000,000", 75e6), (".5GiB", 2**29)],
)
def test_a_size_as_people_type_it(typed, size):
    assert load_recipe(size=typed).size == size


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": "1,5GB"}, "such as 75MB"),
        ({"size": "0"}, "greater than 0"),
        ({"size": "1GB"}, "fits in that size as it is"),
        ({"size": "1MB", "bits": 3}, "keep one"),
        ({"bits": 1.5}, "an average between those"),
        ({"bits": float("nan")}, "an average between those"),
        ({"bits": 3.5, "method": "awq"}, "cannot mix"),
        ({"bits": 2.1, "head_bits": 8}, "smallest possible is --bits 2.6"),
    ],
)
def test_a_bad_budget_is_refused_and_leaves_nothing(uneven, text, tmp_path, settings, message):
    with pytest.raises(QuantdockError, match=message):
        quantize(uneven, tmp_path / "out", calibration=text, **settings)
    assert not list(tmp_path.iterdir())
