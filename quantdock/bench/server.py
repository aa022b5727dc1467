"""An OpenAI-compatible server on loopback, and a client for it."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from quantdock.errors import QuantdockError

VLLM_MODULE = "vllm.entrypoints.cli.main"
VLLM = sys.executable, "-Pm", VLLM_MODULE
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
TIMEOUT = 900  # seconds
_SECONDS_TO_STOP = 20


@dataclass
class Server:
    url: str
    model: str
    pid: int
    log_path: Path

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def open(self, path: str, **body: Any) -> Any:
        data = json.dumps({"model": self.model, **body}).encode() if body else None
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {api_key()}"}
        request = urllib.request.Request(self.url + path, data, headers)
        no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return no_proxy.open(request, timeout=TIMEOUT)

    def post(self, path: str, **body: Any) -> Any:
        with self.open(path, **body) as response:
            return json.load(response)

    def is_ready(self) -> bool:
        with contextlib.suppress(OSError), self.open("/health"):
            return True
        return False


def api_key() -> str:
    """A server that we start inherits it."""
    return os.environ.get("VLLM_API_KEY", "")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def failure(what: str, log: str) -> QuantdockError:
    """With the first error that vLLM logged as one, which causes the rest, or else the last."""
    with tempfile.NamedTemporaryFile("w", prefix="quantdock-", suffix=".log", delete=False) as kept:
        kept.write(log)
    error = r"\b((?:\w*Error|error): \S.*)"
    errors = re.findall(error, log) + re.findall(f" ERROR .*?{error}", log)[:1]
    return QuantdockError(f"{what}{f' ({errors[-1]:.400})' if errors else ''}: see {kept.name}")


@contextlib.contextmanager
def running(
    command: list[object], model: object, variables: dict[str, str] | None = None
) -> Iterator[Server]:
    """Run ``command`` with a host and a port added, and wait until it answers."""
    port = free_port()
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log:
        environment = os.environ | ENVIRONMENT | (variables or {})
        process = subprocess.Popen(words, stdout=log, stderr=log, env=environment)
        server = Server(f"http://127.0.0.1:{port}", str(model), process.pid, Path(log.name))
        try:
            while not server.is_ready():
                if process.poll() is not None:
                    raise failure("the server stopped", server.log)
                time.sleep(0.1)
            yield server
        finally:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With its engines, even if it hangs or Ctrl-C is pressed again."""
    if process.poll() is not None:
        return
    family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_STOP)
    finally:
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
