import io
import json
import re
import shlex
import subprocess
import sys

import pytest
import torch
import typer
from safetensors.torch import load_file, save_file

import quantdock
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.cli import app
from quantdock.cli.parts.generation import Generator
from quantdock.weight.rotation import ROTATION_KINDS
from tests.golden_layers import GOLDEN, golden_folder
from tests.models import quantize_folder, save_dense, tiny_model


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
    tensors = load_file(folder / "model.safetensors")
    kept = sum(t.nbytes for name, t in tensors.items() if name in Checkpoint(folder).dense_names)
    assert report["total_bytes"] == kept + report["packed_bytes"]
    weights = 8 * report["packed_bytes"] / report["bits_per_weight"]
    assert report["saving"] == pytest.approx(1 - report["total_bytes"] / (kept + 2 * weights), 1e-3)
    assert report["kernel"] == ("cuda" if torch.cuda.is_available() else "cpu")
    assert report["serve"] == f"vllm serve {folder} --host 127.0.0.1"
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
    assert plan["kernel"] is None
    config["quantization_config"] = {"quant_method": "gptq", "bits": 3, "group_size": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "\nkernel cuda: " in cli("inspect", tmp_path, "--capability", "7.5")[1]
    assert "capability 7.5 or later" in cli("inspect", tmp_path, "--capability", "7.0")[1]


def test_inspect_is_true_of_mixed_groups(cli, tmp_path):
    per_layer = {"down_proj": {"bits": 8, "group_size": -1}, "o_proj": {"group_size": 8}}
    dense = save_dense(tiny_model(num_hidden_layers=1), tmp_path / "dense")
    mixed = quantize_folder(dense, tmp_path / "mixed", group_size=128, per_layer=per_layer)
    report = json.loads(cli("inspect", mixed, "--json")[1])
    assert (report["widths"], report["group_sizes"]) == ([4, 8], [-1, 8, 128])
    assert "4/8-bit, group -1/8/128," in report["description"]
    assert "kernel cuda+reference: " in cli("inspect", mixed, "--capability", "9.0")[1]


def test_a_warning_is_one_line(cli, tmp_path):
    code, _, err = cli("inspect", golden_folder(tmp_path, "gptq_v1_triton_w4", my_note=1))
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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-h", "Examples:"),
        ("quantize ./absent -o out", "no such folder"),
        ("quantize . -o out", "no config.json: give a model's folder, such as model"),
        ("quantize model -o used", "already exists"),
        ("quantize model -o out --calibration absent.txt", "absent.txt: no such file"),
        ("quantize model -o out --calibration used/a.jsonl", "its columns are body"),
        ("quantize model -o out --recipe quik", "no recipe of marlin"),
        ("eval model --text used/a.jsonl --baseline ./absent", "no such folder"),
        ("convert ./absent --to dense -o out", "no such folder"),
        ("inspect ./absent", "no such folder"),
        ("chat ./absent", "no such folder"),
    ],
)
def test_help_and_mistakes_do_not_wait_for_torch(tmp_path, arguments, message):
    for name in "model/config.json", "used/a.jsonl":
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text('{"body": "a"}')
    command = [sys.executable, "-X", "importtime", "-m", "quantdock", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert message in result.stdout + result.stderr and " torch\n" not in result.stderr


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_help_has_plain_switches_and_examples_that_parse(cli, name):
    code, out, _ = cli(name, "-h")
    examples = re.findall(rf"\n    quantdock {name}\b(.*)", out)
    assert code == 0 and examples and "bool" not in out
    for example in examples:
        typer.main.get_command(app).commands[name].make_context(name, shlex.split(example))


@pytest.mark.parametrize("change", [{"hidden_act": "SILU"}, {"vocab_size": 256.0}])
@pytest.mark.parametrize("flags", ["quantize -o {}/out", "eval --text {}/config.json", "chat"])
def test_a_bad_config_is_blamed_by_line_and_key(cli, tmp_path, change, flags):
    folder = save_dense(tiny_model(), tmp_path / "model")
    text = json.dumps(json.loads((folder / "config.json").read_text()) | change, indent=1)
    (folder / "config.json").write_text(text)
    (tmp_path / "config.json").write_text('"Some text"')
    code, _, error = cli(*flags.format(tmp_path).split(), folder)
    (key,) = change
    line = text[: text.index(key)].count("\n") + 1
    assert code == 1 and error.startswith(f"error: {folder}/config.json, line {line}: {key} is")


def without_a_layer(config, tensors):
    return config, {n: t for n, t in tensors.items() if "layers.1.mlp.up_proj" not in n}


def as_phi3_without_a_part(config, tensors):
    config, tensors = without_a_layer(config, tensors)
    return config | {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"]}, tensors


def with_nan(config, tensors):
    tensors["model.norm.weight"][3] = torch.nan
    return config, tensors


def with_a_misspelt_activation(config, tensors):
    return config | {"hidden_act": "sillu"}, tensors


def with_a_wrong_label(config, tensors):
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    return config, tensors


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without_a_layer, r"layers\.1\.mlp\.up_proj.* missing"),
        (as_phi3_without_a_part, r"gate_up_proj.* missing"),
        (with_nan, r"model\.norm\.weight.*NaN"),
        (with_a_misspelt_activation, 'hidden_act is "sillu"'),
        (with_a_wrong_label, "zero points"),
    ],
)
def test_what_would_load_wrongly_is_not_passed_or_rewritten(cli, tmp_path, change, message):
    folder = quantize_folder(save_dense(tiny_model(), tmp_path / "dense"), tmp_path / "packed")
    weights, config = folder / "model.safetensors", folder / "config.json"
    held = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    stated, tensors = change(json.loads(config.read_text()), held)
    (folder / "quantize_config.json").unlink()
    config.write_text(json.dumps(stated))
    save_file(tensors, weights)
    flags = "--verify", "-o", tmp_path / "out"
    for command in ["inspect"], *(["convert", "--to", to, *flags] for to in ("gptq_v2", "dense")):
        code, _, error = cli(*command, folder)
        assert code == 1 and re.search(message, error) and not (tmp_path / "out").exists()
    with pytest.raises(quantdock.QuantdockError, match=message):
        quantdock.load_model(folder)


def test_chat_without_a_prompt_is_a_conversation(cli, tmp_path, monkeypatch):
    folder, seen, complete = save_dense(tiny_model(), tmp_path), [], Generator.complete

    def recording(self, text, *rest):
        seen.append((text, complete(self, text, *rest)))
        return seen[-1][1]

    monkeypatch.setattr(Generator, "complete", recording)
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"One\n\nTwo\n{'x' * 220}\n"))
    code, out, _ = cli("chat", folder, "--max-new-tokens", 4)
    assert code == 0 and out == "".join(f"{reply}\n" for _, reply in seen)
    assert seen[1][0] == f"user: One\nassistant: {seen[0][1]}\nuser: Two\nassistant:"
    assert seen[2][0].startswith("user: xxx")  # the context holds 256 tokens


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
