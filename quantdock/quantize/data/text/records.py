"""The records of a file, a folder or a hub data set, each with its place for error messages.

``datasets`` reads tables and hub data sets. Local JSON goes to ``json`` instead: version 5.2 of
``datasets`` holds a whole array in memory, and fails on a record of 100 MB.
"""

import csv
import glob
import json
import os
import re
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from quantdock.checkpoint.store.files import first_line, refuse_lfs_pointer
from quantdock.checkpoint.write.companions import is_licence
from quantdock.errors import CheckpointWarning, QuantdockError
from quantdock.quantize.data.text.decoding import encoding_of, pieces, suffix_of
from quantdock.quantize.data.text.layouts import is_read

Records = Generator[tuple[str, Any], None, None]

HUB_PREFIX = "hf:"
LONGEST_RECORD = 16_000_000  # characters

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_COLUMNAR = (".parquet", ".arrow")
_PLAIN = (".txt", ".text", ".md", ".rst")
_NOT_READ = (".tar", ".tgz", ".7z", ".rar", ".pdf", ".doc", ".docx", ".xls", ".xlsx", ".ods")
_ABOUT_THE_DATA = re.compile(r"README(\.\w+)?|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
_LINES_ABOVE_HEADER = 20
_NO_SEPARATOR = "\x1f"
_BATCH_ROWS = 64


class PlainText(str):
    """A stretch of a text file, which may end in mid-line."""


def records_of(location: str, column: str | None) -> Records:
    if location.startswith(HUB_PREFIX):
        yield from _hub_records(location)
        return
    path = Path(os.path.expanduser(location))
    if not path.is_dir():
        yield from _file_records(path, column)
        return
    for file in _files_in(path):
        last = None
        with closing(_file_records(file, column)) as stream:
            for place, last in stream:
                yield place, last
        if isinstance(last, PlainText) and not last.endswith("\n"):
            yield str(file), PlainText("\n")


def _hub_records(location: str) -> Records:
    from datasets import load_dataset

    name, config, split, *_ = [*location.removeprefix(HUB_PREFIX).split(":"), "", ""]
    try:
        rows = load_dataset(name, config or None, split=split or "train", streaming=True)
        for number, row in enumerate(rows.decode(False), 1):
            yield f"{location}, row {number}", row
    except Exception as error:  # the hub's, the file readers' and the HTTP library's
        raise QuantdockError(f"{location} could not be read: {first_line(error)}") from error


def _files_in(folder: Path) -> list[Path]:
    known = _PLAIN + _TABLES + _JSON + _COLUMNAR
    files = [
        path
        for path in folder.rglob("*")
        if path.is_file()
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
        and not (_ABOUT_THE_DATA.fullmatch(path.name) or is_licence(path.name))
        and suffix_of(path) in known
    ]
    if not files:
        raise QuantdockError(f"{folder} has no file that ends in {', '.join(known)}")
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(12), str(path)))


def _file_records(path: Path, column: str | None) -> Records:
    if (suffix := suffix_of(path)) in _NOT_READ:
        raise QuantdockError(
            f"{path} is a {suffix} file: unpack it, or save it as text, CSV, JSON Lines or Parquet"
        )
    try:
        if suffix in _COLUMNAR:
            with path.open("rb") as file:
                refuse_lfs_pointer(path, file.read(64))
            yield from _columnar_records(path, suffix, column)
            return
        rest = pieces(path)
        start = next(rest, "")
        if suffix in _TABLES:
            yield from _table_records(path, start, column)
        elif suffix in _JSON or _opens_with_an_object(start):
            yield from _json_records(path, start, rest)
        elif column is not None:
            raise QuantdockError(f"{path} is plain text, which has no column {column!r}")
        else:
            yield from ((str(path), PlainText(piece)) for piece in chain([start], rest))
    except QuantdockError:
        raise
    except Exception as error:  # each decompressor has errors of its own, as has each reader
        raise QuantdockError(f"{path} could not be read: {first_line(error)}") from error


def _warn_of_the_limit(place: str) -> None:
    warnings.warn(
        f"{place} is longer than the limit of {LONGEST_RECORD:,} characters: "
        "using its start, and nothing after it in that file",
        CheckpointWarning,
        stacklevel=2,
    )


def _opens_with_an_object(start: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(start.lstrip().partition("\n")[0]), dict)
    return False


