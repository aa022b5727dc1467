"""What the student is trained on. The original runs once, and is gone before training starts."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from rich.progress import Progress
from torch import Tensor

from quantdock.quantize.data.self_calibration import own_kinds, write_windows
from quantdock.quantize.distillation import ranks
from quantdock.quantize.distillation.predictions import Predictions
from quantdock.quantize.journal import LESSONS, Journal
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.streams import run_on
from quantdock.quantize.model.whole import batches, whole_model
from quantdock.quantize.recipe import Recipe

GIVEN = "given"
EPOCHS = 4  # writing a token costs more than training on it
_MOST_REPEATS = 3  # of a short given text in each epoch, to bring it towards half of the whole
_HELD_OUT = 8  # windows of each kind, if that is at most an eighth of them
_PART_TOKENS = 1 << 19  # are saved together


@dataclass(frozen=True)
class Lessons:
    """A window each, mapped from disk."""

    trained: list[Predictions]  # an epoch
    held_out: dict[str, list[Predictions]]  # by kind


def windows_wanted(recipe: Recipe) -> int:
    """Of the model's own text, and at most as many of the given ones."""
    return -(-(recipe.distill or 0) // (EPOCHS * recipe.sequence_length))


def prepare(
    teacher: StreamedModel,
    tokenizer: Any,
    given: Tensor,
    recipe: Recipe,
    journal: Journal,
    progress: Progress,
) -> Lessons:
    length, count = recipe.sequence_length, max(8, windows_wanted(recipe))
    kinds = own_kinds(count, tokenizer)
    size = max(1, min(_PART_TOKENS // length, -(-count // ranks.count())))
    parts: list[Any] = [kinds[start : start + size] for start in range(0, count, size)]
    parts += given.split(size) if len(given) else []
    names = [f"{LESSONS}-{number}" for number in range(len(parts))]
    own = [n for n in range(ranks.rank(), len(parts), ranks.count()) if not journal.has(names[n])]
    if own:
        # Each window is counted once for writing it, and once for its predictions.
        total = sum(len(parts[n]) * (1 + isinstance(parts[n], list)) for n in own)
        advance = partial(progress.advance, progress.add_task("Asking the original", total=total))
        with whole_model(teacher):
            for number in own:
                seed, windows = (recipe.seed + 1 + number) % (1 << 63), parts[number]
                if isinstance(windows, list):
                    windows = write_windows(teacher, tokenizer, windows, length, seed, advance)
                journal.save(names[number], _predicted(teacher, windows, seed, advance)._asdict())
                journal.progress = "the original's predictions so far"
    ranks.wait()
    saved = (journal.load(name, mapped=True).values() for name in names)
    every = [Predictions(*window) for part in saved for window in zip(*part, strict=True)]
    return _divided(every, kinds + [GIVEN] * len(given))


def _predicted(teacher: StreamedModel, windows: Tensor, seed: int, advance: Any) -> Predictions:
    generator, parts = torch.Generator(teacher.device).manual_seed(seed), []
    for batch in batches(teacher, windows):
        parts.append(Predictions.of(batch, run_on(teacher, batch), generator))
        advance(len(batch))
    return Predictions(*map(torch.cat, zip(*parts, strict=True)))


def _divided(every: list[Predictions], kinds: list[str]) -> Lessons:
    """The last windows of each kind are held out, since rounding saw the first given ones."""
    by_kind, held_out = defaultdict(list), {}
    for window, kind in zip(every, kinds, strict=True):
        by_kind[kind].append(window)
    for kind, windows in by_kind.items():
        held_out[kind] = [windows.pop() for _ in range(min(_HELD_OUT, -(-len(windows) // 8)))]
    given = by_kind.pop(GIVEN, [])
    own = [window for windows in by_kind.values() for window in windows]
    repeats = min(_MOST_REPEATS, max(1, len(own) // max(1, len(given))))
    return Lessons(own + given * repeats, held_out)
