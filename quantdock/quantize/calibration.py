"""Calibration windows from plain text, JSON Lines or a hub data set."""

from __future__ import annotations

import json
import os
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantdock.checkpoint.files import first_line, read_text
from quantdock.errors import QuantdockError
from quantdock.modeling.evaluation import cut_windows, encode, leading_tokens

_HUB_PREFIX = "hf:"
_PASSAGE = 20_000  # characters of plain text that stay together
_SURPLUS = 16  # windows are drawn from this many times the text needed, for variety
_TEXT_KEYS = ("text", "content")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant"}


def read_windows(source: str, tokenizer: Any, count: int, length: int, seed: int) -> Tensor:
    """Up to ``count`` windows that do not overlap, in random order."""
    leading, ids = leading_tokens(tokenizer), []
    for document in _documents(source, tokenizer, seed):
        ids += encode(tokenizer, document)
        if len(ids) >= _SURPLUS * count * length:
            break
    windows = cut_windows(ids, length, leading)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))
    return windows[order[:count]]


def _documents(source: str, tokenizer: Any, seed: int) -> Iterator[str]:
    if source.startswith(_HUB_PREFIX):
        records = _hub_records(source)
    else:
        path = Path(os.path.expanduser(source))
        if not path.exists():
            raise QuantdockError(
                f"{source}: no such file; for a hub data set write hf:NAME[:CONFIG[:SPLIT]]"
            )
        listed = _file_records(path)
        random.Random(seed).shuffle(listed)
        records = iter(listed)
    for place, record in records:
        if (text := _text_of(record, tokenizer, place)).strip():
            yield text if text.endswith("\n") else text + "\n"


def _file_records(path: Path) -> list[tuple[str, Any]]:
    """Each record, with its place for error messages."""
    text = read_text(path)
    # Not splitlines(): JSON strings may hold U+2028. Joined files have marks in mid-file.
    lines = text.replace("\ufeff", "").split("\n")
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    labelled = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if labelled and text.lstrip().startswith("[") and isinstance(whole := _parsed(text), list):
        return [(f"{path}, entry {number}", each) for number, each in enumerate(whole, 1)]
    if not labelled and not (filled and isinstance(_parsed(filled[0][1]), dict)):
        passages = re.findall(rf"(?s).{{1,{_PASSAGE}}}[^\n]{{0,{_PASSAGE}}}\n?", "\n".join(lines))
        return [(str(path), passage) for passage in passages]
    records = [(f"{path}, line {number}", _parsed(line)) for number, line in filled]
    for place, record in records:
        if record is None:
            raise QuantdockError(f"{place} is not JSON: write one object a line")
    return records


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _hub_records(source: str) -> Iterator[tuple[str, Any]]:
    name, config, split, *_ = [*source.removeprefix(_HUB_PREFIX).split(":"), "", ""]
    try:
        from datasets import load_dataset
    except ImportError:
        raise QuantdockError(f"{source} needs a package: pip install datasets") from None
    try:
        rows = load_dataset(name, config or None, split=split or "train", streaming=True)
        for number, row in enumerate(rows, 1):
            yield f"{source}, row {number}", row
    except Exception as error:  # the hub's, the file readers' and the HTTP library's
        raise QuantdockError(f"{source} could not be read: {first_line(error)}") from error


def _text_of(record: Any, tokenizer: Any, place: str) -> str:
    fields = record if isinstance(record, dict) else {"text": record, "messages": record}
    for key in _CHAT_KEYS:
        if isinstance(fields.get(key), list):
            return render_chat([_message(each, place) for each in fields[key]], tokenizer, place)
    for key in _TEXT_KEYS:
        if key in fields and isinstance(fields[key], str | None):
            return fields[key] or ""
    found = ", ".join(record) if isinstance(record, dict) else type(record).__name__
    raise QuantdockError(f'{place} has no "text" string or "messages" list (found: {found})')


def _message(message: Any, place: str) -> dict[str, str]:
    if isinstance(message, dict):
        role = message.get("role", message.get("from"))
        content = message.get("content", message.get("value")) or ""
        if isinstance(content, list):
            content = "".join(str(p.get("text", "")) for p in content if isinstance(p, dict))
        if isinstance(role, str) and isinstance(content, str):
            return {"role": _ROLES.get(role, role), "content": content}
    raise QuantdockError(f'{place}: each message needs a "role" and a "content"')


def render_chat(
    messages: list[dict[str, str]], tokenizer: Any, place: str, open_answer: bool = False
) -> str:
    """As the model's chat template writes it, or as plain paragraphs if it has none."""
    if not tokenizer.chat_template or not messages:
        return "\n\n".join(message["content"] for message in messages)
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=open_answer
        )
    except Exception as error:  # templates raise what they like
        raise QuantdockError(
            f"{place}: the chat template refused it: {first_line(error)}"
        ) from error
