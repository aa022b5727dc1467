"""A checkpoint in object storage: its headers, and single tensors, through vLLM's own client."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from quantdock.checkpoint.store.tensors import Header, TensorFiles, safetensors_header
from quantdock.errors import QuantdockError, first_line

T = TypeVar("T")

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100 << 20  # the safetensors format's own limit
_SURVEYED = (".qzeros", ".g_idx")  # the reader looks at all of these before anything is loaded


class ObjectFiles(TensorFiles):
    """``folder`` is where vLLM has copied the small files that lie under ``uri``."""

    def __init__(self, uri: str, folder: Path, *, packed: bool = False) -> None:
        from vllm.transformers_utils.runai_utils import list_safetensors

        root = uri.rstrip("/") + "/"
        self.uris = {folder / each.removeprefix(root): each for each in list_safetensors(root)}
        if not self.uris:
            raise QuantdockError(f"{uri} has no weights: expected *.safetensors files")
        self._contents: dict[Path, dict[str, Header]] = {}
        self._offsets: dict[tuple[Path, str], int] = {}
        self._surveyed: dict[str, Tensor] = {}
        self._client: Any = None
        self._read_headers()
        super().__init__(folder, packed=packed)

    def contents(self, path: Path) -> dict[str, Header]:
        if path not in self._contents:
            raise QuantdockError(f"{path.name} is missing from the storage")
        return self._contents[path]

    def load(self, name: str) -> Tensor:
        if not name.endswith(_SURVEYED):
            return super().load(name)
        if not self._surveyed:  # in one request: a mixture of experts has tens of thousands
            self._surveyed = self._load([each for each in self.headers if each.endswith(_SURVEYED)])
        return self._surveyed[name]

    def beside(self, stream: Iterable[T]) -> Iterator[T]:
        """Lets us read while vLLM does. Closing one client would cancel the other's requests."""
        from runai_model_streamer import FileStreamer

        self._surveyed = {}
        with FileStreamer() as self._client:
            try:
                yield from stream
            finally:
                self._client = None

    def _load_stored(self, path: Path, name: str, place: int | None) -> Tensor:
        header = self._contents[path][name]
        shape = header.shape if place is None else header.shape[1:]
        size = math.prod(shape) * header.dtype.itemsize
        (data,) = self._read([(path, self._offsets[path, name] + (place or 0) * size, size)])
        return data.view(header.dtype).view(shape)

    def _listed(self, folder: Path) -> Iterable[Path]:
        return (path for path in self.uris if path.parent == folder)

    def _exists(self, path: Path) -> bool:
        return path in self.uris

    def _read_headers(self) -> None:
        paths = list(self.uris)
        starts = self._read([(path, 0, _LENGTH_BYTES) for path in paths])
        lengths = [int.from_bytes(start.numpy().tobytes(), "little") for start in starts]
        for path, length in zip(paths, lengths, strict=True):
            if length > _MAX_HEADER_BYTES:
                raise QuantdockError(f"{self.uris[path]} is not a safetensors file")
        texts = self._read([(p, _LENGTH_BYTES, n) for p, n in zip(paths, lengths, strict=True)])
        for path, text in zip(paths, texts, strict=True):
            entries = json.loads(text.numpy().tobytes())
            entries.pop("__metadata__", None)
            self._contents[path] = {}
            for name, entry in entries.items():
                header = safetensors_header(path, name, entry["shape"], entry["dtype"])
                self._contents[path][name] = header
                self._offsets[path, name] = _LENGTH_BYTES + len(text) + entry["data_offsets"][0]

    def _load(self, names: Sequence[str]) -> dict[str, Tensor]:
        headers = {name: self.headers[name] for name in names}
        ranges = [(h.path, self._offsets[h.path, name], h.nbytes) for name, h in headers.items()]
        return {
            name: data.view(header.dtype).view(header.shape)
            for (name, header), data in zip(headers.items(), self._read(ranges), strict=True)
        }

    def _read(self, ranges: Sequence[tuple[Path, int, int]]) -> list[Tensor]:
        """The bytes at each (file, offset, size)."""
        from runai_model_streamer import FileChunks, FileStreamer

        found = [torch.empty(0, dtype=torch.uint8, device="cpu")] * len(ranges)
        requests = [
            FileChunks.contiguous(i, self.uris[path], offset, [size])
            for i, (path, offset, size) in enumerate(ranges)
            if size
        ]
        try:
            with nullcontext(self._client) if self._client else FileStreamer() as streamer:
                streamer.stream_files(requests)
                for i, _, data in streamer.get_chunks():
                    found[i] = data.flatten().clone()
        except Exception as error:  # the client raises bare exceptions
            raise QuantdockError(
                f"{self.uris[ranges[0][0]]} could not be read ({first_line(error)})"
            ) from error
        return found
