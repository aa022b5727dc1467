import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from quantdock.checkpoint.read.reader import Checkpoint

GOLDEN = Path(__file__).parents[1] / "golden" / "checkpoints"


def base_model(name, tmp_path):
    base = tmp_path / "base"
    base.mkdir()
    shutil.copyfile(GOLDEN / name / "config.json", base / "config.json")
    shutil.copyfile(GOLDEN / name / "base.safetensors", base / "model.safetensors")
    return base


@pytest.fixture
def replay(cli, tmp_path):
    def run(name, *flags, edit=None):
        parameters = GOLDEN / name / "omni_parameters.pth"
        if edit:
            blocks = torch.load(parameters, weights_only=True)
            edit(blocks)
            torch.save(blocks, parameters := tmp_path / "edited.pth")
        base = base_model(name, tmp_path)
        return cli("quantize", base, "--replay", parameters, "-o", tmp_path / "out", *flags)

    return run


@pytest.mark.parametrize(("name", "bits"), [("llama_w3_let_v2", 3), ("opt_w4_let_v2", 4)])
def test_replay_gives_upstreams_model_bit_for_bit(replay, tmp_path, name, bits):
    code, _, error = replay(name, "--bits", bits)
    assert code == 0, error
    ours = Checkpoint(tmp_path / "out")
    assert ours.spec.group_size == 32
    expected = load_file(GOLDEN / name / "expected.safetensors")
    assert {key.removesuffix(".weight") for key in expected} == set(ours.layers)
    for key, weight in expected.items():
        assert torch.equal(ours.weight(key.removesuffix(".weight")).dequantize(torch.half), weight)

    upstream = load_file(GOLDEN / name / "model.safetensors")
    compared = [key for key in upstream if key.endswith((".weight", ".bias"))]
    assert sum("norm" in key for key in compared) >= 5
    for key in compared:
        if key in ours.dense_names:
            assert torch.equal(ours.tensor(key), upstream[key]), key
        else:  # upstream adds biases of zero to Llama
            assert key.endswith(".bias") and not upstream[key].any()


def test_a_zero_point_of_zero_is_written_as_v2(replay, tmp_path):
    def clip_away_the_negatives(blocks):
        blocks[1]["mlp.up_proj.weight_quantizer.lowbound_factor"][0] = -10

    assert replay("llama_w3_let_v2", "--bits", 3, edit=clip_away_the_negatives)[0] == 0
    config = json.loads((tmp_path / "out" / "quantize_config.json").read_text())
    assert config["checkpoint_format"] == "gptq_v2"
    assert Checkpoint(tmp_path / "out").weight("model.layers.1.mlp.up_proj").zeros[0, 0] == 0


def test_upstreams_symmetric_grid_is_not_labelled_as_gptqs(replay, tmp_path):
    assert replay("opt_w4_let_v2", "--bits", 4, "--symmetric")[0] == 0
    ours = Checkpoint(tmp_path / "out")
    assert ours.spec.sym is False
    assert (ours.weight("model.decoder.layers.0.fc1").zeros == 7).all()


def test_learned_shifts_move_into_the_biases(replay, tmp_path):
    def shift(blocks):
        blocks[0]["fc1_smooth_shift"] += 0.5
        blocks[0]["fc1_smooth_scale"].fill_(1)

    assert replay("opt_w4_let_v2", "--bits", 4, edit=shift)[0] == 0
    ours, base = Checkpoint(tmp_path / "out"), Checkpoint(tmp_path / "base")
    norm, bias, weight = (
        f"model.decoder.layers.0.{name}"
        for name in ("final_layer_norm.bias", "fc1.bias", "fc1.weight")
    )
    assert torch.equal(ours.tensor(norm), base.tensor(norm) - 0.5)
    moved = base.tensor(bias) + base.tensor(weight).sum(1) * 0.5
    torch.testing.assert_close(ours.tensor(bias), moved, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("flags", "edit", "message"),
    [
        ([], None, "--bits"),
        (["--bits", 3, "--group-size", 64], None, "leave out --group-size"),
        (["--bits", 3, "--method", "rtn"], None, "--replay is for"),
        (["--bits", 3], lambda blocks: blocks.pop(1), "1 blocks and the model 2"),
        (["--bits", 3], lambda blocks: blocks[0]["qkv_smooth_shift"].fill_(1), "needs a bias"),
        (["--bits", 3], lambda blocks: blocks[0]["qkv_smooth_scale"].fill_(torch.nan), "NaN"),
        (["--bits", 3], lambda blocks: blocks[0].update(odd=torch.ones(1)), "no place for odd"),
        (["--bits", 3], lambda blocks: blocks.update({0: Path()}), "pickled code"),
    ],
)
def test_refusals(replay, tmp_path, flags, edit, message):
    code, _, error = replay("llama_w3_let_v2", *flags, edit=edit)
    assert code == 1 and message in error
    assert not list(tmp_path.glob("*out*"))
