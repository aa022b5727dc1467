"""``quantdock eval``."""

import contextlib
import json
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from quantdock.cache import CACHE_BITS
from quantdock.checkpoint.store.files import locate
from quantdock.cli.parts.checks import find_model
from quantdock.cli.parts.options import (
    AsJson,
    Model,
    Revision,
    RunDtype,
    TrustRemoteCode,
    ZeroPoints,
)
from quantdock.errors import QuantdockError

CacheDtype = StrEnum("CacheDtype", list(CACHE_BITS))  # type: ignore[misc]

EXAMPLES = [
    "eval my-model --baseline my-run --text test.jsonl",
    "eval my-model --text reviews.csv --column body --json",
    "eval my-model --text test.jsonl --kv-cache-dtype rotorquant4 --window-length 4096",
]


def evaluate(
    model: Model,
    text: Annotated[
        str,
        typer.Option(
            help="A file or folder of text, chats or tables, or hf:NAME[:CONFIG[:SPLIT]].",
            metavar="SOURCE",
            show_default=False,
        ),
    ],
    column: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The column that holds the text or chat, or PROMPT,ANSWER for a pair of columns.",
        ),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(help="A model to measure KL divergence from.", metavar="MODEL")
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
    window_length: Annotated[
        int, typer.Option(min=2, help="Tokens in each window.", metavar="N")
    ] = 512,
    dtype: RunDtype = None,
    as_json: AsJson = False,
    revision: Revision = None,
    zero_points: ZeroPoints = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Measure perplexity on a text or on a chat's answers, and KL divergence from a baseline."""
    from quantdock.quantize.data.text import TextSource

    source = TextSource(text, column)
    folder, baseline_folder = find_model(model, revision), baseline and find_model(baseline)
    source.check()

    import torch

    from quantdock.checkpoint.read.skeleton import empty_model
    from quantdock.cli.parts.progress import progress_bars
    from quantdock.modeling import evaluation as scoring
    from quantdock.modeling import load_model
    from quantdock.quantize.data.scored_text import scored_windows

    config = empty_model(folder, trust_remote_code).config.get_text_config()
    tokenizer = scoring.load_tokenizer(folder, trust_remote_code)
    if baseline_folder:
        empty_model(baseline_folder, trust_remote_code)
        other = scoring.load_tokenizer(baseline_folder, trust_remote_code)
        if None not in (tokenizer, other) and tokenizer.get_vocab() != other.get_vocab():
            raise QuantdockError(
                f"{model} and {baseline} have different tokenizers: "
                "compare a model with the one it was made from"
            )
        tokenizer = other if tokenizer is None else tokenizer
    if tokenizer is None:
        raise QuantdockError(f"{model} has no tokenizer files: copy them from the base model")

    def load(path: Path, **options: Any) -> Any:
        on_gpu = torch.cuda.is_available()
        return load_model(
            path,
            dtype=dtype.value if dtype else "auto" if on_gpu else "float32",
            device_map="auto" if on_gpu else None,
            # A CPU's fastest kernel rounds the activations, which is no fault of the checkpoint's.
            dequantize=not on_gpu,
            trust_remote_code=trust_remote_code,
            **options,
        )

    length = min(window_length, getattr(config, "max_position_embeddings", window_length))
    tokens = scored_windows(source, tokenizer, windows, length)
    scoring.check_vocabulary(torch.cat([each.tokens for each in tokens]), config.vocab_size, model)
    scored = load(locate(model, revision), zero_points=zero_points)
    original = scoring.logits_of(load(locate(baseline))) if baseline else None
    cache: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if kv_cache_dtype:
        from quantdock.modeling.cache import LowBitCache

        cache = LowBitCache(scored, tokenizer, CACHE_BITS[kv_cache_dtype])
        original = original or scoring.logits_of(scored)
    with progress_bars() as progress:
        bar = progress.add_task("Scoring", total=len(tokens))

        def logits(window: torch.Tensor) -> torch.Tensor:
            with cache:
                result = scoring.logits_of(scored)(window)
            progress.advance(bar)
            return result

        quality = scoring.measure(tokens, logits, original)

    length = max(len(each.tokens) for each in tokens)
    if as_json:
        figures = {key: value for key, value in asdict(quality).items() if value is not None}
        print(json.dumps(figures | {"windows": len(tokens), "window_length": length}, indent=2))
        return
    extent = f"{len(tokens)} windows of {length} tokens"
    if any(each.counted is not None for each in tokens):
        extent = f"{quality.tokens:,} of the assistant's tokens, in {len(tokens)} windows"
    print(f"Perplexity: {quality.perplexity:.3f} ({extent})")
    print(f"Loss on the worst 1% of tokens: {quality.worst_percent_loss:.2f} nats")
    if original:
        print(f"Baseline perplexity: {quality.baseline_perplexity:.3f}")
        print(f"KL divergence from the baseline: {quality.kl_divergence:.4f} nats a token")
        print(f"KL divergence on the worst 1% of tokens: {quality.worst_percent_kl:.4f}")
        print(f"Same likeliest token: {quality.top1_agreement:.1%}")