def _json_records(path: Path, text: str, rest: Iterator[str]) -> Records:
    """One value after another, however they are laid out in lines, or the entries of one list."""
    decode, line, position = json.JSONDecoder().raw_decode, 1, 0
    in_list = text.lstrip().startswith("[")
    with suppress(ValueError, RecursionError):  # with a list on each line, each is a chat
        in_list = in_list and not text.lstrip()[decode(text.lstrip())[1] :].strip()
    if in_list:
        position = text.index("[") + 1
        line += text.count("\n", 0, position)
    between = re.compile(r"[\s,\]]*" if in_list else r"[\s,]*")
    while True:
        start = position + len(between.match(text, position)[0])  # type: ignore[index]
        line += text.count("\n", position, start)
        place = f"{path}, line {line}"
        try:
            record, position = decode(text, start)
        except json.JSONDecodeError as error:
            needs_more = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            text, position = text[start:], 0
            if needs_more and len(text) > LONGEST_RECORD:
                yield place, _start_of(text[:LONGEST_RECORD])
                return _warn_of_the_limit(place)
            if needs_more and (more := next(rest, "")):
                text += more
                continue
            if text:
                raise QuantdockError(f"{place} is not JSON: {error.msg.lower()}") from None
            return None
        line += text.count("\n", start, position)
        yield place, record


def _start_of(text: str) -> Any:
    from pydantic_core import from_json

    record = from_json(text, allow_partial="trailing-strings")
    # The last of many short messages was cut off anywhere, perhaps before its content.
    for entries in record.values() if isinstance(record, dict) else [record]:
        if isinstance(entries, list) and entries and len(str(entries[-1])) < len(text) // 16:
            entries.pop()
    return record


def _table_records(path: Path, start: str, column: str | None) -> Records:
    from datasets import Features, IterableDataset, Value

    top = [line[:4096] for line in start.split("\n", _LINES_ABOVE_HEADER)[:_LINES_ABOVE_HEADER]]
    above, separator, header = _find_header(top, column)
    if twice := [name for name in header if header.count(name) > 1 and is_read(name, column)]:
        raise QuantdockError(f"{path} has two columns named {twice[0]}: {', '.join(header)}")
    # A spare column catches the cells that pandas would drop, or take for an index.
    names = [str(number) for number in range(len(header) + 1)]
    table = IterableDataset.from_csv(
        glob.escape(str(path.absolute())),
        features=Features(dict.fromkeys(names, Value("string"))),
        column_names=names,
        header=None,
        skiprows=above,
        sep=separator,
        encoding=encoding_of(path),
        na_filter=False,
        skip_blank_lines=False,
        chunksize=_BATCH_ROWS,
    )
    for number, row in enumerate(_rows(table), above + 1):
        *cells, spare = (cell or "" for cell in row.values())
        if spare.strip():
            raise QuantdockError(
                f"{path}, row {number} has more cells than the {len(header)} columns: "
                f"put text that holds {separator!r} in quotes"
            )
        bare = [cell.replace("\ufeff", "").strip() for cell in cells]
        if any(bare) and bare != header:
            yield f"{path}, row {number}", dict(zip(header, cells, strict=True))


def _find_header(top: list[str], column: str | None) -> tuple[int, str, list[str]]:
    """The first line that names a column of text; without one, the first that looks like a row."""
    found = []
    for number, line in enumerate(top):
        split = {s: [c.strip() for c in next(csv.reader([line], delimiter=s))] for s in ",;\t|"}
        separator = max(split, key=lambda each: len(split[each]))
        cells = split[separator]
        named = sum(map(bool, cells))
        rank = any(is_read(cell, column) for cell in cells), named > 1, named > 0, -number
        found.append((rank, (number, separator if len(cells) > 1 else _NO_SEPARATOR, cells)))
    return max(found)[1]


def _columnar_records(path: Path, suffix: str, column: str | None) -> Records:
    from datasets import IterableDataset, load_dataset

    pattern = glob.escape(str(path.absolute()))
    if suffix == ".arrow":
        table = load_dataset("arrow", data_files=pattern, split="train", streaming=True)
        names = list(table.features)
    else:
        names = list(IterableDataset.from_parquet(pattern).features)
        wanted = [name for name in names if is_read(name, column)] or names[:1]
        table = IterableDataset.from_parquet(pattern, columns=wanted, batch_size=_BATCH_ROWS)
    for number, row in enumerate(_rows(table), 1):
        yield f"{path}, row {number}", dict.fromkeys(names) | row


def _rows(table: Any) -> Iterator[dict[str, Any]]:
    """Long cells are cut while Arrow holds them, before Python makes its own copy."""
    from pyarrow import compute, default_memory_pool, types

    try:
        for batch in table.with_format("arrow").iter(_BATCH_ROWS):
            cells = {}
            for name, values in zip(batch.column_names, batch.columns, strict=True):
                if types.is_string(values.type) or types.is_large_string(values.type):
                    values = compute.utf8_slice_codeunits(values, 0, LONGEST_RECORD)
                cells[name] = values
            for row in range(len(batch)):
                yield {name: values[row].as_py() for name, values in cells.items()}
    finally:
        default_memory_pool().release_unused()
