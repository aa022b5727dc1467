"""``quantdock bench``."""

from __future__ import annotations

import json
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quantdock.cli.parts.options import AsJson, Model, Revision
from quantdock.cli.parts.serving import serve_command
from quantdock.errors import QuantdockError

if TYPE_CHECKING:
    from quantdock.bench.kernels import Timing

EXAMPLES = [
    "bench Qwen/Qwen3-8B --plot kernels.svg",
    "bench my-model --users 1 --users 64 --prompt 4096 -- --kv-cache-dtype rotorquant4",
]
_WIDTHS = 2, 3, 4, 8
_PLOTS = ".svg", ".png", ".pdf"


def _count(meaning: str, metavar: str, least: int = 1) -> Any:
    return typer.Option(help=meaning, metavar=metavar, min=least)


def bench(
    model: Model,
    flags: Annotated[
        list[str] | None,
        typer.Argument(help="For vllm serve.", metavar="[-- FLAGS]", show_default=False),
    ] = None,
    bits: Annotated[
        int | None,
        _count("Try 2, 3, 4 or 8 on random weights; by default 4, or a packed model's own.", "N"),
    ] = None,
    users: Annotated[
        list[int] | None, _count("Repeat it for several; 1 and 8 unless given.", "N")
    ] = None,
    prompt: Annotated[int | None, _count("By default 1024, or 64 on a CPU.", "TOKENS")] = None,
    answer: Annotated[int | None, _count("By default 256, or 32 on a CPU.", "TOKENS", 2)] = None,
    stock: Annotated[
        bool, typer.Option("--stock", help="Serve it again on the kernels that vLLM chooses.")
    ] = False,
    kernels: Annotated[bool, typer.Option(help="Time the kernels.")] = True,
    serving: Annotated[bool, typer.Option(help="Time a server.")] = True,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the kernels' speeds: SVG, PNG or PDF.", metavar="FILE")
    ] = None,
    as_json: AsJson = False,
    revision: Revision = None,
) -> None:
    """Measure this machine on a model's shapes: our kernels beside the stock ones, and a server."""
    from quantdock.fit.machine import describe
    from quantdock.fit.source import open_source

    _check(bits, plot, kernels, serving)
    source, machine = open_source(model, revision), describe(None, False, None, None)
    if bits is not None and bits > source.bits - 1:
        raise QuantdockError(f"{model} has {source.bits:.1f} bits already: leave out --bits")
    bits = bits or (None if source.is_packed else 4)
    results: dict[str, Any] = {"model": model, "device": machine.name or "CPU"}

    def say(*lines: str) -> None:
        print(*lines, sep="\n", file=sys.stderr if as_json else sys.stdout, flush=True)

    from quantdock.bench import serving as served
    from quantdock.bench.kernels import OURS, TOLERANCE, compare

    usual = (1024, 256, 4) if machine.is_gpu else (64, 32, 2)
    prompt = prompt or min(usual[0], source.shape.longest_context // 2)
    traffic = served.Traffic(sorted({*(users or (1, 8))}), prompt, answer or usual[1], usual[2])
    if serving:
        way = served.way_to_serve(source, machine, traffic.load, bits)
    if kernels:
        width = bits or min(_WIDTHS, key=lambda each: abs(each - source.bits))
        shapes = Counter((m.outputs, m.inputs) for b in source.shape.blocks for m in b.matrices)
        experts = ", experts apart," * bool(source.shape.experts)
        title = f"{model}'s linear layers{experts} on {results['device']}"
        say(f"{title}: milliseconds, with random weights")
        found = compare(shapes, width, machine.is_gpu)
        timed = {name: each for name, each in found.items() if not isinstance(each, str)}
        say(
            *_kernel_table(timed),
            *(f"{n} does not run: {found[n]}" for n in found if n not in timed),
        )
        if OURS not in timed or timed[OURS].error > TOLERANCE:
            raise QuantdockError("our kernel fails here: report it, with `quantdock doctor`")
        results["kernels"] = {n: timed[n]._asdict() if n in timed else found[n] for n in found}
        if plot:
            _draw(timed, title, plot)
    for is_stock in (False, True)[: serving * (1 + stock)]:
        words = [*served.server_flags(source, way, revision, is_stock), *(flags or ())]
        say(
            f"\n$ {serve_command(model, *words)}",
            f"Each user sends {traffic.rounds} prompts of {traffic.prompt} tokens in turn, for "
            f"answers of {traffic.answer}.",
            f"{'kernels':<14}{'users':>6}{'tokens/s':>11}{'for each':>11}{'first token':>15}",
        )
        for row in served.measure(model, revision, words, traffic):
            say("{:<14}{:>6}{:>11,.1f}{:>11,.1f}{:>12,.0f} ms".format(*row.values()))
            results.setdefault("serving", []).append(traffic._asdict() | row)
    if as_json:
        print(json.dumps(results, indent=2))


def _check(bits: int | None, plot: Path | None, kernels: bool, serving: bool) -> None:
    if bits not in (None, *_WIDTHS):
        raise QuantdockError(f"--bits is {bits}: give 2, 3, 4 or 8")
    if not (kernels or serving):
        raise QuantdockError("--no-kernels and --no-serving leave nothing to measure")
    if serving and not find_spec("vllm"):
        raise QuantdockError("vLLM is not installed: install it, or pass --no-serving")
    if plot is None:
        return
    if not kernels or plot.suffix not in _PLOTS or not plot.parent.is_dir():
        raise QuantdockError(
            f"--plot draws the kernels, into a file in an existing folder that ends in "
            f"{', '.join(_PLOTS)}: not {plot}"
        )
    if not find_spec("matplotlib"):
        raise QuantdockError("--plot needs Matplotlib: pip install matplotlib")


def _kernel_table(timed: dict[str, Timing]) -> list[str]:
    from quantdock.bench.kernels import OURS, TOLERANCE

    batches = next((each.milliseconds for each in timed.values()), {})
    lines = [f"{'tokens':<28}" + "".join(f"{tokens:>10}" for tokens in batches) + "     error"]
    for name, (bits, times, error) in timed.items():
        cells = "".join(f"{time:>10,.2f}" for time in times.values())
        lines.append(
            f"{f'{name}, {bits} bits':<28}{cells}{error:>10.0e}" + " WRONG" * (error > TOLERANCE)
        )
    peers = [each for name, each in timed.items() if name != OURS and each.error <= TOLERANCE]
    if OURS in timed and peers:
        best = (
            min(p.milliseconds[n] for p in peers) / timed[OURS].milliseconds[n] for n in batches
        )
        lines.append(f"{'our speed over the best':<28}" + "".join(f"{r:>9.2f}x" for r in best))
    return lines


def _draw(timed: dict[str, Timing], title: str, output: Path) -> None:
    from quantdock.bench.kernels import TOLERANCE
    from quantdock.bench.plot import draw

    right = {(n, t.bits): t.milliseconds for n, t in timed.items() if t.error <= TOLERANCE}
    base = max(right, key=lambda key: key[1])
    draw({key: t for key, t in right.items() if key != base}, (base[0], right[base]), title, output)
