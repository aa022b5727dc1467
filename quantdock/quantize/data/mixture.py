"""The windows of one run: an even mix of its texts, and some of each that are held out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.modeling.evaluation import check_vocabulary
from quantdock.quantize.data.calibration import read_windows
from quantdock.quantize.data.self_calibration import KINDS
from quantdock.quantize.data.text import TextSource
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.recipe import Recipe

OWN_TEXT = "text that the model wrote"


@dataclass(frozen=True)
class Texts:
    windows: Tensor  # [count, length]: those to train on, then the held-out ones
    trained: int
    held_out: list[str]  # the text that each of those comes from

    def with_own(self, windows: Tensor, kinds: list[str], trained: int) -> Texts:
        """``windows`` are of ``kinds`` that the model wrote, and follow the given ones."""
        held_out = [OWN_TEXT.replace("text", kind) for kind in kinds[trained - self.trained :]]
        return Texts(torch.cat([self.windows, windows]), trained, held_out)


def names_of(sources: Sequence[TextSource], public: bool = False) -> list[str]:
    """Files in different folders may have one name."""
    if twice := [each for each, count in Counter(map(str, sources)).items() if count > 1]:
        raise QuantdockError(f"--calibration names {twice[0]} twice: give each text once")
    names = [source.public_name if public else source.name for source in sources]
    counts = (names[: place + 1].count(name) for place, name in enumerate(names))
    return [f"{name} ({n})" if n > 1 else name for name, n in zip(names, counts, strict=True)]


def given_texts(
    sources: Sequence[TextSource],
    tokenizer: Any,
    model: StreamedModel,
    recipe: Recipe,
) -> Texts:
    """The sources take turns, and the longer ones make up for one that runs out."""
    samples, length = recipe.samples or 0, recipe.sequence_length
    reads_text = model.module.main_input_name == "input_ids"  # if not, the survey will say so
    if not (sources and reads_text):
        if samples and reads_text and not model.writes_text:
            raise QuantdockError(
                f"{type(model.module).__name__} cannot write its own text: give --calibration"
            )
        return Texts(torch.zeros(0, length, dtype=torch.int64), 0, [])
    names, listed = names_of(sources), " and ".join(map(str, sources))
    if tokenizer is None:
        raise QuantdockError(f"{model.folder} has no tokenizer, so it cannot read {listed}")
    count = max(1, samples + recipe.held_out)
    drawn = [read_windows(source, tokenizer, count, length, recipe.seed) for source in sources]
    for source, windows in zip(sources, drawn, strict=True):
        if not len(windows) and len(sources) > 1:
            raise QuantdockError(f"{source} is shorter than one window of {length} tokens")
    if (found := sum(map(len, drawn))) < max(1, samples):
        fewer = f"pass --samples {found}, " if found else ""
        raise QuantdockError(
            f"{listed} {'have' if sources[1:] else 'has'} too little text: {found} windows of "
            f"{length} tokens where {max(1, samples)} are needed; add text, {fewer}or leave out "
            "--calibration"
        )
    # A text's last windows are trained on only if the others do not suffice.
    turns = sorted(
        (place >= max(1, len(windows) - recipe.held_out), place, text)
        for text, windows in enumerate(drawn)
        for place in range(len(windows))
    )
    trained = [(text, place) for _, place, text in turns[:samples]]
    used = Counter(text for text, _ in trained)
    held_out = [
        (text, place)
        for text, windows in enumerate(drawn)
        for place in range(used[text], len(windows))[: recipe.held_out]
    ]
    windows = torch.stack([drawn[text][place] for text, place in trained + held_out] or [*drawn[0]])
    check_vocabulary(windows, model.config.vocab_size, model.folder)
    return Texts(windows, samples, [names[text] for text, _ in held_out])


def kinds_to_write(given: Texts, model: StreamedModel, tokenizer: Any, recipe: Recipe) -> list[str]:
    """For each window that the sources do not supply."""
    if not model.writes_text:
        return []
    kinds = list(KINDS) if tokenizer else ["text"]
    trained = islice(cycle(kinds), (recipe.samples or 0) - given.trained)
    return [*trained, *(kinds * recipe.held_out if not given.held_out else ())]
