import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import quantdock
from quantdock.checkpoint.reader import Checkpoint
from quantdock.weight.rotation import ROTATION_KINDS
from tests.golden_layers import GOLDEN, golden_folder


def test_inspect_an_unlabelled_folder(cli):
    folder = GOLDEN / "checkpoints" / "llama_w3_let_v2"
    code, out, _ = cli("inspect", folder, "--json")
    report = json.loads(out)
    assert code == 0 and "detected" in report["zero_points_evidence"]
    assert [report[key] for key in ("format", "bits", "group_size", "zero_points")] == [
        "gptq",
        3,
        32,
        "v2",
    ]
    # Codes, a scale and a zero point for 32 weights, and g_idx.
    assert report["bits_per_weight"] == pytest.approx(3 + 19 / 32 + 32 * 512 / 40960, abs=1e-3)
    assert report["kernel"] == ("cuda" if torch.cuda.is_available() else "cpu")
    assert report["serve"].endswith("--quantization omniquant")
    assert report["serve"] in cli("inspect", folder)[1]


def test_inspect_passes_an_override_on_to_the_serve_command(cli, tmp_path):
    out = cli("inspect", golden_folder(tmp_path / "a b", "gptq_v1_cuda_w4"), "--zero-points", "v2")[
        1
    ]
    assert f"QUANTDOCK_ZERO_POINTS=v2 vllm serve '{tmp_path}/a b'" in out


def test_inspect_plans_from_a_config_alone(cli, tmp_path):
    config = {
        "model_type": "gemma2",
        "torch_dtype": "bfloat16",
        "attn_logit_softcapping": 50.0,
        "head_dim": 256,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = json.loads(cli("inspect", tmp_path, "--capability", "7.5", "--json")[1])
    assert (plan["dtype"], plan["attention"]) == ("float16", "TRITON_ATTN")


def test_a_warning_is_one_line(cli, tmp_path):
    code, _, err = cli("inspect", golden_folder(tmp_path, "gptq_v1_triton_w4_zero0"))
    assert code == 0 and err.startswith("warning: ") and err.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "{}/absent"], "no such folder"),
        (["inspect", "{}"], "has no weights"),
        (["inspect", "{}", "--capability", "7.5"], "no config.json"),
        (["convert", GOLDEN / "README.md", "--to", "dense", "-o", "{}/out"], "is a file"),
        (["convert", "{}", "--to", "awq", "--dtype", "float32", "-o", "{}/out"], "--to dense"),
    ],
)
def test_bad_input_is_one_line(arguments, message, cli, tmp_path):
    code, out, err = cli(*(str(argument).format(tmp_path) for argument in arguments))
    assert (code, out) == (1, "") and err.startswith("error: ") and err.count("\n") == 1
    assert message in err


def test_help_does_not_wait_for_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "quantdock", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "convert" in result.stdout and " torch\n" not in result.stderr


@pytest.mark.parametrize("kind", ROTATION_KINDS)
def test_stored_version_1_packages_keep_their_numbers(kind, cli, tmp_path):
    """These files are a promise to users: never regenerate them."""
    folder = GOLDEN / "rotorquant_v1" / kind
    expected = load_file(folder.parent / "expected.safetensors")
    assert (
        cli("convert", folder, "--to", "dense", "--dtype", "float32", "-o", tmp_path / "out")[0]
        == 0
    )
    dense = load_file(tmp_path / "out/model.safetensors")
    assert len(dense) == 3 and "rotorquant" in cli("inspect", folder)[1]
    for name in Checkpoint(folder).layers:
        weight = expected[f"{kind}.{name}"]
        torch.testing.assert_close(dense[f"{name}.weight"], weight, atol=1e-6, rtol=0)
        layer = quantdock.load_linear(folder, name, kernel="cpu-exact")
        torch.testing.assert_close(layer(torch.eye(64)).T, weight, atol=1e-5, rtol=0)
