"""A folder's weight files: which ones count, what is in them, and one tensor at a time."""

import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from quantdock.checkpoint.store import gguf
from quantdock.checkpoint.store.files import read_json
from quantdock.checkpoint.store.leftovers import is_recomputed, may_sit_on_a_packed_layer
from quantdock.errors import DamagedFile, QuantdockError, first_line, refuse_lfs_pointer

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_NOT_WEIGHTS = re.compile(r"\.|adapter_|training_args|optimizer|scheduler|scaler|rng_state")
_SHARD_NUMBER = re.compile(r"-\d+-of-(\d+)(?=\.\w+$)")
BLOCKS = "gguf_blocks"  # in place of "weight"
_OPEN_FILES = 8  # opening one parses its whole header


class Origin(NamedTuple):
    """Of a tensor that no file holds under its own name."""

    name: str  # of the stored one that it comes from
    place: int | None = None  # in that one, if it is a stack
    is_transposed: bool = False


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    dtype: torch.dtype
    path: Path
    listed: bool = True  # False for a tensor that a shard holds and the index omits
    origin: Origin | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def cut_from(self, stored: Tensor) -> Tensor:
        """Given all of its origin."""
        place = self.origin and self.origin.place
        return self.shaped(stored if place is None else stored[place])

    def shaped(self, stored: Tensor) -> Tensor:
        if self.origin is None:
            return stored
        return (stored.T.contiguous() if self.origin.is_transposed else stored).reshape(self.shape)


@dataclass(frozen=True)
class BlocksHeader(Header):
    """Of a GGUF file's packed matrix, as uint8 [outputs, bytes]."""

    kind: str = ""
    inputs: Tensor | None = None  # the stored column of each, unless they are in order


def holds_codes(name: str, header: Header) -> bool:
    """Every format keeps its codes in a matrix of integers or of one-byte floats."""
    is_plain = header.dtype.is_floating_point and header.dtype.itemsize > 1
    is_table = is_recomputed(name) or may_sit_on_a_packed_layer(name.rpartition(".")[2])
    return len(header.shape) > 1 and not (is_plain or is_table or header.dtype == torch.bool)


def safetensors_header(path: Path, name: str, shape: Sequence[int], dtype: str) -> Header:
    if dtype not in _DTYPES:
        raise QuantdockError(f"{path}: {name} has the unsupported type {dtype}")
    return Header(tuple(shape), _DTYPES[dtype], path)


