"""Calibration text that the model writes itself, so that nothing more is downloaded."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.memory import free_bytes
from quantdock.modeling.evaluation import check_vocabulary, encode, leading_tokens, render_chat
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.rounding.hessian import allowing_tf32

_LANES = {"cpu": 32, "cuda": 128}  # texts written side by side
_SHORTEST, _LONGEST = 96, 256  # tokens in each: attention over a long cache is slow
_CANDIDATES = 100
_TEMPERATURE = 0.9
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")

_TOPICS = (
    "the Roman Empire", "photosynthesis", "a jazz musician", "interest rates", "black holes",
    "the capital of Japan", "a football final", "sorting algorithms", "baking bread", "vaccines",
    "the Amazon river", "a famous novel", "contract law", "prime numbers", "a railway company",
    "climate change", "a naval battle", "learning Spanish", "databases", "a mountain village",
    "the human heart", "an election", "a video game", "electric cars", "ancient Egypt",
    "a job interview", "whales", "probability", "a television series", "Gothic cathedrals",
)  # fmt: skip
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
        "An encyclopedia article on {}.\n\n",
        "News: {}\n\n",
        "A history of {}\n\nIn",
        "My thoughts on {}:",
    ),
    "code": (
        '"""Tools for data on {}."""\n\nimport',
        "# A model of {}\nclass",
        "# Parse a file about {}\ndef",
        "import pytest\n\n# Tests on {}\ndef test_",
        "// Simulates {}\n#include <",
        "// A page about {}\nconst",
        "/** Records of {}. */\npublic class",
        "-- Tables for {}\nCREATE TABLE",
    ),
}
KINDS = (*_OPENINGS, "chat")


def _prompt(kind: str, model: StreamedModel, tokenizer: Any, chance: random.Random) -> list[int]:
    """The opening of a document or a request; with no tokenizer, a single token."""
    if tokenizer is None:
        return [chance.randrange(model.config.vocab_size)]
    text = chance.choice(_OPENINGS.get(kind, _REQUESTS)).format(chance.choice(_TOPICS))
    if kind not in _OPENINGS and tokenizer.chat_template:
        messages = [{"role": "user", "content": text}]
        return encode(tokenizer, render_chat(messages, tokenizer, "a built-in prompt", True))
    text = text if kind in _OPENINGS else f"User: {text}\nAssistant:"
    return leading_tokens(tokenizer) + encode(tokenizer, text)


@contextmanager
def _whole_model(model: StreamedModel) -> Iterator[None]:
    """Blocks stay loaded while they fit in half the free memory; others are read every step."""
    with ExitStack() as stack:
        stack.enter_context(model.loaded(None))
        spare, size, kept = free_bytes(model.device) // 2, model.block_bytes, list[str]()
        passing = stack.enter_context(ExitStack())

        def load(name: str, *_: object) -> None:
            if name not in kept:
                fits = (len(kept) + 1) * size <= spare
                kept.extend([name] * fits)
                (stack if fits else passing).enter_context(model.loaded(name))

        for name, block in model.blocks.items():  # only once it runs, as a tower never does
            stack.enter_context(block.register_forward_pre_hook(partial(load, name)))
            stack.enter_context(block.register_forward_hook(lambda *_: passing.close()))
        yield


def write_windows(
    model: StreamedModel,
    tokenizer: Any,
    kinds: list[str],
    length: int,
    seed: int,
    advance: Callable[[float], None],
) -> Tensor:
    """A window of token ids for each kind. ``advance`` is told each step's share of the work."""
    count = len(kinds)
    lanes, needed = _LANES[model.device.type], count * length
    piece = min(length, _LONGEST, max(_SHORTEST, needed // lanes))
    # Whole pieces fill each window, so no held-out window continues a text that was trained on.
    per_window = -(-length // piece)
    piece, pieces = -(-length // per_window), count * per_window
    chance = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    written = []
    with _whole_model(model), allowing_tf32():
        # A few pieces over the count of lanes would otherwise take a whole round to themselves.
        for batch in torch.arange(pieces).tensor_split(max(1, round(pieces / lanes))):
            steps = []
            own = [kinds[number // per_window] for number in batch.tolist()]
            prompts = [partial(_prompt, kind, model, tokenizer, chance) for kind in own]
            for tokens in _sample(model, prompts, piece, generator):
                steps.append(tokens)
                advance(len(batch) / (pieces * piece))
            written.append(torch.stack(steps, 1))
    return torch.cat(written).view(count, -1)[:, :length].contiguous()


def _sample(
    model: StreamedModel,
    prompts: Sequence[Callable[[], list[int]]],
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
        output = model.module(input_ids=tokens[:, None].to(model.device), use_cache=True, **cache)
        if not (key := next((key for key in _CACHE_NAMES if output.get(key) is not None), None)):
            raise QuantdockError("this model keeps no cache to write text with: give --calibration")
        cache = {key: output[key]}
        logits, ids = output.logits[:, -1].topk(min(_CANDIDATES, model.config.vocab_size))
        picks = (logits.cpu() / _TEMPERATURE).softmax(-1).multinomial(1, generator=generator)
        drawn = ids.cpu().gather(1, picks)[:, 0].tolist()
