"""The records of a JSON file: one on each line, or the entries of a list of any length."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import ijson

from quantdock.errors import QuantdockError
from quantdock.quantize.data.text.decoding import lines_of

# The compiled one fails on long integers, and on the half characters that cut texts end in.
_PARSER = ijson.get_backend("python")
_NOT_A_NUMBER = re.compile(r'(?<=[^\\]":) ?(NaN|-?Infinity)(?=\s*[,}]|\s*$)')  # as Python writes
_DEPTH = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_EVENTS_HELD = 100_000  # of an object that wraps the records, before they are handed on


def opens_with_an_object(start: str) -> bool:
    return isinstance(_first_line(start), dict)


def json_records(path: Path, start: str, rest: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """``start`` is the file's first piece."""
    pieces, has_more_lines = chain([start], rest), "\n" in start.strip()
    if not start.strip() or (_first_line(start) is not None and has_more_lines):
        return _on_each_line(path, pieces)
    return _streamed(path, pieces)


def _first_line(start: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(start.lstrip().partition("\n")[0].rstrip(", "))
    return None


def _on_each_line(path: Path, pieces: Iterable[str]) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines_of(pieces), 1):
        if line := line.strip().rstrip(","):
            try:
                yield f"{path}, line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise _not_json(f"{path}, line {number}", error.msg) from None


def _streamed(path: Path, pieces: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """The entries of a list, or objects, of which a large one comes in parts."""
    depth, in_list, held, first = 0, False, 0, 0
    builder = ijson.ObjectBuilder()
    for line, event, value in _events(path, pieces):
        before, depth = depth, depth + _DEPTH.get(event, 0)
        if event.endswith("array") and 0 in (before, depth):
            in_list = depth == 1
            continue
        builder.event(event, value)
        held, first = held + 1 + len(str(value)) // 64, first or line
        if depth == in_list:
            yield f"{path}, line {first}", builder.value
            builder, held, first = ijson.ObjectBuilder(), 0, 0
        elif held > _EVENTS_HELD and not in_list and (event, depth) == ("end_map", 2):
            *_, (key, entries) = builder.value.items()
            if isinstance(entries, list) and entries[1:]:
                yield f"{path}, line {first}", builder.value | {key: entries[:-1]}
                del entries[:-1]
                held, first = 0, 0


def _events(path: Path, pieces: Iterable[str]) -> Iterator[tuple[int, str, Any]]:
    """Each with its line."""
    events, line = ijson.sendable_list(), 1
    parser = _PARSER.basic_parse_coro(events, multiple_values=True, use_float=True)
    try:
        for part in (part for piece in pieces for part in re.findall(r".*\n|.+", piece)):
            parser.send(_NOT_A_NUMBER.sub("null", part).encode())
            yield from ((line, event, value) for event, value in events)
            events.clear()
            line += part.endswith("\n")
        parser.close()
    except ijson.IncompleteJSONError:
        raise QuantdockError(
            f"{path} ends on line {line} before its JSON does: it was cut off, so copy it again"
        ) from None
    except (ijson.JSONError, json.JSONDecodeError) as error:
        raise _not_json(f"{path}, line {line}", re.sub(r" at:? .*", "", str(error))) from None
    finally:
        with suppress(ijson.JSONError):  # reading may stop in mid-file
            parser.close()


def _not_json(place: str, reason: str) -> QuantdockError:
    return QuantdockError(f"{place} is not JSON: {reason[:1].lower()}{reason[1:]}")
