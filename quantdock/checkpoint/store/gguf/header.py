"""A file's metadata and its table of tensors. Each count and offset is checked before use."""

import hashlib
import itertools
import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from quantdock.checkpoint.store.gguf import MAGIC
from quantdock.errors import (
    DamagedFile,
    QuantdockError,
    UnsupportedFormat,
    naming,
    refuse_lfs_pointer,
)

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
MAX_HEADER_BYTES = 64 << 20  # the largest vocabularies take a quarter of that

_WAY_OUT = "the file is truncated or damaged; download or copy it again"
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH_BYTES, _LEAST_ENTRY_BYTES, _MAX_AXES = 8, 13, 4


class StoredTensor(NamedTuple):
    name: str
    kind: str  # such as Q4_K
    shape: tuple[int, ...]  # in torch's order
    path: Path
    offset: int

    @property
    def row_bytes(self) -> int:
        length, nbytes = GGML_QUANT_SIZES[GGMLQuantizationType[self.kind]]
        return self.shape[-1] // length * nbytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Contents:
    metadata: dict[str, Any]  # arrays of numbers are NumPy's
    tensors: dict[str, StoredTensor]
    digest: str  # of the header
    path: Path  # of the first part


def read_contents(path: Path) -> Contents:
    """Of a whole model, given any of its parts."""
    given = _read_part(path)
    count = given.metadata.get("split.count", 1)
    if not isinstance(count, int) or count < 2:
        return given
    if not (found := PART.search(path.name)) or int(found[2]) != count:
        raise QuantdockError(
            f"{path} is one of {count} parts, so its name must end as -00001-of-{count:05}.gguf "
            "does: give the parts their names back"
        )
    parts = []
    for number in range(count):
        each = path.with_name(PART.sub(f"-{number + 1:05}-of-{count:05}", path.name))
        if not each.exists():
            raise DamagedFile(f"{each} is missing: the model has {count} parts")
        parts.append(given if each == path else _read_part(each))
        if not np.array_equal(parts[-1].metadata.get("split.no", -1), number):
            raise DamagedFile(f"{each} is not part {number + 1} of a model, as its name says")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    counts = {len(tensors), sum(len(part.tensors) for part in parts)}
    if counts | {_count_in(part) for part in parts} != {len(tensors)}:
        raise DamagedFile(f"{path}: its parts do not belong together; download them again")
    return Contents(parts[0].metadata, tensors, parts[0].digest, parts[0].path)


def _count_in(part: Contents) -> int | None:
    count = part.metadata.get("split.tensors.count")
    return count if isinstance(count, int) else None


def _read_part(path: Path) -> Contents:
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
            with naming(path):
                return Parser(file, path).contents()
    except OSError as error:
        raise QuantdockError(f"{path}: {error.strerror}") from error


class Parser:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path, self._size = file, path, file.seek(0, 2)
        file.seek(0)
        self._position, self._digest, self._place = 0, hashlib.sha256(), "the header"

    def contents(self) -> Contents:
        if self._size < len(MAGIC) or self._take(len(MAGIC)) != MAGIC:
            raise QuantdockError("it is not a GGUF file: it does not begin with GGUF")
        if (version := self._number("I")) not in (2, 3):
            kind = f"of GGUF version {version}" if version & 0xFFFF else "big-endian"
            raise UnsupportedFormat(f"it is {kind}; little-endian versions 2 and 3 are read")
        tensor_count, key_count = (self._count(_LEAST_ENTRY_BYTES) for _ in range(2))
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._name(metadata, "the metadata")
            metadata[key] = self._value(self._number("I"))
        tensors: dict[str, StoredTensor] = {}
        for _ in range(tensor_count):
            name = self._name(tensors, "the list of tensors")
            tensors[name] = self._tensor(name)
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise DamagedFile("general.alignment is not a power of two")
        start = self._position + -self._position % alignment
        placed = [each._replace(offset=start + each.offset) for each in tensors.values()]
        self._check_places(placed := sorted(placed, key=lambda each: each.offset), alignment)
        tensors = {each.name: each for each in placed}
        return Contents(metadata, tensors, self._digest.hexdigest(), self._path)

    def _check_places(self, tensors: list[StoredTensor], alignment: int) -> None:
        for tensor in tensors:
            if (end := tensor.offset + tensor.nbytes) > self._size:
                raise DamagedFile(
                    f"{tensor.name} ends at byte {end:,}, beyond the file's {self._size:,}: "
                    + _WAY_OUT
                )
        for before, after in itertools.pairwise(tensors):
            if not 0 <= after.offset - before.offset - before.nbytes < alignment:
                raise DamagedFile(f"{after.name} does not begin where {before.name} ends")

    def _tensor(self, name: str) -> StoredTensor:
        if not 0 < (axes := self._number("I")) <= _MAX_AXES:
            raise DamagedFile(f"{name} has {axes:,} axes: {_WAY_OUT}")
        shape = tuple(self._number("Q") for _ in range(axes))[::-1]
        if (number := self._number("I")) not in GGML_QUANT_SIZES:
            raise UnsupportedFormat(f"{name} has the unknown type {number}: take another file")
        kind = GGMLQuantizationType(number)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise DamagedFile(f"{name} is {list(shape)}, which is not whole blocks of {kind.name}")
        return StoredTensor(name, kind.name, shape, self._path, self._number("Q"))

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._number(self._code(kind))
        if (kind := self._number("I")) == GGUFValueType.STRING:
            return [self._string() for _ in range(self._count(_LENGTH_BYTES))]
        size = struct.calcsize(code := f"<{self._code(kind)}")
        return np.frombuffer(self._take(self._count(size) * size), code)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise DamagedFile(f"{self._place} has the unknown type {kind}")
        return _NUMBERS[kind]

    def _name(self, taken: dict[str, Any], place: str) -> str:
        self._place = place
        if len(name := self._string()) > 256 or not name or not name.isprintable():
            raise DamagedFile(f"{place} holds bytes that are no name: {_WAY_OUT}")
        if name in taken:
            raise DamagedFile(f"{place} holds {name} twice")
        self._place = name
        return name

    def _string(self) -> str:
        return self._take(self._count(1)).decode(errors="replace")

    def _count(self, least_bytes: int) -> int:
        count: int = self._number("Q")
        if self._position + count * least_bytes > min(self._size, MAX_HEADER_BYTES):
            room = "the file" if self._size < MAX_HEADER_BYTES else "a header"
            raise DamagedFile(
                f"{self._place} has a count of {count:,}, more than {room} can hold: {_WAY_OUT}"
            )
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, count: int) -> bytes:
        if len(data := self._file.read(count)) < count:
            raise DamagedFile(f"it ends inside {self._place}: {_WAY_OUT}")
        self._position += count
        self._digest.update(data)
        return data
