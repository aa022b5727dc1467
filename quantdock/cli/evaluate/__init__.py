"""``quantdock eval``."""

from __future__ import annotations

import json
import math
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from quantdock.cache import CACHE_BITS
from quantdock.checkpoint.store.files import locate
from quantdock.cli.parts.checks import find_model
from quantdock.cli.parts.commands import reading_flags
from quantdock.cli.parts.options import (
    AsJson,
    Revision,
    RunDtype,
    TrustRemoteCode,
    ZeroPoints,
    tokens_option,
)
from quantdock.errors import QuantdockError

if TYPE_CHECKING:
    from quantdock.cli.evaluate.scoring import Exam

CacheDtype = StrEnum("CacheDtype", list(CACHE_BITS))  # type: ignore[misc]

EXAMPLES = [
    "eval my-model --baseline my-run",
    "eval four-bit three-bit --baseline my-run --text test.jsonl --max-kl 0.1",
    "eval my-model --text reviews.csv --column body --json",
    "eval my-model --text test.jsonl --kv-cache-dtype rotorquant4 --window-length 4096",
]


def evaluate(
    models: Annotated[
        list[str],
        typer.Argument(
            help="Local folders, GGUF files or hub names.", metavar="MODEL...", show_default=False
        ),
    ],
    baseline: Annotated[
        str | None,
        typer.Option(help="The original, to measure KL divergence from.", metavar="MODEL"),
    ] = None,
    text: Annotated[
        list[str] | None,
        typer.Option(
            help="A file or folder of text, chats or tables, or hf:NAME[:CONFIG[:SPLIT]]. Repeat "
            "it for several. Without it, the prose, code and chat that come with quantdock.",
            metavar="SOURCE",
        ),
    ] = None,
    column: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The column that holds the text or chat, or PROMPT,ANSWER for a pair of columns.",
        ),
    ] = None,
    max_kl: Annotated[
        float | None,
        typer.Option(help="Fail if a model's KL divergence is over this.", metavar="NATS"),
    ] = None,
    kv_cache_dtype: Annotated[
        CacheDtype | None,
        typer.Option(
            help="Read this KV cache. The baseline is then the model itself, unless given.",
            case_sensitive=False,
        ),
    ] = None,
    windows: Annotated[
        int, typer.Option(min=1, help="The most windows to score.", metavar="N")
    ] = 32,
    window_length: Annotated[int, tokens_option("Of each window.", 2)] = 512,
    dtype: RunDtype = None,
    as_json: AsJson = False,
    revision: Revision = None,
    zero_points: ZeroPoints = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Judge models: their perplexity, and their KL divergence from a baseline."""
    from quantdock.quantize.data.standard import standard_texts
    from quantdock.quantize.data.text import TextSource

    cache = kv_cache_dtype and kv_cache_dtype.value
    if column is not None and not text:
        raise QuantdockError("--column names a column of --text: give that too")
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise QuantdockError(f"--max-kl is {max_kl}: give a number of nats, such as 0.1")
    if max_kl is not None and not (baseline or cache):
        raise QuantdockError("--max-kl needs --baseline, the model that these were made from")
    texts = {each: TextSource(each, column) for each in text} if text else standard_texts()
    folders = [(baseline, find_model(baseline))] if baseline else []
    folders += [(name, find_model(name, revision)) for name in models]
    for source in texts.values():
        source.check()

    from quantdock.checkpoint.read.overview import Sizes
    from quantdock.checkpoint.read.reader import Checkpoint
    from quantdock.cli.evaluate import verdict
    from quantdock.cli.evaluate.results import table
    from quantdock.cli.evaluate.scoring import Exam
    from quantdock.cli.parts.progress import progress_bars
    from quantdock.memory import size_text

    exam = Exam.of(folders, texts, windows, window_length, trust_remote_code)
    files = {name: Checkpoint(locate(name, revision), zero_points=zero_points) for name in models}
    original = Checkpoint(locate(baseline)) if baseline else None
    options = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    with progress_bars() as progress:
        results = exam.results(files, original, cache, progress, zero_points, **options)

    if as_json:
        each = [result.as_json() for result in results]
        extent = {"windows": len(exam.all_windows), "window_length": exam.length, "models": each}
        print(json.dumps((each[0] if len(each) == 1 else {}) | extent, indent=2))
    else:
        scored = ", ".join(exam.windows) if text else "the built-in text"
        print(_extent(exam, scored, results[0].figures["tokens"], cache))
        if original:
            size, own = size_text(Sizes.of(original).total_bytes), results[0].figures
            print(f"Baseline: {baseline}, {size}, perplexity {own['baseline_perplexity']:,.2f}")
        for_model = reading_flags(revision, zero_points, trust_remote_code)
        for_baseline = reading_flags(trust_remote_code=trust_remote_code)
        asked = verdict.Asked(baseline, cache, max_kl, for_model, for_baseline)
        lines = verdict.lines(results, files, asked)
        print("", *table(results), "", *lines, sep="\n", flush=True)
    if max_kl is not None and (over := [r for r in results if r.divergence.mean > max_kl]):
        figures = ", ".join(f"{result.name} has {result.divergence.mean:.4g}" for result in over)
        raise QuantdockError(f"KL divergence is over --max-kl {max_kl:g}: {figures}")


def _extent(exam: Exam, text: str, tokens: int, cache: str | None) -> str:
    count, intervals = len(exam.all_windows), "Ranges are 95% confidence intervals."
    windows = f"{count} windows of up to {exam.length} tokens"
    if count == 1:
        windows, intervals = f"1 window of {exam.length} tokens", "One window gives no interval."
    if any(window.counted is not None for window in exam.all_windows):
        windows += "; in chats, the assistant's turns"
    over = f" over a {cache} cache" if cache else ""
    return f"Scored {tokens:,} tokens of {text} ({windows}){over}.\n{intervals}"
