"""Runs several models over the same windows, with one of them and the baseline in memory."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress

from quantdock.cache import CACHE_BITS
from quantdock.checkpoint.read.overview import Sizes
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.read.skeleton import empty_model
from quantdock.cli.evaluate.results import Result
from quantdock.cli.parts.loading import load_to_run
from quantdock.errors import QuantdockError, naming
from quantdock.modeling.evaluation import (
    Logits,
    Window,
    check_vocabulary,
    load_tokenizer,
    logits_of,
    score,
)
from quantdock.quantize.data.scored_text import scored_windows
from quantdock.quantize.data.text import TextSource


@dataclass(frozen=True)
class Exam:
    tokenizer: Any
    windows: dict[str, list[Window]]  # by text

    @classmethod
    def of(
        cls,
        folders: Sequence[tuple[str, Path]],
        texts: Mapping[str, TextSource],
        count: int,
        length: int,
        trust_remote_code: bool,
    ) -> "Exam":
        """Needs no weights. The first model's chat template writes the chats for all of them."""
        configs = [empty_model(f, trust_remote_code).config.get_text_config() for _, f in folders]
        tokenizer = _common_tokenizer(folders, trust_remote_code)
        length = min(length, *(getattr(c, "max_position_embeddings", length) for c in configs))
        cut = [
            [(name, window) for window in scored_windows(source, tokenizer, count, length)]
            for name, source in texts.items()
        ]
        windows: dict[str, list[Window]] = {}
        in_turn = filter(None, (each for turn in zip_longest(*cut) for each in turn))
        for name, window in islice(in_turn, count):
            windows.setdefault(name, []).append(window)
        exam = cls(tokenizer, windows)
        tokens = torch.cat([window.tokens for window in exam.all_windows])
        for (name, _), config in zip(folders, configs, strict=True):
            check_vocabulary(tokens, config.vocab_size, name)
        return exam

    @property
    def all_windows(self) -> list[Window]:
        return [window for windows in self.windows.values() for window in windows]

    @property
    def length(self) -> int:
        return max(len(window.tokens) for window in self.all_windows)

    def results(
        self,
        models: Mapping[str, Checkpoint],
        baseline: Checkpoint | None,
        cache: str | None,
        progress: Progress,
        zero_points: str | None,
        **options: Any,
    ) -> list[Result]:
        """With a cache and no baseline, each model is its own. ``options`` are for loading."""
        original = baseline and logits_of(load_to_run(baseline.folder, to_score=True, **options))
        bar = progress.add_task("Scoring", total=len(models) * len(self.all_windows))

        def result(name: str, checkpoint: Checkpoint) -> Result:
            model = load_to_run(
                checkpoint.folder, to_score=True, zero_points=zero_points, **options
            )
            logits = self._over_cache(model, cache) if cache else logits_of(model)
            true = original or (logits_of(model) if cache else None)
            scores: dict[str, list[torch.Tensor]] = {text: [] for text in self.windows}
            for text, windows in self.windows.items():
                for window in windows:
                    with naming(name):
                        scores[text].append(score(window, logits, true))
                    progress.advance(bar)
            return Result(name, Sizes.of(checkpoint).total_bytes, scores)

        results = []
        for name, checkpoint in models.items():
            results.append(result(name, checkpoint))
            gc.collect()  # a model is full of cycles, and the next one needs its memory
        return results

    def _over_cache(self, model: Any, dtype: str) -> Logits:
        from quantdock.modeling.cache import LowBitCache

        cache = LowBitCache(model, self.tokenizer, CACHE_BITS[dtype])

        def logits(window: torch.Tensor) -> torch.Tensor:
            with cache:
                return logits_of(model)(window)

        return logits


def _common_tokenizer(folders: Sequence[tuple[str, Path]], trust_remote_code: bool) -> Any:
    loaded = ((name, load_tokenizer(folder, trust_remote_code)) for name, folder in folders)
    found = [(name, tokenizer) for name, tokenizer in loaded if tokenizer is not None]
    if not found:
        raise QuantdockError(
            f"{folders[-1][0]} has no tokenizer files: copy them from the base model"
        )
    (first, tokenizer), *others = found
    for name, other in others:
        if other.get_vocab() != tokenizer.get_vocab():
            raise QuantdockError(
                f"{first} and {name} have different tokenizers: "
                "compare a model with the one it was made from"
            )
    return tokenizer
