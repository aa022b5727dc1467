"""A file's bytes, compressed or not, as pieces of text."""

import codecs
import io
import json
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from fsspec.compression import compr
from fsspec.utils import infer_compression

from quantdock.errors import QuantdockError, refuse_lfs_pointer

_PIECE_BYTES = 1 << 20


def suffix_of(path: Path) -> str:
    """That of the file inside, for a compressed one."""
    if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        if len(names) != 1:
            raise QuantdockError(f"{path} holds {len(names)} files: unpack it, and give the folder")
        return Path(names[0]).suffix.lower()
    return (Path(path.stem) if infer_compression(path.name) else path).suffix.lower()


def pieces(path: Path) -> Iterator[str]:
    """With line ends as ``\\n``, and without the byte-order marks that joined files have inside."""
    advice = "save it as UTF-8 text, CSV, JSON Lines or Parquet"
    with path.open("rb") as stored:
        file = compr[infer_compression(path.name)](stored, mode="r")
        data, line = file.read(_PIECE_BYTES), 1
        refuse_lfs_pointer(path, data)
        characters = codecs.getincrementaldecoder(json.detect_encoding(data))()
        decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        while True:
            try:
                text = decoder.decode(data, final=not data).replace("\ufeff", "")
            except UnicodeDecodeError as error:
                line += error.object[: error.start].count(b"\n")
                raise QuantdockError(
                    f"{path}, line {line} is not {error.encoding.upper()} text: {advice}"
                ) from error
            if line == 1 and "\0" in text[:256]:
                raise QuantdockError(f"{path} holds zero bytes, which text does not: {advice}")
            line += text.count("\n")
            if text:
                yield text
            if not data:
                return
            data = file.read(_PIECE_BYTES)


def lines_of(pieces: Iterable[str]) -> Iterator[str]:
    """With their ends."""
    unfinished: list[str] = []
    for piece in pieces:
        *whole, rest = piece.split("\n")
        for line in whole:
            yield "".join([*unfinished, line, "\n"])
            unfinished = []
        unfinished.append(rest)
    if any(unfinished):
        yield "".join(unfinished)
