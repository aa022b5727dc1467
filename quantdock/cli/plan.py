"""``quantdock plan``."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quantdock.cli.parts.commands import own_command, reading_flags, serve_command
from quantdock.cli.parts.options import AsJson, Model, Revision, TrustRemoteCode, tokens_option

if TYPE_CHECKING:
    from quantdock.fit.machine import Load, Machine
    from quantdock.fit.source import Source
    from quantdock.fit.ways import Way

EXAMPLES = [
    "plan Qwen/Qwen3-32B --memory 24GB --context 32k --users 8",
    "plan openai/gpt-oss-120b --memory 2x24GB --host-memory 128GB",
    "plan ORG/REPO:Q4_K_M --cpu --memory 32GB",
]


def plan(
    model: Model,
    memory: Annotated[
        str | None,
        typer.Option(
            help="Of a GPU, such as 24GB, or of several: 2x24GB. By default, what is free here.",
            metavar="SIZE",
        ),
    ] = None,
    context: Annotated[
        int | None, tokens_option("Each user's prompt and answer; 8k unless given.", 2)
    ] = None,
    users: Annotated[
        int, typer.Option(help="Requests at once.", metavar="N", min=1, max=1 << 16)
    ] = 1,
    cpu: Annotated[bool, typer.Option("--cpu", help="Serve on a CPU, with that memory.")] = False,
    bandwidth: Annotated[
        str | None, typer.Option(help="Of that memory, such as 1008GB/s.", metavar="SPEED")
    ] = None,
    host_memory: Annotated[
        str | None, typer.Option(help="Beside the GPUs, for experts.", metavar="SIZE")
    ] = None,
    as_json: AsJson = False,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Find the best ways to fit a model in memory, without downloading its weights."""
    from quantdock.fit.machine import describe, load_for
    from quantdock.fit.source import open_source
    from quantdock.fit.ways import GOOD_BITS, best_ways, fitting_ways, what_would_fit

    machine = describe(memory, cpu, bandwidth, host_memory)
    source = open_source(model, revision, trust_remote_code)
    load = load_for(source.shape, users, context)
    ways = [
        (way, _commands(source, way, revision, trust_remote_code))
        for way in best_ways(source, machine, load)
    ]
    would_fit = {
        bits: what_would_fit(source, machine, load, bits)
        for bits in (GOOD_BITS, 2)
        if not any(fitting_ways(source, machine, load, bits))
    }
    if as_json:
        setting = {"model": model, "weights": source.shape.weights, "machine": vars(machine)}
        found = [_figures(source, way) | {"commands": commands} for way, commands in ways]
        answer = setting | load._asdict() | {"ways": found, "would_fit": would_fit}
        print(json.dumps(answer, indent=2))
    else:
        print(_heading(source, machine, load))
        for number, (way, commands) in enumerate(ways, 1):
            lines = _lines(source, way) + [f"$ {command}" for command in commands]
            print(f"\n{number}.", "\n   ".join(lines))
        print(f"\n{_caveats(source, machine) if ways else 'Nothing fits.'}")
        for bits, changes in would_fit.items():
            print(f"At {bits} bits it would fit with {_remedies(changes)}.")
    raise typer.Exit(0 if ways else 1)


def _figures(source: Source, way: Way) -> dict[str, Any]:
    setup = way.parts.setup
    return {
        "weight_bits": way.rounding.bits or round(source.bits, 1),
        "needs_quantizing": way.rounding.bits is not None,
        "head_and_embedding_bits": way.rounding.table_bits,
        "cache_bits": setup.cache_bits,
        "tensor_parallel": setup.tensor_ranks,
        "pipeline_parallel": setup.stages,
        "memory": {part: round(size) for part, size in way.memory.items() if size},
        "total_memory": round(sum(way.memory.values())),
        "host_memory": round(way.host_memory),
        "estimated_tokens_per_second": {"each_user": way.rate, "alone": way.rate_alone},
    }


