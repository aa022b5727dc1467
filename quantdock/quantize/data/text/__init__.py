"""The one reader of text, for calibration and for scoring. It needs neither torch nor a model."""

import os
from collections.abc import Sequence
from contextlib import closing
from itertools import cycle
from pathlib import Path

from quantdock.errors import QuantdockError
from quantdock.quantize.data.text.layouts import Chat, Document, columns_of, documents_in, length_of
from quantdock.quantize.data.text.records import HUB_PREFIX, PlainText, records_of

__all__ = ["Chat", "Document", "TextSource", "characters_for", "cut", "sources_of"]

_FEWEST_CHARACTERS = 4_000_000
_CHARACTERS_PER_TOKEN = 64  # four make a token, and windows are drawn from sixteen times the need


def characters_for(tokens: int) -> int:
    """How much of a source to read for a job of this many tokens."""
    return max(_FEWEST_CHARACTERS, _CHARACTERS_PER_TOKEN * tokens)


class TextSource:
    """A file, a folder or ``hf:NAME[:CONFIG[:SPLIT]]``, read only from its start."""

    def __init__(self, location: str | Path, column: str | None = None):
        self.location, self.column = str(location), column
        self.is_on_hub = self.location.startswith(HUB_PREFIX)
        self._path = Path(os.path.expanduser(location))
        self._read: dict[int, list[Document]] = {}
        if not self.is_on_hub and not (self.location and self._path.exists()):
            raise QuantdockError(
                f"{location}: no such file; for a hub data set write hf:NAME[:CONFIG[:SPLIT]]"
            )

    def __str__(self) -> str:
        return self.location

    @property
    def name(self) -> str:
        """For the terminal."""
        return self.location if self.is_on_hub else Path(os.path.abspath(self._path)).name

    @property
    def public_name(self) -> str:
        """For files that get published. Even a file's own name can be a person's."""
        name = self.location.removeprefix(HUB_PREFIX).partition(":")[0]
        is_public = self.is_on_hub and not os.path.exists(os.path.expanduser(name))
        return self.location if is_public else "local text"

    def check(self) -> None:
        """Find mistakes before any slow work. A pipe can be read only once, so it must wait."""
        if self.is_on_hub or self._path.is_file() or self._path.is_dir():
            self.documents(characters_for(0))

    def documents(self, characters: int) -> list[Document]:
        """The first ones, cut off at that length. Strings join up into one running text."""
        if characters not in self._read:
            self._read = {characters: self._first(characters)}
        return self._read[characters]

    def _first(self, room: int) -> list[Document]:
        found: list[Document] = []
        columns, has_text = "", False
        # Closed at once: a reader that waits in mid-file holds on to its buffers.
        with closing(records_of(self.location, self.column)) as stream:
            for place, record in stream:
                columns = columns or columns_of(record)
                is_plain = isinstance(record, PlainText)
                for document in [record] if is_plain else documents_in(record, self.column, place):
                    found.append(cut(document, room))
                    room -= length_of(document)
                    has_text = has_text or isinstance(document, Chat) or bool(document.strip())
                    if room <= 0:
                        break
                if room <= 0:
                    break
        if not has_text:
            hint = f"; its columns are {columns}: name one with --column" if columns else ""
            raise QuantdockError(f"{self} holds no text where it was looked for{hint}")
        return found


def sources_of(locations: Sequence[str], columns: Sequence[str]) -> list[TextSource]:
    """From the flags --calibration and --column."""
    if columns and not locations:
        raise QuantdockError("--column names a column of --calibration: give that too")
    if len(columns) not in (0, 1, len(locations)):
        raise QuantdockError(
            f"--column is given {len(columns)} times and --calibration {len(locations)}: give one "
            "for all sources, or one for each, with '' where a source needs none"
        )
    return [TextSource(each, name or None) for each, name in zip(locations, cycle(columns or [""]))]


def cut(document: Document, room: int) -> Document:
    if length_of(document) <= room:
        return document
    if isinstance(document, str):
        return type(document)(document[:room])
    messages = []
    for message in document.messages:
        if room > 0:
            messages.append(message | {"content": message["content"][:room]})
        room -= len(message["content"])
    return Chat(messages, document.place)
