"""Real vLLM for tests: ``serve`` starts a server, and ``run`` many small engines cheaply.

Importing vLLM takes far longer than loading a tiny model, so ``run`` forks each engine from one
process that has already imported it.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import torch

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
TIMEOUT = 900  # seconds
_PRELOADED = [
    "vllm.entrypoints.llm",
    "vllm.v1.engine.core",
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.layers.fused_moe",
    "tests.engines",
]


class EngineError(Exception):
    """The engine failed. ``reason`` is its exception in one line, and ``log`` all that it printed."""

    def __init__(self, reason, log):
        super().__init__(f"{reason}\n--- engine log ---\n{log[-12000:]}")
        self.reason, self.log = reason, log


@dataclass
class Result:
    value: object
    log: str


def run(function, *arguments, env=None):
    """Call ``function`` in a process of its own, where it may create one ``load()`` engine."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as scratch:
        log, answer = Path(scratch, "log"), Path(scratch, "answer")
        log.touch()
        call = cloudpickle.dumps((function, arguments))
        environment = {**os.environ, **ENVIRONMENT, **(env or {})}
        process = context.Process(target=_child, args=(call, environment, log, answer))
        process.start()
        try:
            process.join(TIMEOUT)
        finally:
            _stop_group(process.pid)
        text = log.read_text(errors="replace")
        if not answer.exists():
            raise EngineError(f"the process ended with {process.exitcode}", text)
        error, value = cloudpickle.loads(answer.read_bytes())
    if error:
        raise EngineError(error, text)
    return Result(value, text)


def _child(call, environment, log, answer):
    os.setsid()
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ.clear()
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_WORKER_MULTIPROC_METHOD="fork")
    os.environ.update(environment)
    try:
        function, arguments = cloudpickle.loads(call)
        outcome = None, function(*arguments)
    except BaseException as error:
        traceback.print_exc()
        outcome = f"{type(error).__name__}: {error}", None
    answer.write_bytes(cloudpickle.dumps(outcome))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def _stop_group(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def load(model, **options):
    """A ``vllm.LLM`` with small limits. Call it inside ``run``."""
    from vllm import LLM

    defaults = {"max_model_len": 128, "max_num_seqs": 4, "skip_tokenizer_init": True}
    return LLM(str(model), **{**defaults, **options})


def prompt_logprobs(llm, token_ids, **generate_options):
    """The log-probability of each token after the first."""
    from vllm import SamplingParams

    ids = [int(token) for token in token_ids]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": ids}, params, use_tqdm=False, **generate_options)
    steps = zip(output.prompt_logprobs[1:], ids[1:], strict=True)
    return torch.tensor([step[token].logprob for step, token in steps])


def score(model, token_ids, env=None, **options):
    """``prompt_logprobs`` from a new engine with ``LLM``'s options, as a ``Result``."""
    return run(lambda: prompt_logprobs(load(model, **options), token_ids), env=env)


@dataclass
class Server:
    url: str
    model: str
    process: subprocess.Popen
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def open(self, path, **body):
        data = json.dumps({"model": self.model, **body}).encode() if body else None
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return no_proxy.open(request, timeout=TIMEOUT)

    def post(self, path, **body):
        with self.open(path, **body) as response:
            return json.load(response)

    def prompt_logprobs(self, token_ids, **body):
        ids = [int(token) for token in token_ids]
        answer = self.post("/v1/completions", prompt=ids, max_tokens=1, prompt_logprobs=0, **body)
        steps = zip(answer["choices"][0]["prompt_logprobs"][1:], ids[1:], strict=True)
        return torch.tensor([step[str(token)]["logprob"] for step, token in steps])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serve(model, *flags, env=None):
    """``vllm serve`` on loopback, as a ``Server`` that is ready for requests."""
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    command += ["--host", "127.0.0.1", "--port", str(port), *map(str, flags)]
    environment = {**os.environ, **ENVIRONMENT, **(env or {})}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=environment, start_new_session=True
        )
        server = Server(f"http://127.0.0.1:{port}", str(model), process, Path(log.name))
        try:
            _wait_until_ready(server)
            yield server
        finally:
            _stop_group(process.pid)
            process.wait()


def _wait_until_ready(server):
    deadline = time.monotonic() + TIMEOUT
    while server.process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), server.open("/health"):
            return
        time.sleep(0.25)
    raise EngineError(f"the server did not start (exit {server.process.poll()})", server.log)
