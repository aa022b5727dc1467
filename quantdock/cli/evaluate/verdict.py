"""What the figures mean, which model is better, and what to try next."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from quantdock.cache import CACHE_BITS
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import recorded_meta
from quantdock.cli.evaluate.results import Result, loss_at
from quantdock.cli.parts.commands import argument, own_command
from quantdock.memory import size_text
from quantdock.modeling.evaluation import DIVERGENCE, LOSS

_MEANINGS = {
    "negligible": "Tasks are unlikely to show it.",
    "small": "That suits most uses; check the tasks that must be exact, such as code.",
    "clear": "Expect more mistakes, first in code, arithmetic and long answers.",
    "heavy": "Expect it to fail at much that the baseline can do.",
    "ruinous": "This model is destroyed, or is no copy of the baseline.",
}
_STEP = 1.2  # of size: about from three bits a weight to four
_UNEVEN = 1.5  # times the mean divergence, from which one text stands out


class Asked(NamedTuple):
    baseline: str | None  # None if each model is its own, or there is none
    cache: str | None
    limit: float | None
    model_flags: Sequence[str]  # with which to read the models,
    baseline_flags: Sequence[str]  # and the baseline


def lines(
    results: Sequence[Result], files: Mapping[str, Checkpoint], asked: Asked
) -> Iterator[str]:
    """The verdict and the advice are for the best of the models."""
    yield from _comparisons(results)
    if not (asked.baseline or asked.cache):
        yield "For a verdict, add --baseline with the original: perplexity alone can hide a loss."
        return
    best = _ranked(results)[0]
    yield from _meaning(best)
    if asked.limit is not None:
        yield from _within(results, asked.limit)
    if steps := list(_next_steps(best, files[best.name], asked)):
        yield "\n  ".join(["Try next:", *steps])


def _ranked(results: Sequence[Result]) -> list[Result]:
    """The best first: by KL divergence, or else by perplexity."""
    return sorted(results, key=lambda r: r.figures.get("kl_divergence", r.figures["perplexity"]))


def _comparisons(results: Sequence[Result]) -> Iterator[str]:
    for better, worse in pairwise(_ranked(results)):
        has_baseline = "kl_divergence" in better.figures
        excess, margin = worse.excess_over(better, DIVERGENCE if has_baseline else LOSS)
        if margin is None or excess <= margin:
            yield f"This text cannot tell {better.name} and {worse.name} apart."
            continue
        claim = "is closer to the baseline" if has_baseline else "predicts this text better"
        size = ", and no larger" if better.nbytes <= worse.nbytes else ""
        yield (
            f"{better.name} {claim} than {worse.name}, by {excess:.4f} ± {margin:.4f} nats a "
            f"token{size}."
        )


def _meaning(result: Result) -> Iterator[str]:
    divergence, word = max(0, result.divergence.mean), result.figures["verdict"]
    yield f"Verdict: {result.name} has a {word} loss. {_MEANINGS[word]}"
    yield (
        f"Its KL divergence means {math.expm1(min(divergence, 20)):,.1%} more perplexity on tokens "
        "that the baseline itself would write."
    )


def _within(results: Sequence[Result], limit: float) -> Iterator[str]:
    for result in results:
        bounds = result.divergence.positive_bounds()
        if bounds and bounds[0] <= limit < bounds[1]:
            yield f"{result.name} is too near --max-kl to be sure of on other text: score more."
    passed = [result for result in results if result.divergence.mean <= limit]
    if passed and len(results) > 1:
        yield f"The smallest within --max-kl is {min(passed, key=lambda r: r.nbytes).name}."


def _next_steps(result: Result, model: Checkpoint, asked: Asked) -> Iterator[str]:
    original, cache, divergence = asked.baseline, asked.cache, result.divergence.mean
    is_over = asked.limit is not None and divergence > asked.limit
    wants_better = is_over or loss_at(divergence) != "negligible"
    if cache and wants_better:
        wider = [name for name, bits in CACHE_BITS.items() if bits == CACHE_BITS[cache] + 1]
        yield f"A better cache: {f'--kv-cache-dtype {wider[0]}' if wider else 'the usual one'}"
    if not (original and model.layers):
        return
    meta = recorded_meta(model) or {}
    target = meta["recipe"].get("target") if isinstance(meta.get("recipe"), dict) else None

    has_trellis = bool(model.spec and model.spec.has_trellis)

    def quantize(size: float, trellis: bool = has_trellis) -> str:
        flags = ["--size", size_text(size).replace(" ", "").replace(",", "")]
        flags += ["--method", "rotorquant", "--codebook", "trellis"] if trellis else []
        flags += ["--target", str(target)] if target else []
        return own_command("quantize", original, *flags, *asked.baseline_flags, "-o", "NEW")

    if not wants_better:
        yield f"Smaller: {quantize(result.nbytes / _STEP)}"
        return
    if not (meta.get("distillation") or model.files.is_translated):
        flags = "--original", argument(original), *asked.model_flags, "-o", "NEW"
        yield f"Better in the same format, on a GPU: {own_command('distill', result.name, *flags)}"
    is_narrow = min(layer.bits for layer in model.layers.values()) <= 4
    if is_narrow and not (has_trellis or target):
        yield f"Better at this size, for quantdock only: {quantize(result.nbytes, trellis=True)}"
    yield f"Better and larger: {quantize(result.nbytes * _STEP)}"
    for part in result.by_text():
        if part.divergence.mean > _UNEVEN * divergence:
            yield f"It loses most on {part.name}: if that is your use, calibrate on such text"
