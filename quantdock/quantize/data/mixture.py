"""The windows of one run: an even mix of its texts, and some of each that are held out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from rich.progress import Progress
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.modeling.evaluation import Window, check_vocabulary, encode
from quantdock.quantize.data.calibration import read_windows
from quantdock.quantize.data.scored_text import scored_windows
from quantdock.quantize.data.self_calibration import own_kinds, write_windows
from quantdock.quantize.data.standard import standard_texts
from quantdock.quantize.data.text import TextSource
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.whole import whole_model
from quantdock.quantize.recipe import Recipe

OWN_TEXT = "prose, code and chat that the model wrote"
_TOKENS_PER_INPUT = 10  # of the widest layer, so that its second moment is well estimated
_FEWEST_SAMPLES = 32


@dataclass(frozen=True)
class Texts:
    windows: Tensor  # [count, length], to calibrate on
    spare: Tensor  # more of the given texts, which only distillation trains on
    held_out: dict[str, list[Window]] = field(default_factory=dict)  # by the name of their text


def enough_samples(model: StreamedModel, length: int) -> int:
    return max(_FEWEST_SAMPLES, -(-_TOKENS_PER_INPUT * model.widest_input // length))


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
    spare: int = 0,
) -> Texts:
    """The sources take turns, and the longer ones make up for one that runs out."""
    samples, length = recipe.samples or 0, recipe.sequence_length
    reads_text = model.module.main_input_name == "input_ids"  # if not, the survey will say so
    if not (sources and reads_text):
        if samples and reads_text and not model.writes_text:
            raise QuantdockError(
                f"{type(model.module).__name__} cannot write its own text: give --calibration"
            )
        return Texts(*torch.zeros(2, 0, length, dtype=torch.int64))
    names, listed = names_of(sources), " and ".join(map(str, sources))
    if tokenizer is None:
        raise QuantdockError(f"{model.folder} has no tokenizer, so it cannot read {listed}")
    count = max(1, samples + recipe.held_out + spare)
    drawn = [read_windows(source, tokenizer, count, length, recipe.seed) for source in sources]
    for source, windows in zip(sources, drawn, strict=True):
        check_vocabulary(windows, model.config.vocab_size, model.folder)
        if not len(windows) and len(sources) > 1:
            raise QuantdockError(f"{source} is shorter than one window of {length} tokens")
    is_topped_up = model.writes_text and recipe.own_text
    needed = min(samples, enough_samples(model, length)) if is_topped_up else samples
    if (found := sum(map(len, drawn))) < max(1, needed):
        fewer = f"pass --samples {found}, " if found else ""
        raise QuantdockError(
            f"{listed} {'have' if sources[1:] else 'has'} too little text: {found} windows of "
            f"{length} tokens where {max(1, needed)} are needed; add text, {fewer}or leave out "
            "--calibration"
        )
    # A text's last windows are trained on only if the others do not suffice.
    turns = sorted(
        (place >= max(1, len(windows) - recipe.held_out), place, text)
        for text, windows in enumerate(drawn)
        for place in range(len(windows))
    )
    trained = turns[: max(needed, min(samples, sum(not is_last for is_last, *_ in turns)))]
    used = Counter(text for *_, text in trained)
    rest = [turn for turn in turns if turn[1] >= used[turn[2]] + recipe.held_out][:spare]
    every = torch.stack([drawn[text][place] for _, place, text in (*trained, *rest, turns[0])])
    held_out = {
        names[text]: list(map(Window, unused))
        for text, windows in enumerate(drawn)
        if len(unused := windows[used[text] :][: recipe.held_out])
    }
    return Texts(every[: len(trained)], every[len(trained) : -1], held_out)


def _reads_english(tokenizer: Any) -> bool:
    """A model of proteins or of music cannot be judged on the standard texts."""
    return bool(tokenizer) and "text" in tokenizer.decode(encode(tokenizer, "text")).replace(
        " ", ""
    )


def own_windows(
    given: Texts, model: StreamedModel, tokenizer: Any, recipe: Recipe, progress: Progress
) -> Tensor:
    """What the sources leave to the model. Held-out windows too, if it reads no English."""
    samples, length = recipe.samples or 0, recipe.sequence_length
    count = max(samples - len(given.windows), round(recipe.own_text * len(given.windows)))
    count += recipe.held_out * (not _reads_english(tokenizer))
    if not (count and model.writes_text):
        return given.windows[:0]
    bar = progress.add_task(f"Writing {count * length:,} tokens of text", total=count)
    with whole_model(model):
        kinds = own_kinds(count, tokenizer)
        own = write_windows(
            model, tokenizer, kinds, length, recipe.seed, lambda done: progress.advance(bar, done)
        )
    progress.update(bar, completed=count)
    return own


def mixed(given: Texts, own: Tensor, model: StreamedModel, tokenizer: Any, recipe: Recipe) -> Texts:
    """With the model's own windows spread among the given ones, and the standard texts held out."""
    held_out, length = dict(given.held_out), recipe.sequence_length
    if recipe.held_out and model.writes_text and not _reads_english(tokenizer):
        held_out["text that the model wrote"] = list(map(Window, own[: recipe.held_out]))
        own = own[recipe.held_out :]
    elif recipe.held_out and model.writes_text:
        for kind, source in standard_texts().items():
            windows = scored_windows(source, tokenizer, recipe.held_out, length)
            tokens = torch.cat([window.tokens for window in windows])
            check_vocabulary(tokens, model.config.vocab_size, model.folder)
            held_out[f"standard {kind}"] = windows
    # Some steps take only the first windows, or the last.
    places = torch.cat([torch.arange(len(each)) / len(each) for each in (given.windows, own)])
    every = torch.cat([given.windows, own])[places.argsort(stable=True)]
    return replace(given, windows=every, held_out=held_out)
