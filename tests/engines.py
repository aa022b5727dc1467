"""Real vLLM for tests: ``serve`` starts a server, and ``run`` many small engines cheaply.

Importing vLLM takes far longer than loading a tiny model, so ``run`` forks each engine from one
process that has already imported it.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import torch

from quantdock.bench import server as client
from quantdock.bench.server import ENVIRONMENT, TIMEOUT, free_port

START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"

_newest = []  # keeps an engine from shutting down, which takes longer than starting it


class EngineError(Exception):
    """The engine failed. ``reason`` is its exception in one line, and ``log`` its output."""

    def __init__(self, reason, log):
        super().__init__(f"{reason}\n--- engine log ---\n{log[-6000:]}")
        self.reason, self.log = reason, log


@dataclass
class Result:
    value: object
    log: str


def run(function, *arguments, env=None):
    """Call ``function`` in a process of its own, where it may create one ``load()`` engine."""
    in_process = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **(env or {})}
    with _started(function, arguments, in_process) as (process, log, answer):
        process.join(TIMEOUT)
        text = log.read_text(errors="replace")
        if not answer.exists():
            raise EngineError(f"the process ended with {process.exitcode}", text)
        error, value = cloudpickle.loads(answer.read_bytes())
    if error:
        raise EngineError(error, text)
    return Result(value, text)


@contextlib.contextmanager
def _started(function, arguments, env):
    method = "spawn" if torch.cuda.is_available() else "forkserver"
    multiprocessing.set_forkserver_preload(["tests.engine_preload"])
    workers = {START_METHOD: method.removesuffix("server")}
    environment = {**os.environ, **ENVIRONMENT, **workers, **env}
    with tempfile.TemporaryDirectory() as scratch:
        log, answer = Path(scratch, "log"), Path(scratch, "answer")
        log.touch()
        call = cloudpickle.dumps((function, arguments))
        process = multiprocessing.get_context(method).Process(
            target=_child, args=(call, environment, log, answer)
        )
        process.start()
        try:
            yield process, log, answer
        finally:
            _stop_group(process.pid)
            process.kill()
            process.join()


def _child(call, environment, log, answer):
    os.setsid()
    gc.freeze()  # vLLM collects garbage many times while it starts
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    set_by_imports = {key: value for key, value in os.environ.items() if "TORCH" in key}
    os.environ.clear()
    os.environ.update(set_by_imports | environment)
    if threads := environment.get("OMP_NUM_THREADS"):  # torch read it before the fork
        torch.set_num_threads(int(threads))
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
    _newest.clear()
    _newest.append(LLM(str(model), **{**defaults, **options}))
    return _newest[0]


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


class Server(client.Server):
    def prompt_logprobs(self, token_ids, **body):
        ids = [int(token) for token in token_ids]
        answer = self.post("/v1/completions", prompt=ids, max_tokens=1, prompt_logprobs=0, **body)
        steps = zip(answer["choices"][0]["prompt_logprobs"][1:], ids[1:], strict=True)
        return torch.tensor([step[str(token)]["logprob"] for step, token in steps])


@contextlib.contextmanager
def serve(model, *flags, env=None, fresh=False):
    """``vllm serve`` on loopback, as a ``Server`` that is ready for requests.

    With ``fresh`` it starts a new interpreter, as a user does, which takes several times as long.
    """
    port = free_port()
    command = ["serve", str(model), "--host", "127.0.0.1", "--port", str(port), *map(str, flags)]
    workers = {START_METHOD: ""} if fresh else {}
    with _started(_vllm, (command, fresh), workers | (env or {})) as (process, log, _):
        server = Server(f"http://127.0.0.1:{port}", str(model), process.pid, log)
        deadline = time.monotonic() + TIMEOUT
        while not server.is_ready():
            if not process.is_alive() or time.monotonic() > deadline:
                raise EngineError("the server did not start", server.log)
            time.sleep(0.2)
        yield server


def _vllm(command, fresh):
    if fresh:
        if not os.environ[START_METHOD]:
            del os.environ[START_METHOD]
        os.execv(sys.executable, [sys.executable, "-m", "vllm.entrypoints.cli.main", *command])
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", *command]
    main()