class TensorFiles:
    """With ``packed``, a quantized file wins over a dense one that was left in the same folder.

    ``pattern`` limits the choice to the files whose names match it.
    """

    is_translated = False  # whether no host could read even the dense tensors by itself

    def __init__(self, folder: Path, *, packed: bool = False, pattern: str = "*") -> None:
        self._load_pickle = lru_cache(1)(_load_pickle)
        self._open_safetensors = lru_cache(_OPEN_FILES)(_open_safetensors)
        self.headers: dict[str, Header] = {}
        self._overruled: dict[Path, list[str]] = {}
        for headers in self._candidates(Path(folder), pattern):
            if not packed or any(holds_codes(*each) for each in headers.items()):
                self.headers = headers
                break
            self.headers = self.headers or headers
        if not self.headers:
            expected = "*.safetensors or *.bin" if pattern == "*" else pattern
            hint = gguf.hint(Path(folder))
            raise QuantdockError(f"{folder} has no weights: expected {expected} files{hint}")

    @property
    def paths(self) -> list[Path]:
        return sorted({header.path for header in self.headers.values()})

    @property
    def overruled(self) -> list[str]:
        """Old tensors in the model's shards, in whose place the index lists others."""
        return [name for path in self.paths for name in self._overruled.get(path, ())]

    def load(self, name: str) -> Tensor:
        header = self.headers[name]
        stored, place, _ = header.origin or Origin(name)
        return header.shaped(self._load_stored(header.path, stored, place))

    def contents(self, path: Path) -> dict[str, Header]:
        """All that one file holds, whether the model uses it or not."""
        try:
            with path.open("rb") as file:
                refuse_lfs_pointer(path, file.read(64))
            if path.suffix == ".safetensors":
                opened = self._open_safetensors(path)
                slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
                return {
                    name: safetensors_header(path, name, each.get_shape(), each.get_dtype())
                    for name, each in slices.items()
                }
        except OSError as error:
            raise QuantdockError(f"{path}: {error.strerror or error}") from error
        tensors = self._load_pickle(path)
        return {name: Header(tuple(t.shape), t.dtype, path) for name, t in tensors.items()}

    def _load_stored(self, path: Path, name: str, place: int | None) -> Tensor:
        if path.suffix != ".safetensors":
            whole = self._load_pickle(path)[name]
            tensor = whole if place is None else whole[place]
            return tensor.clone(memory_format=torch.contiguous_format)
        try:
            with torch.device("cpu"):
                if place is None:
                    tensor = self._open_safetensors(path).get_tensor(name)
                else:  # mapped for a moment, because reading would take the whole stack
                    tensor = safe_open(path, "pt").get_slice(name)[place].clone()
        except (SafetensorError, OSError) as error:
            raise DamagedFile(f"{path} ends inside {name}: copy the file again") from error
        return tensor

    def _listed(self, folder: Path) -> Iterable[Path]:
        return folder.glob("*")

    def _exists(self, path: Path) -> bool:
        return path.exists()

    def _candidates(self, folder: Path, pattern: str) -> Iterator[dict[str, Header]]:
        """Each set of files that could be the model, the likeliest first."""
        stale: QuantdockError | None = None
        found = False
        listed = [
            p for p in self._listed(folder) if p.match(pattern) and not _NOT_WEIGHTS.match(p.name)
        ]
        for stem, suffix in ("model", ".safetensors"), ("pytorch_model", ".bin"), ("model", ".pt"):
            paths = {p for p in listed if p.suffix == suffix}
            indexes = set(folder.glob(f"*{suffix}.index.json"))
            indexes &= set(folder.glob(f"{pattern}.index.json"))
            for index in sorted(indexes, key=lambda p: (not p.name.startswith(stem), p)):
                shard_of = _read_index(index)
                shards = set(shard_of.values())
                if any(map(self._exists, shards)):
                    found, paths = True, paths - shards
                    yield self._indexed(index, shard_of)
                else:  # quantizers often copy the dense model's index along
                    stale = QuantdockError(f"{index} lists {min(shards).name}, which is missing")
            standard = {p for p in paths if _SHARD_NUMBER.sub("", p.name) == stem + suffix}
            single = standard & {folder / (stem + suffix)}
            for group in single, standard - single, paths - standard:
                if group:
                    found = True
                    yield self._merged(sorted(group))
        if stale and not found:
            raise stale

    def _indexed(self, index: Path, shard_of: dict[str, Path]) -> dict[str, Header]:
        contents = {shard: self.contents(shard) for shard in sorted(set(shard_of.values()))}
        headers: dict[str, Header] = {}
        for name, shard in shard_of.items():
            if name not in contents[shard]:
                raise QuantdockError(f"{shard} lacks {name}, which {index.name} places there")
        every = {name: header for held in contents.values() for name, header in held.items()}
        superseded = _superseded(every, shard_of)
        for shard, held in contents.items():
            stale = {n for n in held if n in superseded or shard_of.get(n, shard) != shard}
            self._overruled[shard] = sorted(stale)
            for name in (name for name in held if name not in stale):
                if name in headers:
                    raise QuantdockError(
                        f"{headers[name].path} and {shard.name} both hold {name}, and "
                        f"{index.name} does not say which is right"
                    )
                headers[name] = replace(held[name], listed=name in shard_of)
        return headers

    def _merged(self, paths: list[Path]) -> dict[str, Header]:
        headers: dict[str, Header] = {}
        for path in paths:
            numbered = _SHARD_NUMBER.search(path.name)
            if numbered and len(paths) < int(numbered[1]):
                raise QuantdockError(
                    f"{path} is one of {int(numbered[1])} shards, but only {len(paths)} are there"
                )
            for name, header in self.contents(path).items():
                if name in headers:
                    raise QuantdockError(
                        f"{headers[name].path} and {path.name} both hold {name}: "
                        f"remove one, or name the right one model{path.suffix}"
                    )
                headers[name] = header
        return headers


def _superseded(headers: Mapping[str, Header], index: Mapping[str, Path]) -> set[str]:
    """Of the tensors that an index omits, those of a layer that it lists in its other form."""

    def packed(names: Iterable[str]) -> set[str]:
        return {name.rpartition(".")[0] for name in names if holds_codes(name, headers[name])}

    if not (unlisted := headers.keys() - index.keys()):
        return set()
    now_packed, once_packed, stale = packed(index), packed(unlisted), set()
    for name in unlisted:
        layer, _, suffix = name.rpartition(".")
        if layer in now_packed:
            is_stale = suffix.startswith("weight") and f"{layer}.weight" in unlisted
        else:
            is_stale = layer in once_packed and f"{layer}.weight" in index
        if is_stale and not may_sit_on_a_packed_layer(suffix):
            stale.add(name)
    return stale


def _read_index(index: Path) -> dict[str, Path]:
    shards = read_json(index).get("weight_map")
    if not (
        isinstance(shards, dict) and shards and all(isinstance(s, str) for s in shards.values())
    ):
        raise QuantdockError(f"{index} has no weight_map from tensor names to files")
    for shard in set(shards.values()):
        # By name, not by resolving: the hub's cache is all links. Windows rules know both slashes.
        path = PureWindowsPath(shard)
        if path.anchor or ".." in path.parts or not shard.isprintable() or len(shard) > 255:
            raise QuantdockError(f"{index} points outside its folder, to {shard!r}")
    return {name: index.parent / shard for name, shard in shards.items()}


def _open_safetensors(path: Path) -> Any:
    try:
        # Read, not mapped: mapped pages would count as memory until the whole file was done.
        return safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise DamagedFile(
            f"{path} is truncated or damaged ({first_line(error)}): download or copy it again"
        ) from error


def _load_pickle(path: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # unpickling damaged bytes can raise anything
        raise QuantdockError(
            f"{path} is damaged, or holds pickled code, which is never run ({type(error).__name__})"
        ) from error
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in tensors.items()
    ):
        raise QuantdockError(f"{path} is not a state dict: it holds more than named tensors")
    return tensors
