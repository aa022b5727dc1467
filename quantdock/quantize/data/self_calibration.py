"""Text that the model writes itself, so that nothing more is downloaded.

Left alone, a model writes what it finds likely: common words, on few topics, from the start of a
document. Rounding then spoils whatever real text has besides. So topics are drawn from the whole
vocabulary, some tokens are made to surprise it, and windows start anywhere.
"""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.modeling.evaluation import check_vocabulary, encode, leading_tokens, render_chat
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.whole import room_on

_LANES = {"cpu": 128, "cuda": 2048}  # the most texts that are written side by side
_CACHE_BYTES = 8 << 30  # on a GPU: more would make no step much faster
_PIECE = 128  # tokens in each text: attention over a long cache is slow
_TEMPERATURE = 1.0
_SURPRISES = {"prose": 0.05, "code": 0.02, "chat": 0.02, "text": 0.05}  # the share of tokens
_SURPRISE_TEMPERATURE = 2.0
_WHOLE_STARTS = {"chat": 0.5}  # the share of windows that start where their first text does
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")

_MIX = "prose", "code", "chat", "prose"
_REQUESTS = (
    "Tell me about {}.",
    "Write a short story about {}.",
    "What are three facts about {}? Give names, dates and numbers.",
    "Write a Python function that has to do with {}.",
    "Make up a maths problem about {} and solve it step by step.",
    "Write an email to a colleague about {}.",
)
_OPENINGS = {
    "prose": (
        "{} (born",
        "{} is a",
        "The {} was",
        "The history of {} begins in",
        "After the war, {}",
        "On Tuesday, officials in {}",
        "According to a report by {},",
        "Critics have described {} as",
        "In this study of {}, we",
        "Last season, {}",
        "It was late when {}",
        "I have been thinking about {}, and",
    ),
    "code": (
        '"""Tools for {}."""\n\nimport',
        "# {}\nclass",
        "# {}\ndef",
        "        # {}\n        if",
        "import pytest\n\n# {}\ndef test_",
        "// {}\n#include <",
        "// {}\nconst",
        "/** {} */\npublic class",
    ),
}


def own_kinds(count: int, tokenizer: Any) -> list[str]:
    return list(islice(cycle(_MIX if tokenizer else ["text"]), count))


def _topic(tokenizer: Any, chance: random.Random) -> str:
    """A name of two tokens. Punctuation in it would turn most texts into code."""
    drawn = (tokenizer.decode([chance.randrange(tokenizer.vocab_size)]) for _ in range(20))
    words = islice((each for each in drawn if each.strip().isalpha()), 2)
    return "".join(words).strip().title() or "It"


def _prompt(kind: str, model: StreamedModel, tokenizer: Any, chance: random.Random) -> list[int]:
    """The opening of a document or a request; with no tokenizer, a single token."""
    if tokenizer is None:
        return [chance.randrange(model.config.vocab_size)]
    text = chance.choice(_OPENINGS.get(kind, _REQUESTS)).format(_topic(tokenizer, chance))
    if kind not in _OPENINGS and tokenizer.chat_template:
        messages = [{"role": "user", "content": text}]
        return encode(tokenizer, render_chat(messages, tokenizer, "a built-in prompt", True))
    text = text if kind in _OPENINGS else f"User: {text}\nAssistant:"
    return leading_tokens(tokenizer) + encode(tokenizer, text)


def write_windows(
    model: StreamedModel,
    tokenizer: Any,
    kinds: Sequence[str],
    length: int,
    seed: int,
    advance: Callable[[float], None],
) -> Tensor:
    """A window for each kind, inside `whole_model`. ``advance`` is told of the windows done."""
    # Whole pieces fill each window, so no held-out window continues a text that was trained on.
    per_window = -(-length // _PIECE)
    piece, pieces = -(-length // per_window), len(kinds) * per_window
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    written = []
    for batch in torch.arange(pieces).tensor_split(-(-pieces // _lanes(model, piece))):
        steps = []
        own = [kinds[number // per_window] for number in batch.tolist()]
        prompts = [partial(_prompt, kind, model, tokenizer, chance) for kind in own]
        surprises = torch.tensor([_SURPRISES[kind] for kind in own])
        for tokens in _sample(model, prompts, surprises, piece, generator):
            steps.append(tokens)
            advance(len(batch) / (per_window * piece))
        written.append(torch.stack(steps, 1))
    windows = torch.cat(written).view(len(kinds), -1)[:, :length].contiguous()
    leading = len(leading_tokens(tokenizer)) if tokenizer else 0
    for window, kind in zip(windows, kinds, strict=True):
        if chance.random() >= _WHOLE_STARTS.get(kind, 0):
            window[leading:] = window[leading:].roll(chance.randrange(length))
    return windows


def _lanes(model: StreamedModel, length: int) -> int:
    """On a GPU, as many as have room. One text's cache is measured, since models differ widely."""
    device, most = model.device, _LANES[model.device.type]
    if device.type == "cpu":
        return most
    tokens = torch.zeros(1, length, dtype=torch.int64, device=device)
    model.module(input_ids=tokens, use_cache=False)  # loads the blocks
    before = torch.cuda.memory_allocated(device)
    cache = _cache_in(model.module(input_ids=tokens, use_cache=True))
    each = torch.cuda.memory_allocated(device) - before + 12 * model.config.vocab_size
    del cache
    fitting = max(1, min(_CACHE_BYTES, room_on(device) * 2 // 3) // each)
    return min(most, 1 << fitting.bit_length() - 1)


def _cache_in(output: Any) -> dict[str, Any]:
    if not (key := next((key for key in _CACHE_NAMES if output.get(key) is not None), None)):
        raise QuantdockError(
            "this model keeps no cache to write text with: give --calibration and --distill 0, "
            "and a recipe with `own_text: 0`"
        )
    return {key: output[key]}


def _sample(
    model: StreamedModel,
    prompts: Sequence[Callable[[], list[int]]],
    surprises: Tensor,
    steps: int,
    generator: torch.Generator,
) -> Iterator[Tensor]:
    """Prompts are fed a token at a time, so lanes need no padding. A lane that ends restarts."""
    ends = getattr(model.config, "eos_token_id", None)
    ends = ends if isinstance(ends, list) else [ends]
    pending = [deque(prompt()) for prompt in prompts]
    cache, drawn = dict[str, Any](), [0] * len(prompts)
    for _ in range(steps):
        row = []
        for queue, token, prompt in zip(pending, drawn, prompts, strict=True):
            if not queue and token in ends:
                queue.extend([token, *prompt()])
            row.append(queue.popleft() if queue else token)
        tokens = torch.tensor(row)
        check_vocabulary(tokens, model.config.vocab_size, model.folder)
        yield tokens
        luck, places = torch.rand(2, len(row), generator=generator)
        heat = torch.where(luck < surprises, _SURPRISE_TEMPERATURE, _TEMPERATURE)
        heat, places = torch.stack([heat, places]).to(model.device)[..., None]
        output = model.module(input_ids=tokens[:, None].to(model.device), use_cache=True, **cache)
        cache = _cache_in(output)
        drawn = _draw(output.logits[:, -1, : model.config.vocab_size] / heat, places).tolist()


def _draw(logits: Tensor, places: Tensor) -> Tensor:
    """``places`` are uniform. Torch's `multinomial` would draw a number for every logit."""
    sums = logits.softmax(-1).cumsum_(-1)
    return torch.searchsorted(sums, places * sums[:, -1:])[:, 0].clamp(max=logits.shape[1] - 1)
