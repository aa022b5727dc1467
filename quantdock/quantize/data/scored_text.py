"""The windows of tokens that ``quantdock eval`` scores: all of a text, and a chat's answers."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import torch

from quantdock.errors import QuantdockError
from quantdock.modeling.evaluation import (
    Window,
    encode,
    leading_tokens,
    render_chat,
    text_windows,
)
from quantdock.quantize.data.text import Chat, TextSource, characters_for, cut

_LONGEST_TOKEN = 16  # characters, on average: tokenizing more would only cost memory
_STAND_IN = "\ue000"  # for private use, so no answer starts or ends with it


def scored_windows(source: TextSource, tokenizer: Any, count: int, length: int) -> list[Window]:
    """The first ``count``. A chat starts a window of its own, and a long one takes several."""

    def windows() -> Iterator[Window]:
        documents = filter(None, source.documents(characters_for(count * length)))
        for are_chats, run in groupby(documents, lambda document: isinstance(document, Chat)):
            if not are_chats:
                text = "".join(map(str, run))[: _LONGEST_TOKEN * count * length]
                yield from map(Window, text_windows(tokenizer, text, length, count, source))
                continue
            for chat in run:
                start = cut(chat, _LONGEST_TOKEN * count * length)
                assert isinstance(start, Chat)
                yield from _chat_windows(start, tokenizer, length)

    if not (found := list(islice(windows(), count))):
        raise QuantdockError(f"{source} has no turn of the assistant's to score")
    return found


def _chat_windows(chat: Chat, tokenizer: Any, length: int) -> Iterator[Window]:
    text = render_chat(chat.messages, tokenizer, chat.place)
    leading = leading_tokens(tokenizer)
    ids = encode(tokenizer, text)
    counted = [False] * len(ids)
    for start, end in _answers(chat, text, tokenizer):
        first = _shared(encode(tokenizer, text[:start]), ids)
        last = len(encode(tokenizer, text[:end]))
        # Knowing when to stop is part of an answer.
        if last < len(ids) and ids[last] in tokenizer.added_tokens_decoder:
            last += 1
        counted[first:last] = [True] * len(counted[first:last])
    step = length - len(leading)
    for start in range(len(leading) if ids[:1] == leading else 0, len(ids), step):
        mask = [False] * len(leading) + counted[start : start + step]
        if any(mask[1:]):
            yield Window(torch.tensor(leading + ids[start : start + step]), torch.tensor(mask))


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How long a start the two have in common."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _answers(chat: Chat, text: str, tokenizer: Any) -> Iterator[tuple[int, int]]:
    """Where each of the assistant's turns stands in ``text``, as the template placed it.

    Templates trim turns, and write earlier ones differently from the last. So each is found by
    replacing it, and seeing what part of the whole changes.
    """
    for index, message in enumerate(chat.messages):
        if message["role"] == "assistant" and message["content"].strip():
            messages = list(chat.messages)
            messages[index] = message | {"content": _STAND_IN}
            other = render_chat(messages, tokenizer, chat.place)
            start = _shared(text, other)
            end = len(text) - _shared(text[start:][::-1], other[start:][::-1])
            if start < end:
                yield start, end
