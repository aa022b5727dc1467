"""``quantdock bench``."""

from __future__ import annotations

import json
import re
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quantdock.cli.parts.checks import find_model
from quantdock.cli.parts.commands import argument, reading_flags, serve_command
from quantdock.cli.parts.options import AsJson, Model, Revision, TrustRemoteCode, tokens_option
from quantdock.errors import QuantdockError

if TYPE_CHECKING:
    from quantdock.bench.kernels import Timing
    from quantdock.fit.machine import Machine
    from quantdock.fit.source import Source

EXAMPLES = [
    "bench Qwen/Qwen3-8B --plot kernels.svg",
    "bench my-model --users 1 --users 64 --prompt 4096 -- --kv-cache-dtype rotorquant4",
]
_WIDTHS = 2, 3, 4, 8
_PLOTS = ".svg", ".png", ".pdf"
_REACHING_FLAGS = re.compile(r"--(host|port|uds|api.key|ssl.\w+|headless|grpc)\b")
_SERVING_ROW = (
    "{kernels:<14}{users:>6}{tokens_per_second:>11,.1f}{each_user_tokens_per_second:>11,.1f}"
    "{first_token_ms:>12,.0f} ms"
)


def bench(
    model: Model,
    flags: Annotated[
        list[str] | None,
        typer.Argument(help="For vllm serve.", metavar="[-- FLAGS]", show_default=False),
    ] = None,
    bits: Annotated[
        int | None,
        typer.Option(
            help="Try 2, 3, 4 or 8 on random weights; by default 4, or a packed model's own.",
            metavar="N",
        ),
    ] = None,
    users: Annotated[
        list[int] | None,
        typer.Option(help="Repeat it for several; 1 and 8 unless given.", metavar="N", min=1),
    ] = None,
    prompt: Annotated[int | None, tokens_option("By default 1024, or 64 on a CPU.", 1)] = None,
    answer: Annotated[int | None, tokens_option("By default 256, or 32 on a CPU.", 2)] = None,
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
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Measure this machine on a model's shapes: our kernels beside the stock ones, and a server."""
    from quantdock.fit.machine import describe
    from quantdock.fit.source import open_source

    plot = plot and plot.expanduser()
    _check(bits, plot, kernels, serving)
    _check_server_flags(flags or [])
    source, machine = open_source(model, revision, trust_remote_code), describe()
    if bits is not None and bits > source.bits - 1:
        raise QuantdockError(f"{model} has {source.bits:.1f} bits already: leave out --bits")
    bits = bits or (None if source.is_packed else 4)
    results: dict[str, Any] = {"model": model, "device": machine.name or "CPU"}
    say = partial(print, sep="\n", file=sys.stderr if as_json else sys.stdout, flush=True)

    from quantdock.bench import serving as served

    if serving:  # refuse what cannot be served before the kernels take their time
        from quantdock.cli.parts.loading import require_tokenizer

        traffic = served.traffic_for(source, machine, users, prompt, answer)
        way = served.way_to_serve(source, machine, traffic.load, bits)
        require_tokenizer(model, tokenizer := find_model(source.name, revision), trust_remote_code)
    if kernels:
        results["kernels"] = _time_kernels(source, machine, bits, plot, say)
    if serving:
        results["serving"], reading = [], reading_flags(revision, None, trust_remote_code)
        for is_stock in [False, True] if stock else [False]:
            words = [*served.server_flags(source, way, is_stock), *reading, *(flags or ())]
            say(
                f"\n$ {serve_command(source.name, *words)}",
                f"Each user sends {traffic.rounds} prompts of {traffic.prompt} tokens in turn, for "
                f"answers of {traffic.answer}.",
                f"{'kernels':<14}{'users':>6}{'tokens/s':>11}{'for each':>11}{'first token':>15}",
            )
            for row in served.measure(argument(source.name), tokenizer, words, traffic):
                say(_SERVING_ROW.format(**row))
                results["serving"].append(traffic._asdict() | row)
            if is_stock and row["kernels"] != served.STOCK:
                say("That is no comparison: here, vLLM leaves this model to quantdock's kernels.")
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
    if not kernels or plot.suffix.lower() not in _PLOTS or not plot.parent.is_dir():
        raise QuantdockError(
            f"--plot draws the kernels, into a file in an existing folder that ends in "
            f"{', '.join(_PLOTS)}: not {plot}"
        )
    if not find_spec("matplotlib"):
        raise QuantdockError("--plot needs Matplotlib: pip install matplotlib")


def _check_server_flags(flags: list[str]) -> None:
    if flags and not flags[0].startswith("-"):
        raise QuantdockError(
            f"{flags[0]} is no flag of `vllm serve`: give one model, and --users before each number"
        )
    for flag in flags:
        if found := _REACHING_FLAGS.match(flag):
            raise QuantdockError(f"bench reaches its own server, on loopback: drop {found[0]}")


def _time_kernels(
    source: Source, machine: Machine, bits: int | None, plot: Path | None, say: Callable[..., None]
) -> dict[str, Any]:
    from quantdock.bench.kernels import OURS, TOLERANCE, compare

    width = bits or min(_WIDTHS, key=lambda each: abs(each - source.bits))
    shapes = Counter((m.outputs, m.inputs) for b in source.shape.blocks for m in b.matrices)
    experts = ", experts apart," if source.shape.experts else ""
    title = f"{source.name}'s linear layers{experts} on {machine.name or 'CPU'}"
    say(f"{title}: milliseconds, with random weights")
    found = compare(shapes, width, machine.is_gpu)
    timed = {name: each for name, each in found.items() if not isinstance(each, str)}
    say(*_kernel_table(timed), *(f"{n} does not run: {found[n]}" for n in found if n not in timed))
    if OURS not in timed or timed[OURS].error > TOLERANCE:
        raise QuantdockError("our kernel fails here: report it, with `quantdock doctor`")
    if plot:
        _draw(timed, title, plot)
    return found | {name: each._asdict() for name, each in timed.items()}


def _kernel_table(timed: dict[str, Timing]) -> list[str]:
    from quantdock.bench.kernels import OURS, TOLERANCE

    batches = next((each.milliseconds for each in timed.values()), {})
    lines = [f"{'tokens':<28}" + "".join(f"{tokens:>10}" for tokens in batches) + "     error"]
    for name, (bits, times, error) in timed.items():
        cells = "".join(f"{time:>10,.2f}" for time in times.values())
        mark = " WRONG" if error > TOLERANCE else ""
        lines.append(f"{f'{name}, {bits} bits':<28}{cells}{error:>10.0e}{mark}")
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
