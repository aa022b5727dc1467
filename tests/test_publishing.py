"""A new user's whole path, from a wheel that is installed outside the checkout."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest

from benchmarks import load
from quantdock.bench.server import TIMEOUT, Server
from tests.models import save_dense, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.engine]

ROOT = Path(__file__).parent.parent
SECRET = "Project Heron"
PRIVATE = ("notes.txt", "train.py", "trainer_state.json")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The wheel is installed for real. Its dependencies are borrowed, and pip may fetch nothing."""
    tmp_path = tmp_path_factory.mktemp("wheel")
    leave = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "tests", "__pycache__")
    source, prefix = shutil.copytree(ROOT, tmp_path / "source", ignore=leave), tmp_path / "env"
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    shutil.rmtree(source)
    venv.create(prefix, with_pip=True)
    python, (wheel,) = prefix / "bin/python", tmp_path.glob("*.whl")
    subprocess.run([python, "-Im", "pip", "install", "--no-deps", "--no-index", wheel], check=True)
    subprocess.run([python, "-Im", "pip", "uninstall", "-qy", "setuptools"], check=True)  # too old
    (packages,) = prefix.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    launcher = Path(shutil.copy(Path(sys.executable).with_name("vllm"), prefix / "bin"))
    launcher.write_text(re.sub(r"\A#!.*", f"#!{python}", launcher.read_text()))
    own = {"PATH": f"{prefix / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": "", "PIP_NO_INDEX": "1"}
    return os.environ | own | {"no_proxy": "127.0.0.1"}


def training_run(folder):
    save_dense(tiny_model(), folder)
    chats = [
        [
            {"role": "user", "content": f"What did {SECRET} cost in week {n}?"},
            {"role": "assistant", "content": f"It cost {n * 7919} crowns."},
        ]
        for n in range(400)
    ]
    for name, share in ("train.jsonl", chats[20:]), ("test.jsonl", chats[:20]):
        (folder / name).write_text("".join(json.dumps({"messages": m}) + "\n" for m in share))
    for name in PRIVATE:
        (folder / name).write_text(json.dumps({"note": SECRET}))
    (folder / "LICENSE").write_text("Apache License")
    (folder / "README.md").write_text(f"---\nlicense: apache-2.0\n---\nAbout {SECRET}.\n")


@contextlib.contextmanager
def serving(commands, folder, environment):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", 8000))  # the card's port must be ours
    log = folder.parent / "log"
    with log.open("w") as file:
        options = {"cwd": folder, "env": environment, "stdout": file, "stderr": file}
        process = subprocess.Popen(["sh", "-ec", commands], start_new_session=True, **options)
    server, deadline = Server("http://127.0.0.1:8000", ".", 0, log), time.monotonic() + TIMEOUT
    try:
        while not server.is_ready():
            assert process.poll() is None and time.monotonic() < deadline, server.log
            time.sleep(0.5)
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def shell(environment, tmp_path):
    def run(command, cwd=tmp_path):
        options = {"cwd": cwd, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run(command, shell=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_plan_quantize_eval_serve_and_bench(environment, shell, tmp_path):
    """With the commands that `plan` prints. On a slow bus, even this model gains by packing."""
    save_dense(tiny_model(hidden_size=256, intermediate_size=1024).half(), tmp_path / "run")
    printed = shell("quantdock plan run --context 128 --users 3 --bandwidth 1GB/s")
    quantize, serve = re.findall(r"\$ (.*)", printed)[:2]
    packed = quantize.split()[-1]
    shell(f"{quantize} --recipe quick")
    assert "KL" in shell(f"quantdock eval {packed} --baseline run --max-kl 0.3")
    with serving(serve, tmp_path, environment) as server:
        body = {"model": packed, "prompt": ["a", "b", "c"], "ignore_eos": True}
        answer = server.post("/v1/completions", max_tokens=127, **body)
        assert answer["usage"]["total_tokens"] == 3 * 128
        assert load.metric(server, "num_preemptions_total") == 0
    found = json.loads(shell(f"quantdock bench {packed} --users 2 --plot kernels.png --json"))
    (served,) = found["serving"]
    assert served["kernels"] in ("cpu", "cuda") and served["tokens_per_second"] > 0
    assert found["kernels"]["quantdock"]["error"] < 0.01 and (tmp_path / "kernels.png").exists()
    report = shell("quantdock doctor")
    assert re.search(r"(\d+) of \1 are on", report) and "/" not in report


def test_from_a_training_folder_to_a_served_model(environment, shell, tmp_path):
    where = shell("python -c 'import quantdock, vllm_plugin as v; print(quantdock, v)'")
    assert where.count(environment["PATH"].partition("/bin:")[0]) == 2
    training_run(tmp_path / "run")
    quantize = "quantdock quantize run --calibration run/train.jsonl --recipe quick -o model"
    shell(quantize)
    output = tmp_path / "model"
    assert (output / "LICENSE").exists() and not any((output / name).exists() for name in PRIVATE)
    assert not [path for path in output.iterdir() if SECRET.encode() in path.read_bytes()]
    figures = json.loads(shell("quantdock eval model --baseline run --text run/test.jsonl --json"))
    assert 0 < figures["kl_divergence"] < 0.2

    card = (output / "README.md").read_text()
    assert "license: apache-2.0" in card
    install_and_serve, ask, chat = re.findall(r"```sh\n(.*?)\n```", card, re.DOTALL)
    with serving(install_and_serve, output, environment) as server:
        assert json.loads(shell(ask))["usage"]["completion_tokens"] > 0
        assert "; kernel cpu" in server.log
    assert shell(chat, output).strip()

    mine = {".git/HEAD": "ref: refs/heads/main", "mine.txt": "Mine", "README.md": card + "Edited"}
    (output / ".git").mkdir()
    for name, text in mine.items():
        (output / name).write_text(text)
    shell(f"{quantize} --bits 3 --overwrite")
    assert {name: (output / name).read_text() for name in mine} == mine
    assert json.loads(shell("quantdock inspect model --json"))["bits"] == 3
