"""Windows of tokens to calibrate on, drawn at random from a source of text."""

import random
import re
from typing import Any

import torch
from torch import Tensor

from quantdock.modeling.evaluation import cut_windows, encode, leading_tokens, render_chat
from quantdock.quantize.data.text import Chat, Document, TextSource, characters_for

_PASSAGE = 20_000  # characters that stay together
_SURPLUS = 16  # windows are drawn from this many times the text needed, for variety


def read_windows(source: TextSource, tokenizer: Any, count: int, length: int, seed: int) -> Tensor:
    """Up to ``count`` windows that do not overlap, in random order.

    The documents are joined before they are cut, so that their file's form makes no difference.
    """
    documents = source.documents(characters_for(count * length))
    passages = _passages("".join(_as_text(document, tokenizer) for document in documents))
    random.Random(seed).shuffle(passages)
    ids: list[int] = []
    for passage in filter(str.strip, passages):
        ids += encode(tokenizer, _whole_lines(passage))
        if len(ids) >= _SURPLUS * count * length:
            break
    windows = cut_windows(ids, length, leading_tokens(tokenizer))
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))
    return windows[order[:count]]


def _as_text(document: Document, tokenizer: Any) -> str:
    if not isinstance(document, Chat):
        return document
    return _whole_lines(render_chat(document.messages, tokenizer, document.place))


def _whole_lines(text: str) -> str:
    return text if text.endswith("\n") else text + "\n"


def _passages(text: str) -> list[str]:
    return re.findall(rf"(?s).{{1,{_PASSAGE}}}[^\n]{{0,{_PASSAGE}}}\n?", text)
