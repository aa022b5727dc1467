"""Calibration text that the model writes itself, so that nothing more is downloaded."""

from __future__ import annotations

import inspect
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from quantdock.modeling.evaluation import check_vocabulary, encode, leading_tokens, render_chat
from quantdock.quantize.memory import free_bytes
from quantdock.quantize.model import StreamedModel
from quantdock.quantize.observe import fast_products

_LANES = {"cpu": 32, "cuda": 128}  # texts written side by side
_SHORTEST, _LONGEST = 96, 256  # tokens in each: attention over a long cache is slow
_CANDIDATES = 100
_TEMPERATURE = 0.9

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
_OPENINGS = (
    "An encyclopedia article on {}.\n\n",
    "News: {}\n\n",
    "A history of {}\n\nIn",
    "My thoughts on {}:",
)


def _prompts(model: StreamedModel, tokenizer: Any, seed: int) -> Iterator[list[int]]:
    """Chat requests and openings of documents in turn; with no tokenizer, single tokens."""
    chance = random.Random(seed)
    while tokenizer is None:
        yield [chance.randrange(model.config.vocab_size)]
    leading = leading_tokens(tokenizer)
    while True:
        if tokenizer.chat_template:
            request = chance.choice(_REQUESTS).format(chance.choice(_TOPICS))
            messages = [{"role": "user", "content": request}]
            yield encode(tokenizer, render_chat(messages, tokenizer, "a built-in prompt", True))
        yield leading + encode(tokenizer, chance.choice(_OPENINGS).format(chance.choice(_TOPICS)))


@contextmanager
def _whole_model(model: StreamedModel) -> Iterator[None]:
    """Blocks stay loaded while they fit in half the free memory; others are read every step."""
    with ExitStack() as stack:
        stack.enter_context(model.loaded(None))
        spare = free_bytes(model.device) // 2
        passing = stack.enter_context(ExitStack())

        def load(index: int) -> None:
            passing.enter_context(model.loaded(index))

        for index, block in enumerate(model.blocks):
            spare -= model.block_bytes
            if spare >= 0:
                stack.enter_context(model.loaded(index))
            else:
                stack.enter_context(block.register_forward_pre_hook(lambda *_, i=index: load(i)))
                stack.enter_context(block.register_forward_hook(lambda *_: passing.close()))
        yield


def write_windows(
    model: StreamedModel,
    tokenizer: Any,
    count: int,
    length: int,
    seed: int,
    advance: Callable[[float], None],
) -> Tensor:
    """[count, length] token ids. ``advance`` is told each step's share of the work."""
    lanes, needed = _LANES[model.device.type], count * length
    piece = min(length, _LONGEST, max(_SHORTEST, needed // lanes))
    # Whole pieces fill each window, so no held-out window continues a text that was trained on.
    per_window = -(-length // piece)
    piece, pieces = -(-length // per_window), count * per_window
    prompts = _prompts(model, tokenizer, seed)
    generator = torch.Generator().manual_seed(seed)
    written = []
    with _whole_model(model), fast_products():
        # A few pieces over the count of lanes would otherwise take a whole round to themselves.
        for batch in torch.arange(pieces).tensor_split(max(1, round(pieces / lanes))):
            steps = []
            for tokens in _sample(model, prompts, len(batch), piece, generator):
                steps.append(tokens)
                advance(len(batch) / (pieces * piece))
            written.append(torch.stack(steps, 1))
    return torch.cat(written).view(count, -1)[:, :length].contiguous()


def _sample(
    model: StreamedModel,
    prompts: Iterator[list[int]],
    lanes: int,
    steps: int,
    generator: torch.Generator,
) -> Iterator[Tensor]:
    """Prompts are fed a token at a time, so lanes need no padding. A lane that ends restarts."""
    ends = model.config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    pending = [deque(next(prompts)) for _ in range(lanes)]
    renamed = "cache" in inspect.signature(model.module.forward).parameters  # in Transformers 5
    cache, drawn = {"cache" if renamed else "past_key_values": DynamicCache()}, [0] * lanes
    for _ in range(steps):
        row = []
        for queue, token in zip(pending, drawn, strict=True):
            if not queue and token in ends:
                queue.extend([token, *next(prompts)])
            row.append(queue.popleft() if queue else token)
        tokens = torch.tensor(row)
        check_vocabulary(tokens, model.config.vocab_size, model.folder)
        yield tokens
        output = model.module(input_ids=tokens[:, None].to(model.device), use_cache=True, **cache)
        logits, ids = output.logits[:, -1].topk(min(_CANDIDATES, model.config.vocab_size))
        picks = (logits.cpu() / _TEMPERATURE).softmax(-1).multinomial(1, generator=generator)
        drawn = ids.cpu().gather(1, picks)[:, 0].tolist()
