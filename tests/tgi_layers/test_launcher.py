"""quantdock-tgi: what it hands to the launcher, and that the real one agrees with its defaults."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from quantdock.errors import QuantdockError
from tests.tgi_layers.real import needs_launcher
from tgi_layers import defaults
from tgi_layers.launcher import translate
from tgi_layers.methods import METHOD_VARIABLE, TGI_METHODS

ROOT = Path(__file__).parents[2]
WRAPPER = [sys.executable, "-c", "from tgi_layers.launcher import main; main()"]
ENVIRONMENT_FILES = sorted((ROOT / "configs" / "tgi").glob("*.env"))

LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "max_position_embeddings": 131072,
}
# Config, flags and card, then the attention, prefix caching and prefill budget that they lead to.
DEFAULTS = {
    "plain": (LLAMA, [], None, "flashinfer true 4096"),
    "short context": (LLAMA | {"max_position_embeddings": 2048}, [], None, "flashinfer true 2048"),
    "odd head size": (LLAMA | {"head_dim": 80}, [], None, "paged 0 4096"),
    "falcon": (LLAMA | {"model_type": "falcon"}, [], None, "paged 0 4096"),
    "adapters": (LLAMA, ["--lora-adapters", "a=/a"], None, "flashinfer 0 4096"),
    "vision": (
        {"model_type": "gemma3", "text_config": {}, "vision_config": {}},
        [],
        "NVIDIA L4",
        "flashinfer 0 8000",
    ),
    "one H100": (LLAMA, [], "NVIDIA H100 80GB HBM3", "flashinfer true 59870"),
    "two L4, experts": (
        LLAMA | {"num_experts_per_tok": 2},
        ["--num-shard", "2"],
        "NVIDIA L4",
        "flashinfer true 9199",
    ),
}


def script(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)


def bare_environment(programs):
    libraries = os.environ.get("LD_LIBRARY_PATH", "")
    return {"PATH": str(programs), "LD_LIBRARY_PATH": libraries, "CUDA_VISIBLE_DEVICES": ""}


def model(folder, config, label):
    folder.mkdir()
    labelled = config | {"quantization_config": {"quant_method": label}}
    (folder / "config.json").write_text(json.dumps(labelled))
    return ["--model-id", str(folder)]


@pytest.mark.parametrize(
    ("arguments", "environment", "method"),
    [
        (["--quantize", "omniquant"], {}, "omniquant"),
        (["--quantize=rotorquant"], {}, "rotorquant"),
        (["--quantize", "AWQ_IPEX"], {"QUANTIZE": "gptq"}, "awq-ipex"),
        ([], {"QUANTIZE": "omniquant"}, "omniquant"),
    ],
)
def test_our_methods_move_into_the_environment(arguments, environment, method):
    others = ["--port", "8080", "--json-output"]
    result = translate([*others, *arguments, "-e"], environment | {"HOME": "/h"})
    assert result == ([*others, "-e"], {"HOME": "/h", METHOD_VARIABLE: method})


@pytest.mark.parametrize("method", TGI_METHODS)
def test_tgis_own_methods_pass_untouched(method, capsys):
    arguments, environment = ["--quantize", method], {"QUANTIZE": "omniquant"}
    assert translate(arguments, environment | {METHOD_VARIABLE: "omniquant"}) == (
        arguments,
        environment,
    )
    assert translate([], {"QUANTIZE": method}) == ([], {"QUANTIZE": method})
    assert not capsys.readouterr().err


def test_a_misspelt_method_is_left_to_the_launcher_with_a_hint(capsys):
    assert translate(["--quantize", "omnikwant"], {})[0] == ["--quantize", "omnikwant"]
    assert "omniquant, rotorquant, awq-ipex" in capsys.readouterr().err


def test_our_methods_are_refused_while_the_hook_is_off(monkeypatch):
    monkeypatch.setenv("QUANTDOCK_TGI", "0")
    with pytest.raises(QuantdockError, match="unset QUANTDOCK_TGI"):
        translate(["--quantize", "omniquant"], {})


@pytest.fixture(params=DEFAULTS)
def case(request, tmp_path, monkeypatch):
    config, flags, card, expected = DEFAULTS[request.param]
    if card:
        script(tmp_path, "nvidia-smi", f"echo name; echo {card}")
    if launcher := shutil.which("text-generation-launcher"):
        (tmp_path / "text-generation-launcher").symlink_to(launcher)
    monkeypatch.setenv("PATH", str(tmp_path))  # no TGI server, so the launcher stops by itself
    monkeypatch.setattr(defaults, "_is_ampere_or_later", lambda: False)
    return config, flags, expected


def test_defaults_are_restored_only_for_a_config_that_the_launcher_discards(case, tmp_path):
    config, flags, expected = case
    restored = translate(model(tmp_path / "ours", config, "rotorquant") + flags, {})[1]
    assert list(restored) == ["ATTENTION", "PREFIX_CACHING", "MAX_BATCH_PREFILL_TOKENS"]
    assert " ".join(restored.values()) == expected
    assert translate(model(tmp_path / "known", config, "gptq") + flags, {})[1] == {}


@needs_launcher
def test_the_real_launcher_derives_the_same_defaults(case, tmp_path):
    config, flags, expected = case
    command = ["text-generation-launcher", *model(tmp_path / "known", config, "gptq"), *flags]
    command += ["--hostname", "127.0.0.1", "--usage-stats", "off"]
    environment = bare_environment(tmp_path)
    log = subprocess.run(
        command, capture_output=True, text=True, env=environment, timeout=300
    ).stdout
    pattern = r"Using attention (\S+) - Prefix caching (\w+).*max_batch_prefill_tokens` to (\d+)"
    assert " ".join(re.search(pattern, log, re.DOTALL).groups()) == expected


def test_the_users_settings_win_over_restored_defaults(tmp_path):
    arguments = [*model(tmp_path / "m", LLAMA, "omniquant"), "--max-batch-prefill-tokens=99"]
    assert translate(arguments, {"ATTENTION": "paged"})[1] == {
        "ATTENTION": "paged",
        "PREFIX_CACHING": "0",
    }
    chosen = {"ATTENTION": "flashdecoding", "PREFIX_CACHING": "0"}
    assert translate(arguments, chosen)[1] == chosen


def test_the_wrapper_becomes_the_launcher(tmp_path):
    report = f'echo $$ "$@" ${METHOD_VARIABLE}; [ "$1" = --fail ] && exit 7; kill -PIPE $$; exit 0'
    script(tmp_path, "text-generation-launcher", report)
    options = {"env": {"PATH": str(tmp_path)}, "cwd": ROOT, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*WRAPPER, "--fail", "--quantize", "omniquant", "a b"], **options
    ) as process:
        assert process.stdout.read() == f"{process.pid} --fail a b omniquant\n"
    assert process.returncode == 7
    assert subprocess.run(WRAPPER, **options).returncode == -signal.SIGPIPE


def test_a_missing_launcher_is_one_line(tmp_path):
    result = subprocess.run(
        WRAPPER, env={"PATH": str(tmp_path)}, cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 127
    assert re.fullmatch(
        r"quantdock-tgi: text-generation-launcher is not on PATH: .*\n", result.stderr
    )


def read_environment_file(path):
    lines = [line for line in path.read_text().splitlines() if line and not line.startswith("#")]
    assert all(
        re.fullmatch(r"[A-Z_]+=[^\s'\"]+", line) for line in lines
    )  # for Docker and sh alike
    return dict(line.split("=", 1) for line in lines)


@pytest.mark.parametrize("path", ENVIRONMENT_FILES, ids=lambda path: path.stem)
def test_each_environment_file_selects_its_method(path):
    environment = translate([], read_environment_file(path))[1]
    assert path.stem.startswith(environment[METHOD_VARIABLE])
    assert "QUANTIZE" not in environment


@needs_launcher
def test_the_real_launcher_takes_the_environment_files_and_lists_the_same_methods(tmp_path):
    (tmp_path / "text-generation-launcher").symlink_to(shutil.which("text-generation-launcher"))
    base = bare_environment(tmp_path)
    command = [*WRAPPER, *model(tmp_path / "m", LLAMA, "gptq"), "--hostname", "127.0.0.1"]
    options = {"cwd": ROOT, "capture_output": True, "text": True, "timeout": 300}
    for path in ENVIRONMENT_FILES:
        result = subprocess.run(command, env=base | read_environment_file(path), **options)
        assert "text-generation-server not found" in result.stdout  # it got past its settings
    refused = subprocess.run([*command, "--quantize", "other"], env=base, **options)
    listed = re.search(r"possible values: (.*)\]", refused.stderr)[1]
    assert (refused.returncode, sorted(listed.split(", "))) == (2, list(TGI_METHODS))
