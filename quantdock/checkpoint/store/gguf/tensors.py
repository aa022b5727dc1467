"""A GGUF file's tensors under the model's own names, where each packed matrix is one tensor."""

from pathlib import Path

import torch
from torch import Tensor

from quantdock.checkpoint.store.gguf import LINK
from quantdock.checkpoint.store.gguf.architectures import model_config
from quantdock.checkpoint.store.gguf.entries import FLOATS, Entry
from quantdock.checkpoint.store.gguf.header import read_contents
from quantdock.checkpoint.store.gguf.undoing import own_tensors
from quantdock.checkpoint.store.tensors import BLOCKS, BlocksHeader, Header, Origin, TensorFiles
from quantdock.errors import QuantdockError, naming


class GgufFiles(TensorFiles):
    """``folder`` is one that ``folder_of`` made."""

    is_translated = True

    def __init__(self, folder: Path) -> None:
        if not (link := folder / LINK).is_symlink():
            raise QuantdockError(f"{folder} lacks its link to a GGUF file: give that file itself")
        self._contents = read_contents(link.readlink())
        with naming(self._contents.path):
            entries = own_tensors(self._contents, model_config(self._contents))
        self._entries: dict[str, Entry] = {}
        self.headers, self._overruled = {}, {}
        for name, entry in entries.items():
            if entry.is_packed and len(entry.shape) == 2 and name.endswith(".weight"):
                name = name.removesuffix("weight") + BLOCKS
            else:
                entry = entry.decoded()
            self._entries[name], self.headers[name] = entry, _header(entry)

    def load(self, name: str) -> Tensor:
        return self._entries[name].load().contiguous()

    def contents(self, path: Path) -> dict[str, Header]:
        own = (each for each in self._contents.tensors.values() if each.path == path)
        return {
            each.name: Header((*each.shape[:-1], each.row_bytes), torch.uint8, path) for each in own
        }


def _header(entry: Entry) -> Header:
    path, origin = entry.stored.path, Origin(entry.stored.name)
    if not entry.is_packed:
        return Header(entry.shape, FLOATS[entry.kind], path, origin=origin)
    shape = entry.shape[0], entry.stored.row_bytes
    return BlocksHeader(shape, torch.uint8, path, True, origin, entry.kind, entry.inputs)
