"""The rows of a CSV or TSV file, as spreadsheets and scripts write them."""

import csv
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from quantdock.errors import QuantdockError
from quantdock.quantize.data.text.decoding import lines_of
from quantdock.quantize.data.text.layouts import is_read

_LINES_ABOVE_HEADER = 20
_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a separator that no text holds


def delimited_records(
    path: Path, pieces: Iterable[str], column: str | None
) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(sys.maxsize)
    lines = lines_of(pieces)
    if not (top := list(islice(lines, _LINES_ABOVE_HEADER))):
        return
    above, separator, header = _find_header(top, column)
    if twice := [name for name in header if header.count(name) > 1 and is_read(name, column)]:
        raise QuantdockError(f"{path} has two columns named {twice[0]}: {', '.join(header)}")
    rows = _rows(chain(top[above + 1 :], lines), separator, len(header))
    number = above + 1
    try:
        for number, cells in enumerate(rows, above + 2):
            if not (bare := _trimmed(cells)) or bare == header:
                continue
            if len(bare) > len(header):
                raise QuantdockError(
                    f"{path}, row {number} has more cells than the {len(header)} columns: "
                    f"put text that holds {separator!r} in quotes"
                )
            padded = cells + [""] * len(header)
            yield f"{path}, row {number}", dict(zip(header, padded, strict=False))
    except csv.Error as error:
        raise QuantdockError(
            f"{path}, row {number + 1} has a quote that does not close its cell ({error}): the "
            "file was cut off, or a quote inside a cell needs to be doubled"
        ) from None


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells with which a spreadsheet pads a row."""
    bare = [cell.strip() for cell in cells]
    while bare and not bare[-1]:
        bare.pop()
    return bare


def _find_header(top: list[str], column: str | None) -> tuple[int, str, list[str]]:
    """The best line that has only titles above it. A cell of data may say "text" too.

    A title is a line of one cell, or narrower lines that an empty row sets apart.
    """
    found, widest, last = [], 0, 0
    for number, line in enumerate(top):
        split = {each: next(csv.reader([line], delimiter=each)) for each in _SEPARATORS}
        separator = max(split, key=lambda each: (len(_trimmed(split[each])), len(split[each])))
        cells = _trimmed(split[separator])
        if widest <= 1 or (widest < len(cells) and not last):
            rank = any(is_read(cell, column) for cell in cells), min(len(cells), 2), -number
            found.append(
                (rank, (number, separator if split[separator][1:] else _ONE_COLUMN, cells))
            )
        if line.count('"') % 2 and len(cells) > 1:  # the next line is inside a cell
            break
        widest, last = max(widest, len(cells)), len(cells)
    return max(found)[1]


def _rows(lines: Iterator[str], separator: str, columns: int) -> Iterator[list[str]]:
    """Spreadsheets quote a TSV's cells and scripts do not, so there a quote may be just text."""
    taken: list[str] = []
    again: deque[str] = deque()

    def take() -> str | None:
        if line := again.popleft() if again else next(lines, None):
            taken.append(line)
        return line

    def is_a_whole_row(line: str) -> bool:
        return line.count("\t") == columns - 1 and not line.startswith("\t")

    def read_with_quotes() -> list[str] | None:
        try:
            cells = next(csv.reader(iter(take, None), delimiter=separator, strict=True), None)
        except csv.Error:
            if separator in ("\t", _ONE_COLUMN):
                return None
            raise
        filled = [line for line in taken if line.strip()]
        swallowed = separator == "\t" and filled[1:] and all(map(is_a_whole_row, filled))
        return None if swallowed else cells

    while (cells := read_with_quotes()) is not None or taken:
        if cells is None:
            cells = next(csv.reader(taken[:1], delimiter=separator, quoting=csv.QUOTE_NONE))
            again.extendleft(reversed(taken[1:]))
        taken.clear()
        yield cells
