"""A real server on loopback, under the load of `vllm bench serve`."""

import json
import os
import re
import runpy
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from quantdock.bench.isolation import Isolated
from quantdock.bench.server import (
    ENVIRONMENT,
    TIMEOUT,
    VLLM,
    VLLM_MODULE,
    Server,
    api_key,
    failure,
    running,
)
from quantdock.checkpoint.formats import quantization_config
from quantdock.errors import QuantdockError, naming
from quantdock.fit.flags import serving_flags
from quantdock.fit.machine import Load, Machine
from quantdock.fit.source import DENSE, Source
from quantdock.fit.ways import Rounding, Way, fitting_ways

STOCK = "vLLM's"  # in place of our kernels' names
# A router with random weights would send every token to the same few experts.
_RANDOM_ROUTES = {"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"}


class Traffic(NamedTuple):
    users: Sequence[int]
    prompt: int  # tokens
    answer: int
    rounds: int  # requests of each user

    @property
    def load(self) -> Load:
        """Text that is decoded from random tokens comes back a few tokens longer."""
        return Load(max(self.users), self.prompt * 9 // 8 + 16 + self.answer)


def traffic_for(
    source: Source,
    machine: Machine,
    users: Sequence[int] | None,
    prompt: int | None,
    answer: int | None,
) -> Traffic:
    """What is not given is the device's usual."""
    usual = Traffic((1, 8), 1024, 256, 4) if machine.is_gpu else Traffic((1, 8), 64, 32, 2)
    prompt = prompt or min(usual.prompt, source.shape.longest_context // 2)
    return Traffic(sorted({*(users or usual.users)}), prompt, answer or usual.answer, usual.rounds)


def way_to_serve(source: Source, machine: Machine, load: Load, bits: int | None) -> Way:
    """The best with that width, and with the usual cache if there is room for it."""
    if load.context > source.shape.longest_context:
        raise QuantdockError(
            f"{source.name} takes {source.shape.longest_context:,} tokens, and this load needs "
            f"{load.context:,}: lower --prompt or --answer"
        )
    ways = [way for way in fitting_ways(source, machine, load) if way.rounding == Rounding(bits)]
    if not ways:
        raise QuantdockError(
            f"{source.name} does not fit here for {load.users} users: `quantdock plan` says what "
            "would, and --no-serving times the kernels alone"
        )
    return min(ways, key=lambda way: (way.parts.setup.cache_bits != DENSE, way.rank()))


def server_flags(source: Source, way: Way, is_stock: bool = False) -> list[str]:
    """A width that the model does not have yet is served with random weights."""
    flags = serving_flags(source, way)
    if is_stock and flags[0] == "--quantization":
        del flags[:2]
    if (bits := way.rounding.bits) is None:
        return flags
    is_rotated = way.rounding.method == "rotorquant"
    kind, more = ("rotorquant", {"rotation": "butterfly"}) if is_rotated else ("gptq", {})
    config = quantization_config(kind, bits, 128, sym=is_stock, desc_act=False, **more)
    overrides = json.dumps({"quantization_config": config})
    return [*flags, "--load-format", "dummy", "--hf-overrides", overrides]


def serving(model: str, flags: Sequence[str]) -> AbstractContextManager[Server]:
    routes = _RANDOM_ROUTES if "dummy" in flags else {}
    return running([*VLLM, "serve", model, *flags, "--served-model-name", model], model, routes)


def measure(
    model: str, tokenizer: Path, flags: Sequence[str], traffic: Traffic
) -> Iterator[dict[str, Any]]:
    """For each number of users."""
    trusting = [flag for flag in flags if flag == "--trust-remote-code"]
    with ExitStack() as stack:
        client = stack.enter_context(Isolated())
        client.begin(_bench_serve, "--help")  # it imports while the server starts
        server = stack.enter_context(serving(model, flags))
        client.result(TIMEOUT)
        for users in traffic.users:
            result = _send(client, server, users, traffic, f"--tokenizer={tokenizer}", *trusting)
            with server.open("/metrics") as response:
                metrics = response.read().decode()
            kernels = re.findall(r'^quantdock:kernel_layers\{.*kernel="([^"]+)"', metrics, re.M)
            yield {
                "kernels": "+".join(sorted(set(kernels))) or STOCK,
                "users": users,
                "tokens_per_second": result["output_throughput"],
                "each_user_tokens_per_second": 1e3 / result["median_tpot_ms"],
                "first_token_ms": result["median_ttft_ms"],
            }


def _send(
    client: Isolated, server: Server, users: int, traffic: Traffic, *flags: str
) -> dict[str, Any]:
    requests = users * traffic.rounds
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "base-url": server.url,
            "model": server.model,
            "dataset-name": "random",
            "random-input-len": traffic.prompt,
            "random-output-len": traffic.answer,
            "num-prompts": requests,
            "max-concurrency": users,
            "temperature": 0,
            "seed": users,  # or one load would find another's prompts in the prefix cache
            "result-filename": (saved := Path(scratch, "result.json")),
        }
        words = [*flags, *(f"--{name}={value}" for name, value in settings.items())]
        warm_up = [[1] * traffic.prompt] + [[1]] * (users - 1)
        try:
            server.post("/v1/completions", prompt=warm_up, max_tokens=4, ignore_eos=True)
        except OSError as error:
            raise failure(f"the first request failed with {error}", server.log) from error
        client.begin(_bench_serve, *words, "--ignore-eos", "--save-result", "--disable-tqdm")
        with naming("`vllm bench serve` failed"):
            client.result(TIMEOUT * traffic.rounds)
        result: dict[str, Any] = json.loads(saved.read_text())
    if result["total_output_tokens"] != requests * traffic.answer:
        raise failure(
            f"{result['completed']} of {requests} requests were answered whole", server.log
        )
    return result


def _bench_serve(*words: str) -> None:
    """As the command, but in a process that stays: importing vLLM takes longer than a load."""
    os.environ.update(ENVIRONMENT, no_proxy="127.0.0.1", OPENAI_API_KEY=api_key())
    sys.argv = ["vllm", "bench", "serve", *words]
    try:
        runpy.run_module(VLLM_MODULE, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
