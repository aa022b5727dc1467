"""`quantdock bench` and `quantdock doctor`. Their servers run in the walk through the manual."""

import json
import os
import sys

import psutil
import pytest
import torch

from quantdock.bench import kernels, server
from quantdock.bench.doctor import _settings, without_paths
from quantdock.bench.isolation import Isolated
from quantdock.errors import QuantdockError
from tests.fit.configs import saved
from tests.fit.tiny import TINY

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's contenders are elsewhere")


@pytest.fixture
def bench(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "_CPU_CACHE_BYTES", 0)
    monkeypatch.setattr(kernels, "CPU_BATCHES", (2,))
    monkeypatch.setattr("quantdock.bench.cpu_timing.ROUNDS", 1)
    return lambda *flags: cli("bench", saved(TINY["hybrid"], tmp_path), "--no-serving", *flags)


def off_by_a_tenth(prepare):
    def spoiled(weight, dtype):
        run, tensors = prepare(weight, dtype)
        return lambda x, tensors: run(x, tensors) * 1.1, tensors

    return spoiled


@on_cpu
def test_a_peer_that_cannot_run_is_named_and_the_rest_are_drawn(bench, tmp_path):
    code, output, table = bench("--bits", 3, "--json", "--plot", tmp_path / "plot.svg")
    found = json.loads(output)["kernels"]
    assert code == 0 and found["torch int4"] == "it takes only 4 bits"
    assert 0 < found["quantdock"]["error"] < 0.01 and "experts apart" in table
    assert ">quantdock<" in (tmp_path / "plot.svg").read_text()


@on_cpu
def test_wrong_results_are_never_passed_off_as_fast(bench, monkeypatch):
    monkeypatch.setattr(kernels, "torch_int4", off_by_a_tenth(kernels.torch_int4))
    code, output, _ = bench()
    assert code == 0 and [line[:10] for line in output.split("\n") if "WRONG" in line] == [
        "torch int4"
    ]
    monkeypatch.setattr(kernels, "ours", off_by_a_tenth(kernels.ours))
    code, _, error = bench()
    assert code == 1 and "our kernel fails here" in error


@pytest.mark.parametrize("flags", ["--bits 5", "--plot a.txt", "--plot none/a.svg", "--no-kernels"])
def test_bad_flags_are_refused_before_any_work(bench, flags):
    code, output, error = bench(*flags.split())
    assert (code, output) == (1, "") and flags.split()[0] in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--users 1 8", "8 is no flag"),
        ("-- --host=localhost", "drop --host"),
        ("-- --enforce-eager --ssl_keyfile a", "drop --ssl_keyfile"),
        ("--serving", "no tokenizer files"),
    ],
)
def test_a_server_that_could_not_be_measured_is_refused_before_any_work(bench, flags, message):
    code, output, error = bench(*flags.split())
    assert (code, output) == (1, "") and message in error


STUBBORN_SERVER = """
import http.server, os, signal, subprocess, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        key = self.headers["Authorization"].removeprefix("Bearer ")
        self.send_response(200 if self.path == "/health" or key == "mine" else 401)
        self.end_headers()

signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "60"])
http.server.HTTPServer((sys.argv[2], int(sys.argv[4])), Handler).serve_forever()
"""


def test_a_server_gets_its_key_and_leaves_nothing_behind_if_it_will_not_stop(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "mine")
    monkeypatch.setattr(server, "_SECONDS_TO_STOP", 0.1)
    with server.running([sys.executable, "-c", STUBBORN_SERVER], "model") as running:
        assert running.open("/v1/models").status == 200
        family = [root := psutil.Process(running.pid), *root.children()]
    _, alive = psutil.wait_procs(family, timeout=1)
    assert len(family) == 2 and all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_a_crash_is_an_error_and_no_hang():
    with Isolated() as worker:
        worker.begin(os._exit, 7)
        with pytest.raises(QuantdockError, match="ended with 7"):
            worker.result(60)


@pytest.mark.parametrize(
    "text",
    [
        "cannot open /home/heron/lib/x.so: no such file",
        "No such file: '/data/Project heron/x'",
        "in /srv/the heron/cache/a.cubin, line 3",
        "see ~/heron or ../heron/x (file=/heron)",
    ],
)
def test_no_path_is_left(text, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/srv/the heron/cache")
    assert "heron" not in without_paths(text) and "<path>" in without_paths(text)
    assert without_paths("3.35 TB/s and/or 7.5") == "3.35 TB/s and/or 7.5"


def test_no_secret_is_left(monkeypatch):
    secrets = {"QUANTDOCK_API_KEY": "heron", "QUANTDOCK_HF": "hf_" + "heron" * 7}
    for name, value in (secrets | {"VLLM_PLUGINS": "quantdock,lora_filesystem_resolver"}).items():
        monkeypatch.setenv(name, value)
    assert "heron" not in str(_settings()) and "quantdock,lora" in _settings()["VLLM_PLUGINS"]


@pytest.mark.slow
@pytest.mark.engine
def test_the_doctor_gives_reasons_and_no_path(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTDOCK_PLAN", "0")
    monkeypatch.setenv("QUANTDOCK_NOTES", str(tmp_path))
    code, output, _ = cli("doctor", "--json")
    report = json.loads(output)
    assert code == 0 and "/" not in output
    assert report["vLLM"]["the safe choice of float16"] == "off: QUANTDOCK_PLAN turns it off"
    assert report["kernels"]["cpu"].startswith("works")
    assert report["kernels"]["cuda"].startswith("works" if torch.cuda.is_available() else "off")
