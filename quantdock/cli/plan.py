"""``quantdock plan``."""

from __future__ import annotations

import json
import math
import re
import shlex
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quantdock.cli.parts.options import AsJson, Model, Revision
from quantdock.cli.parts.serving import serve_command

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
        str | None,
        typer.Option(help="Each user's prompt and answer; 8k unless given.", metavar="TOKENS"),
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
) -> None:
    """Find the best ways to fit a model in memory, without downloading its weights."""
    from quantdock.fit.machine import describe, load_for, tokens_in
    from quantdock.fit.source import open_source
    from quantdock.fit.ways import GOOD_BITS, best_ways, fitting_ways, what_would_fit

    tokens = None if context is None else tokens_in(context)
    machine = describe(memory, cpu, bandwidth, host_memory)
    source = open_source(model, revision)
    load = load_for(source.shape, users, tokens)
    ways = [
        _figures(source, way) | {"commands": _commands(source, way, revision)}
        for way in best_ways(source, machine, load)
    ]
    would_fit = {
        bits: what_would_fit(source, machine, load, bits)
        for bits in (GOOD_BITS, 2)
        if not any(fitting_ways(source, machine, load, bits))
    }
    if as_json:
        setting = {"model": model, "weights": source.shape.weights, "machine": vars(machine)}
        answer = setting | load._asdict() | {"ways": ways, "would_fit": would_fit}
        print(json.dumps(answer, indent=2))
    else:
        print(_heading(source, machine, load))
        for number, way in enumerate(ways, 1):
            print(f"\n{number}.", "\n   ".join(_lines(way, machine, load)))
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


def _commands(source: Source, way: Way, revision: str | None) -> list[str]:
    from quantdock.fit.flags import serving_flags

    at, serving = ["--revision", revision] if revision else [], serving_flags(source, way)
    if (bits := way.rounding.bits) is None:
        return [serve_command(source.name, *at, *serving)]
    name = re.sub(r"(?i)\.gguf$|[^\w.-].*", "", source.name.rstrip("/").rpartition("/")[2])
    output = f"{name.strip('.-') or 'model'}-{bits}bit"
    flags = [*at, "--method", way.rounding.method, "--bits", str(bits)]
    if tables := way.rounding.table_bits:
        flags += ["--head-bits", str(tables), "--embedding-bits", str(tables)]
    quantize = ["quantdock", "quantize", source.name, *flags, "--output", output]
    return [shlex.join(quantize), serve_command(output, *serving)]


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{2 if size < 1e9 else 1}f}"


def _heading(source: Source, machine: Machine, load: Load) -> str:
    kind = machine.name or ("GPU" if machine.is_gpu else "CPU")
    return (
        f"{source.name}: {source.shape.weights / 1e9:,.3g} billion weights, for {load.users} x "
        f"{load.context:,} tokens, on {machine.count} x {kind} with {_gigabytes(machine.memory)} GB"
    )


def _lines(way: dict[str, Any], machine: Machine, load: Load) -> list[str]:
    bits, ranks = way["weight_bits"], way["tensor_parallel"] * way["pipeline_parallel"]
    is_new = way["needs_quantizing"]
    choices = {
        f"{bits}-bit weights" if is_new else f"The weights as they are ({bits:g} bits)": True,
        f"{way['head_and_embedding_bits']}-bit head and embedding": way["head_and_embedding_bits"],
        f"{way['cache_bits']}-bit cache": True,
        "experts in host memory": way["host_memory"],
        f"{ranks} GPU{'s' * (ranks > 1)}": machine.count > 1,
    }
    parts = ", ".join(f"{part} {_gigabytes(size)}" for part, size in way["memory"].items())
    host = f"; {_gigabytes(way['host_memory'])} GB of the host's" * bool(way["host_memory"])
    each, alone = (f"{float(f'{r:.2g}'):,g}" for r in way["estimated_tokens_per_second"].values())
    full = "for each user at full context" if load.users > 1 else "at full context"
    lines = [
        ", ".join(choice for choice, applies in choices.items() if applies),
        f"memory:  {_gigabytes(way['total_memory'])} GB{' each' * (ranks > 1)} ({parts}){host}",
        f"speed:   an estimated {each} tokens/s {full}, and {alone} for one short request",
    ]
    if (narrowest := min(bits if is_new else 16, way["cache_bits"])) < 4:
        loss = "much" if narrowest == 2 else "some"
        lines.append(f"quality: {narrowest} bits lose {loss}; measure it with `quantdock eval`")
    return lines + [f"$ {command}" for command in way["commands"]]


def _caveats(source: Source, machine: Machine) -> str:
    assumed = "" if machine.is_bandwidth_known else " (assumed: give --bandwidth)"
    return (
        f"Speeds follow from a bandwidth of {machine.bandwidth / 1e9:,.0f} GB/s{assumed}. "
        "`quantdock bench` measures them."
    ) + "\nOnly the text model is counted and served." * source.has_towers


def _remedies(would_fit: dict[str, int | None]) -> str:
    users, context, memory, gpus, host = would_fit.values()
    changes = [
        users and f"--users {users}",
        context and f"--context {context}",
        memory and f"{math.ceil(memory / 1e8) / 10:,} GB on each device",
        gpus and f"{gpus} such GPUs",
        host and f"--host-memory {math.ceil(host / 1e9)}GB",
    ]
    return (
        ", or ".join(change for change in changes if change)
        or "more of both its own and the host's memory"
    )
