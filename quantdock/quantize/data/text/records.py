"""The records of a file, a folder or a hub data set, each with its place for error messages."""

import glob
import os
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from quantdock.checkpoint.write.model_files import is_licence
from quantdock.errors import QuantdockError, first_line, refuse_lfs_pointer
from quantdock.quantize.data.text.decoding import pieces, suffix_of
from quantdock.quantize.data.text.delimited import delimited_records
from quantdock.quantize.data.text.json_values import json_records, opens_with_an_object
from quantdock.quantize.data.text.layouts import is_read

Records = Generator[tuple[str, Any], None, None]

HUB_PREFIX = "hf:"

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_COLUMNAR = (".parquet", ".arrow")
_PLAIN = (".txt", ".text", ".md", ".rst")
_NOT_READ = (".tar", ".tgz", ".7z", ".rar", ".pdf", ".doc", ".docx", ".xls", ".xlsx", ".ods")
_ABOUT_THE_DATA = re.compile(r"README(\.\w+)?|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
_BATCH_ROWS = 64
_LONGEST_CELL = 16_000_000  # characters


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
            yield from delimited_records(path, chain([start], rest), column)
        elif suffix in _JSON or opens_with_an_object(start):
            yield from json_records(path, start, rest)
        elif column is not None:
            raise QuantdockError(f"{path} is plain text, which has no column {column!r}")
        else:
            yield from ((str(path), PlainText(piece)) for piece in chain([start], rest))
    except QuantdockError:
        raise
    except Exception as error:  # each decompressor has errors of its own, as has each reader
        raise QuantdockError(f"{path} could not be read: {first_line(error)}") from error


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
                    values = compute.utf8_slice_codeunits(values, 0, _LONGEST_CELL)
                cells[name] = values
            for row in range(len(batch)):
                yield {name: values[row].as_py() for name, values in cells.items()}
    finally:
        default_memory_pool().release_unused()
