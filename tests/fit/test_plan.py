"""`quantdock plan`, as a user runs it."""

import json
import random
import shlex
import subprocess
import sys

import pytest

from quantdock.counts import parse_count
from quantdock.fit.footprint import Footprint, Setup
from quantdock.fit.machine import Load, describe
from quantdock.fit.source import open_source
from tests.fit.configs import CONFIGS, saved


@pytest.fixture
def plan(cli, tmp_path):
    def run(name, *flags):
        code, output, error = cli("plan", saved(CONFIGS[name], tmp_path / name), *flags, "--json")
        answer = json.loads(output)
        assert code == (not answer["ways"]), error
        return answer

    return run


def test_a_dense_config_needs_neither_torch_nor_transformers(tmp_path):
    folder = saved(CONFIGS["Qwen3-32B"], tmp_path / "Qwen3-32B")
    command = [sys.executable, "-X", "importtime", "-m", "quantdock", "plan", folder]
    flags = "--memory", "2x24GB", "--context", "32k", "--users", "8"
    done = subprocess.run([*command, *flags], check=True, capture_output=True, text=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "transformers"}
    assert "1. 4-bit weights, 4-bit cache, 2 GPUs" in done.stdout and "estimated" in done.stdout


@pytest.mark.parametrize(
    ("name", "per_token"),
    [
        ("Qwen3-32B", 64 * 8 * 128 * 4),
        ("Gemma-3-27B", 10 * 16 * 128 * 4),  # one layer in six sees everything
        ("Qwen3-Next", 12 * 2 * 256 * 4),
        ("DeepSeek-V3", 61 * 576 * 2),
    ],
)
def test_the_cache_grows_only_in_layers_that_keep_every_token(name, per_token, tmp_path):
    source, machine = open_source(str(saved(CONFIGS[name], tmp_path))), describe("80GB")
    short, long = (
        Footprint(source.shape, Setup(source.widths), Load(4, tokens), machine).cache
        for tokens in (20480, 40960)
    )
    assert (long - short) / (4 * 20480) == pytest.approx(per_token, rel=0.001)


def test_every_way_fits_and_every_remedy_works(plan):
    draw, remedies = random.Random(0), 0
    for name in CONFIGS:
        setting = {
            "--memory": draw.choice(["8GB", "16GB", "2x12GB", "3x8GB"]),
            "--host-memory": draw.choice(["8GB", "64GB"]),
            "--users": draw.choice([4, 64]),
            "--context": "16k",
        }

        def answer(changes, name=name, setting=setting):
            return plan(name, *(word for pair in (setting | changes).items() for word in pair))

        first = answer({})
        machine = first["machine"]
        for way in first["ways"]:
            assert way["total_memory"] < machine["memory"]
            assert way["host_memory"] <= machine["host_memory"]
        for bits, found in first["would_fit"].items():
            memory, gpus = found.pop("memory"), found.pop("gpus")
            changes = [{f"--{key.replace('_', '-')}": n} for key, n in found.items() if n]
            changes += [{"--memory": f"{machine['count']}x{memory}"}] * bool(memory)
            changes += [{"--memory": f"{gpus}x{machine['memory']}"}] * bool(gpus)
            for change in draw.sample(changes, 1):
                assert bits not in answer(change)["would_fit"], (name, setting, change)
                remedies += 1
    assert remedies > 4


def test_experts_go_to_the_host_only_if_it_has_room(plan):
    (way, *_) = plan("gpt-oss-120b", "--memory", "24GB")["ways"]
    ((*_, flag, value),) = map(shlex.split, way["commands"])
    assert not way["needs_quantizing"] and 45e9 < way["host_memory"] < 70e9
    assert flag == "--additional-config"
    assert json.loads(value) == {"expert_memory": f"{way['memory']['experts'] // 10**6}MB"}
    answer = plan("gpt-oss-120b", "--memory", "24GB", "--host-memory", "16GB")
    assert not answer["ways"] and answer["would_fit"]["4"]["host_memory"] > 45e9


def test_amounts_as_people_write_them():
    lengths = {"32k": 32768, " 32K": 32768, "32,768": 32768, "0.5k": 512, "1m": 1048576}
    assert {text: parse_count(text, 1024) for text in lengths} == lengths
    assert parse_count("1.5M") == parse_count("1_500_000") == 1_500_000
    for text in "2x24GB", "2 X 24 gb", "2\u00d724G":
        machine = describe(text, False, "1008 GB/s", None)
        assert (machine.count, machine.memory, machine.bandwidth) == (2, 24e9, 1008e9)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--memory 24", "24 bytes: give a unit"),
        ("--memory 24GX", "not a size"),
        ("--memory 1,5GB", "not a size"),
        ("--memory 0x24GB", "2x24GB for two GPUs"),
        ("--memory 2x24GB --cpu", "2x24GB for two GPUs"),
        ("--bandwidth 900", "as in 900GB/s"),
        ("--host-memory lots", "--host-memory is 'lots'"),
        ("--bandwidth 21Gbps", "not a size"),
        ("--cpu --host-memory 64GB", "this plan is for a CPU"),
        ("--context 128k", "allows 40,960"),
    ],
)
def test_bad_amounts_are_named(cli, tmp_path, flags, message):
    code, _, error = cli("plan", saved(CONFIGS["Qwen3-32B"], tmp_path), *flags.split())
    assert code == 1 and message in error and error.count("\n") == 1


@pytest.mark.parametrize("text", ["32kB", "1.5", "1,5k", "1", "-8", ""])
def test_a_bad_length_is_named(cli, text):
    code, _, error = cli("plan", "model", f"--context={text}")
    assert code == 2 and f"'--context': {text!r} should be" in error


def test_a_tower_beside_a_flat_config_is_not_served(cli, tmp_path):
    """As in Qwen2.5-VL's. It is not counted, so loading it would break the promise."""
    for change, has_tower in (
        ({"vision_config": {"depth": 32}}, True),
        ({"text_config": None}, False),
    ):
        printed = cli("plan", saved(CONFIGS["Qwen3-32B"] | change, tmp_path), "--memory", "80GB")[1]
        assert "$ vllm" in printed and ("--language-model-only" in printed) == has_tower


def test_the_commands_read_the_model_as_the_plan_did(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own_code = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    folder = saved(CONFIGS["Qwen3-32B"] | own_code | {"num_hidden_layers": 2}, tmp_path / "-a b")
    (folder / "own.py").write_text(
        "from transformers import Qwen3Config, Qwen3ForCausalLM\n"
        "class Config(Qwen3Config): model_type = 'own'\n"
        "class Model(Qwen3ForCausalLM): config_class = Config\n"
    )
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    flags = "--memory", "5GB", "--json", "--", folder.name
    assert "pass --trust-remote-code" in cli("plan", *flags)[2]
    (way, *_) = json.loads(cli("plan", "--trust-remote-code", *flags)[1])["ways"]
    quantize, serve = map(shlex.split, way["commands"])
    code, printed, error = cli(*quantize[1:], "--dry-run")
    assert code == 0 and "Plan: about" in printed and "--trust-remote-code" in serve, error
