"""The text or chat in one record, in each of the layouts that training tools write."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from quantdock.errors import QuantdockError

Message = dict[str, str]

_TEXTS = ("text", "content")
_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question")
_INPUTS = ("input", "context")  # what Alpaca and Dolly append to the instruction
_ANSWERS = ("output", "completion", "response", "answer")
_SYSTEMS = ("system", "system_prompt")
_KNOWN = (*_TEXTS, *_CHATS, *_PROMPTS, *_INPUTS, *_ANSWERS, *_SYSTEMS, "history")
_ROLES = {"human": "user", **dict.fromkeys(["gpt", "chatgpt", "bot", "model"], "assistant")}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    place: str = field(compare=False)


Document = str | Chat


def length_of(document: Document) -> int:
    return sum(map(len, _parts(document)))


def columns_of(record: Any) -> str:
    return ", ".join(filter(None, record)) if isinstance(record, dict) else ""


def is_read(name: str, column: str | None) -> bool:
    """Whether a column of this name can be part of a document."""
    if column is None:
        return _plain(name) in _KNOWN
    return _plain(name) in {_plain(column), *map(_plain, column.split(",")), *_SYSTEMS}


def documents_in(record: Any, column: str | None, place: str) -> Iterator[Document]:
    """One, which is "" for an empty record; or many, for an object that wraps a list of records."""
    if not isinstance(record, dict):
        yield _document(record, {}, place, "it")
        return
    fields = {_plain(name): value for name, value in record.items()}
    found = _named(record, fields, column, place) if column else _recognised(record, fields, place)
    if found is not None:
        yield found
        return
    lists = [each for each in record.values() if _is_list_of_objects(each)]
    if len(lists) != 1 or not any(is_read(name, column) for name in lists[0][0]):
        wanted = f"column {column!r}" if column else "column that is known to hold text or a chat"
        raise QuantdockError(
            f"{place} has no {wanted}; its columns are {columns_of(record) or 'none'}: "
            "name one with --column"
        )
    if _first_of(lists[0][0], ("role", "from")) is not None:
        yield _chat(lists[0], fields, place)
        return
    for number, entry in enumerate(lists[0], 1):
        yield from documents_in(entry, column, f"{place}, entry {number}")


def _plain(name: str) -> str:
    return name.strip().lower()


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [])


def _first_of(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if _is_filled(fields.get(name))), None)


def _named(
    record: dict[str, Any], fields: dict[str, Any], column: str, place: str
) -> Document | None:
    """One column, or a prompt's and an answer's with a comma between them."""
    if _plain(column) in fields:
        return _document(record.get(column, fields[_plain(column)]), fields, place, column)
    prompt, _, answer = map(_plain, column.partition(","))
    if not (answer and prompt in fields and answer in fields):
        return None
    return _exchange(fields[prompt], fields[answer], fields, place)


def _recognised(record: dict[str, Any], fields: dict[str, Any], place: str) -> Document | None:
    prompts = [name for name in _PROMPTS if name in fields] or {"input"} & fields.keys()
    found: list[tuple[str, Document]] = [
        (name, _document(value, fields, place, name))
        for name, value in record.items()
        if _plain(name) in _CHATS + _TEXTS and isinstance(value, str | list | None)
    ]
    for prompt, answer in product(prompts, [name for name in _ANSWERS if name in fields]):
        request, extra = fields[prompt], _first_of(fields, _INPUTS)
        if prompt != "input" and isinstance(extra, str) and isinstance(request, str | None):
            request = f"{request}\n\n{extra}" if request else extra
        found.append((f"{prompt},{answer}", _exchange(request, fields[answer], fields, place)))
    if not found:
        return None
    filled = sorted((each for each in found if each[1]), key=lambda each: isinstance(each[1], str))
    if not all(_says_the_same(filled[0][1], other) for _, other in filled[1:]):
        choices = " or ".join(f"--column {name}" for name, _ in filled)
        raise QuantdockError(
            f"{place} has several columns that could be the text, among {columns_of(record)}: "
            f"pass {choices}"
        )
    return filled[0][1] if filled else ""


def _parts(document: Document) -> list[str]:
    return [document] if isinstance(document, str) else [m["content"] for m in document.messages]


def _says_the_same(first: Document, other: Document) -> bool:
    """Many data sets keep a chat and, beside it, the same chat written out as text."""
    if isinstance(first, str):
        return first == other
    turns = [m["content"] for m in first.messages if m["role"] != "system"]
    lines = {line.strip() for turn in turns for line in turn.split("\n")}
    whole = "\n".join(_parts(other))
    return all(line in whole for line in lines)


def _document(value: Any, fields: dict[str, Any], place: str, name: str) -> Document:
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|from|content|value)"', value):
        with suppress(ValueError, RecursionError):  # a table holds a chat as JSON
            value = json.loads(value)
    if isinstance(value, list):
        return _chat(value, fields, place)
    if not _is_filled(value):
        return ""
    if not isinstance(value, str):
        raise QuantdockError(f"{place}: {name} holds {value!r:.40}, which is no text and no chat")
    if _plain(name) in _CHATS and value.lstrip().startswith("["):
        raise QuantdockError(f"{place}: {name} is not a list of messages in JSON")
    text = _cleaned(value)
    return text if text.endswith("\n") else text + "\n"


def _exchange(prompt: Any, answer: Any, fields: dict[str, Any], place: str) -> Document:
    def turn(role: str, value: Any) -> list[Any]:
        return value if _is_list_of_objects(value) else [{"role": role, "content": value}]

    history = fields.get("history")
    earlier = history if isinstance(history, list) else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
        raise QuantdockError(f"{place}: history is not a list of prompts, each with its answer")
    pairs = [*earlier, [prompt, answer]]
    messages = [m for ask, reply in pairs for m in turn("user", ask) + turn("assistant", reply)]
    return _chat(messages, fields, place)


def _chat(entries: list[Any], fields: dict[str, Any], place: str) -> Document:
    messages = [_message(entry, place) for entry in entries]
    if not any(message["content"].strip() for message in messages):
        return ""
    system = _first_of(fields, _SYSTEMS)
    if isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _cleaned(system)})
    return Chat(messages, place)


def _message(entry: Any, place: str) -> Message:
    fields = {_plain(k): v for k, v in entry.items()} if isinstance(entry, dict) else {}
    keys = ("content", "value", "text")
    role, content = _first_of(fields, ("role", "from")), _first_of(fields, keys)
    if isinstance(content, list):  # parts, of which pictures and sounds have no text
        texts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "".join(text for text in texts if isinstance(text, str))
    has_content = fields.keys() & {*keys, "tool_calls", "function_call"}
    if not (
        isinstance(role, str) and has_content and isinstance(content, str | int | float | None)
    ):
        raise QuantdockError(
            f'{place}: each message needs a "role" and a "content", '
            f"but one has {columns_of(entry) or repr(entry)[:40]}"
        )
    text = "" if content is None else _cleaned(str(content))
    return {"role": _ROLES.get(_plain(role), _plain(role)), "content": text}


def _cleaned(text: str) -> str:
    """As a text file would hold it. JSON can also spell half of a character."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)
