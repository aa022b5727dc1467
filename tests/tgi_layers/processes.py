"""TGI's programs from PATH, started on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

import psutil
import torch

from tests.tgi_layers import real

TIMEOUT = 900  # seconds
LOOPBACK = "127.0.0.1"
# TGI sizes its CPU cache from the free memory, and has no setting for it.
SMALL_MEMORY = f"""
import psutil
measure = psutil.virtual_memory
psutil.virtual_memory = lambda: measure()._replace(available={real.CACHE_BYTES})
"""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Server:
    def __init__(self, command, scratch, environment):
        self.socket, self.log_path = scratch / "shard-0", scratch / "log"
        self.port, metrics_port, master_port = free_ports(3)
        (scratch / "sitecustomize.py").write_text(SMALL_MEMORY)
        flags = ["--uds-path", scratch / "shard"]
        if command[0] != "text-generation-server":
            flags = [
                *("--shard-uds-path", scratch / "shard", "--enable-prefill-logprobs"),
                *("--hostname", LOOPBACK, "--port", self.port, "--prometheus-port", metrics_port),
                *("--master-addr", LOOPBACK, "--master-port", master_port, "--usage-stats", "off"),
                *("--max-total-tokens", 256, "--max-batch-prefill-tokens", 256),
            ]
        paths = filter(None, [str(scratch), os.environ.get("PYTHONPATH")])
        own = {"PYTHONPATH": os.pathsep.join(paths)}
        if not torch.cuda.is_available():
            own |= {"CUDA_GRAPHS": "0", "QUANTDOCK_KERNEL": "cpu-exact"}
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*map(str, (*command, *flags))],
                stdout=log,
                stderr=log,
                env=os.environ | own | environment,
            )

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_until(self, is_ready):
        deadline = time.monotonic() + TIMEOUT
        while not is_ready():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.2)

    def descendants(self):
        if self.process.poll() is not None:
            return []
        return psutil.Process(self.process.pid).children(recursive=True)

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0

    def post(self, route, body):
        self.wait_until(self.listens)
        with contextlib.closing(HTTPConnection(LOOPBACK, self.port, timeout=TIMEOUT)) as router:
            router.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
            response = router.getresponse()
            text = response.read().decode()
        assert response.status == 200, (text, self.log)
        return text

    def generate_on_the_shard(self, prompt, new_tokens):
        import grpc
        from text_generation_server.pb.generate_pb2_grpc import TextGenerationServiceStub

        self.wait_until(lambda: "Server started" in self.log)
        with grpc.insecure_channel(f"unix://{self.socket}") as channel:
            shard = TextGenerationServiceStub(channel)

            def call(name, request):
                return getattr(shard, name)(request, timeout=TIMEOUT)

            return real.generate(call, prompt, new_tokens)

    def stop(self):
        """The exit code after SIGTERM, and the processes that were left behind."""
        descendants = self.descendants()
        self.process.send_signal(signal.SIGTERM)
        code = self.process.wait(TIMEOUT)
        left = psutil.wait_procs(descendants, timeout=10)[1]
        for process in left:
            process.kill()
        return code, left


@contextlib.contextmanager
def started(*command, **environment):
    with tempfile.TemporaryDirectory() as scratch:  # pytest's paths are too long for a socket
        server = Server(command, Path(scratch), environment)
        try:
            yield server
        finally:
            server.stop()