def _commands(source: Source, way: Way, revision: str | None, trusted: bool) -> list[str]:
    from quantdock.fit.flags import serving_flags

    at, serving = reading_flags(revision, trust_remote_code=trusted), serving_flags(source, way)
    if (bits := way.rounding.bits) is None:
        return [serve_command(source.name, *at, *serving)]
    name = re.sub(r"(?i)\.gguf$|[^\w.-].*", "", source.name.rstrip("/").rpartition("/")[2])
    output = f"{name.strip('.-') or 'model'}-{bits}bit"
    flags = [*at, "--method", way.rounding.method, "--bits", str(bits)]
    if tables := way.rounding.table_bits:
        flags += ["--head-bits", str(tables), "--embedding-bits", str(tables)]
    return [
        own_command("quantize", source.name, *flags, "--output", output),
        serve_command(output, *reading_flags(trust_remote_code=trusted), *serving),
    ]


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{2 if size < 1e9 else 1}f}"


def _heading(source: Source, machine: Machine, load: Load) -> str:
    kind = machine.name or ("GPU" if machine.is_gpu else "CPU")
    return (
        f"{source.name}: {source.shape.weights / 1e9:,.3g} billion weights, for {load.users} x "
        f"{load.context:,} tokens, on {machine.count} x {kind} with {_gigabytes(machine.memory)} GB"
    )


def _lines(source: Source, way: Way) -> list[str]:
    bits, tables, cache_bits = (
        way.rounding.bits,
        way.rounding.table_bits,
        way.parts.setup.cache_bits,
    )
    as_they_are = f"The weights as they are ({round(source.bits, 1):g} bits)"
    choices = [f"{bits}-bit weights" if bits else as_they_are]
    if tables:
        choices.append(f"{tables}-bit head and embedding")
    choices.append(f"{cache_bits}-bit cache")
    total = f"{_gigabytes(sum(way.memory.values()))} GB{' each' if way.ranks > 1 else ''}"
    parts = ", ".join(f"{part} {_gigabytes(size)}" for part, size in way.memory.items() if size)
    memory = f"memory:  {total} ({parts})"
    if way.host_memory:
        choices.append("experts in host memory")
        memory += f"; {_gigabytes(way.host_memory)} GB of the host's"
    if way.parts.machine.count > 1:
        choices.append(f"{way.ranks} GPUs" if way.ranks > 1 else "1 GPU")
    full = "for each user at full context" if way.parts.load.users > 1 else "at full context"
    lines = [
        ", ".join(choices),
        memory,
        f"speed:   an estimated {_two_digits(way.rate)} tokens/s {full}, and "
        f"{_two_digits(way.rate_alone)} for one short request",
    ]
    if (narrowest := min(bits or cache_bits, cache_bits)) < 4:
        loss = "much" if narrowest == 2 else "some"
        lines.append(f"quality: {narrowest} bits lose {loss}; measure it with `quantdock eval`")
    return lines


def _two_digits(number: float) -> str:
    return f"{float(f'{number:.2g}'):,g}"


def _caveats(source: Source, machine: Machine) -> str:
    assumed = "" if machine.is_bandwidth_known else " (assumed: give --bandwidth)"
    towers = "\nOnly the text model is counted and served." if source.has_towers else ""
    return (
        f"Speeds follow from a bandwidth of {machine.bandwidth / 1e9:,.0f} GB/s{assumed}. "
        f"`quantdock bench` measures them.{towers}"
    )


def _remedies(changes: dict[str, int | None]) -> str:
    wordings: dict[str, Callable[[int], str]] = {
        "users": lambda count: f"--users {count}",
        "context": lambda tokens: f"--context {tokens}",
        "memory": lambda size: f"{math.ceil(size / 1e8) / 10:,} GB on each device",
        "gpus": lambda count: f"{count} such GPUs",
        "host_memory": lambda size: f"--host-memory {math.ceil(size / 1e9)}GB",
    }
    found = [wordings[key](value) for key, value in changes.items() if value]
    return ", or ".join(found) or "more of both its own and the host's memory"
