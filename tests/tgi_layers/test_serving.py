"""SmolLM2-135M in real TGI processes, over the shard's socket. Only the router is left out."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import torch

from quantdock.checkpoint.files import locate
from tests.models import SMOL, dequantized_model, quantize_folder
from tests.tgi_layers import real
from tests.tgi_layers.layers import edit_config

pytestmark = [pytest.mark.engine, real.needs_server]

PROMPT = (
    "Paris has been the capital of France for most of the last thousand years. The city lies on "
    "the Seine, and millions of people visit its museums every year. The best known of them is"
)
TIMEOUT = 900  # seconds
# TGI sizes its CPU cache from the free memory, and has no setting for it.
SMALL_MEMORY = f"""
import psutil
measure = psutil.virtual_memory
psutil.virtual_memory = lambda: measure()._replace(available={real.CACHE_BYTES})
"""
QUIET_LAUNCHER = ["--hostname", "127.0.0.1", "--master-addr", "127.0.0.1", "--usage-stats", "off"]


class Server:
    def __init__(self, command, scratch, environment):
        self.socket, self.log_path = scratch / "shard-0", scratch / "log"
        (scratch / "sitecustomize.py").write_text(SMALL_MEMORY)
        (scratch / "text-generation-router").write_text("#!/bin/sh\nexec sleep 3600\n")
        (scratch / "text-generation-router").chmod(0o755)
        if command[0] == "text-generation-server":
            flags = ["--uds-path", scratch / "shard"]
        else:
            flags = ["--shard-uds-path", scratch / "shard", "--enable-prefill-logprobs"]
            flags += QUIET_LAUNCHER
        own = {"PATH": f"{scratch}:{os.environ['PATH']}", "PYTHONPATH": str(scratch)}
        if not torch.cuda.is_available():
            own |= {"CUDA_GRAPHS": "0", "QUANTDOCK_KERNEL": "cpu-exact"}
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *flags], stdout=log, stderr=log, env=os.environ | own | environment
            )

    @property
    def log(self):
        return self.log_path.read_text()

    def generate(self):
        import grpc
        from text_generation_server.pb.generate_pb2_grpc import TextGenerationServiceStub

        deadline = time.monotonic() + TIMEOUT
        while "Server started" not in self.log:
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.2)
        with grpc.insecure_channel(f"unix://{self.socket}") as channel:
            shard = TextGenerationServiceStub(channel)
            return real.generate(
                lambda name, request: getattr(shard, name)(request, timeout=TIMEOUT), PROMPT, 16
            )

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(TIMEOUT)


@contextlib.contextmanager
def started(*command, **environment):
    with tempfile.TemporaryDirectory() as scratch:  # pytest's paths are too long for a socket
        server = Server(command, Path(scratch), environment)
        try:
            yield server
        finally:
            server.stop()


def smol(scratch, target, bits):
    return quantize_folder(locate(SMOL), scratch / target, target, bits, group_size=64)


def check(server, folder, *logged):
    generation = server.generate()
    error = generation.error(dequantized_model(folder))
    print(f"{folder.name}: mean error {error:.4f}, {generation.text!r}")
    assert error < 0.05
    assert all(words in server.log for words in logged), server.log
    assert server.stop() == 0


@real.needs_launcher
@pytest.mark.parametrize(
    ("method", "target", "bits"),
    [("omniquant", "gptq", 3), ("rotorquant", "rotorquant", 4), ("awq-ipex", "awq", 4)],
)
def test_each_method_through_the_wrapper(method, target, bits, tmp_path):
    folder = smol(tmp_path, target, bits)
    flags = ["--model-id", folder, "--quantize", method, "--dtype", "float16"]
    with started("quantdock-tgi", *flags) as server:
        check(server, folder, f"{bits}-bit", f"(--quantize {method})", "quantdock: kernel")


@real.needs_launcher
@pytest.mark.parametrize(
    ("target", "reason"),
    [("gptq", "has no fast kernel for 3-bit"), ("rotorquant", "does not know the method")],
)
def test_the_stock_launcher_serves_what_tgi_would_refuse(target, reason, tmp_path):
    folder = smol(tmp_path, target, 3)
    with started("text-generation-launcher", "--model-id", folder, "--dtype", "float16") as server:
        check(server, folder, f"TGI {reason}")


def test_an_attention_that_would_drop_the_soft_cap_is_refused_before_loading(tmp_path):
    # Without a head size, "paged" would be the launcher's own choice, which the plan replaces.
    (tmp_path / "config.json").write_text('{"model_type": "gemma2", "head_dim": 256}')
    with started("text-generation-server", "serve", tmp_path, ATTENTION="paged") as server:
        assert server.process.wait(TIMEOUT) == 1
        assert "quantdock: attention backend paged does not apply the soft cap" in server.log


def test_the_shard_takes_our_methods_directly(tmp_path):
    folder = smol(tmp_path, "gptq", 4)
    edit_config(folder, quantization={"quant_method": "omniquant"})
    command = ["serve", folder, "--quantize", "omniquant", "--dtype", "float16"]
    with started("text-generation-server", *command, REQUEST_LOGPROBS="1") as server:
        check(server, folder, "(--quantize omniquant)")


@real.needs_launcher
def test_a_truncated_shard_stops_the_launcher_with_its_name(tmp_path):
    weights = smol(tmp_path, "rotorquant", 4) / "model.safetensors"
    os.truncate(weights, weights.stat().st_size // 2)
    with started("text-generation-launcher", "--model-id", weights.parent) as server:
        assert server.process.wait(TIMEOUT) == 1
        assert f"quantdock: {weights} is truncated" in server.log
