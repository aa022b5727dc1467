"""A checkpoint whose tensors an engine reads for us, in an order of its own."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from quantdock.checkpoint.read.inventory import LayerInfo
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.errors import QuantdockError
from quantdock.weight import Weight


@dataclass(frozen=True, eq=False)
class PackedLayer:
    """A layer whose tensors have all arrived. It is decoded only if someone asks."""

    checkpoint: Checkpoint
    name: str
    tensors: Mapping[str, Tensor]  # those that are absent are read from the files

    @property
    def info(self) -> LayerInfo:
        return self.checkpoint.layers[self.name]

    def weights(self, device: torch.device | str = "cpu") -> list[Weight]:
        return self.checkpoint.weights(self.name, device, self.tensors)


class Assembler:
    """Gathers each packed layer's tensors, and drops those that the checkpoint does not use.

    ``streamed`` are the files that the engine reads. With ``mapped``, it hands out views of mapped
    files, whose pages would count as memory once touched, so each tensor is read anew instead.
    """

    def __init__(
        self, checkpoint: Checkpoint, streamed: Iterable[Path] = (), *, mapped: bool = False
    ) -> None:
        self.checkpoint, self._mapped = checkpoint, mapped
        self._copies = Counter(n for path in streamed for n in checkpoint.files.contents(path))
        self._dense = set(checkpoint.dense_names)
        self._layers_of = defaultdict[str, list[str]](list)
        for name, layer in checkpoint.layers.items():
            for tensor in layer.tensor_names:
                self._layers_of[tensor].append(name)
        # A tensor that is in no file comes when the one that it is made from does.
        self._made_from = defaultdict[str, list[str]](list)
        for name, header in checkpoint.files.headers.items():
            if header.origin:
                self._made_from[header.origin.name].append(name)
        self._seen: set[str] = set()
        self._gathered: dict[str, dict[str, Tensor | None]] = {}

    def __call__(
        self, tensors: Iterable[tuple[str, Tensor]]
    ) -> Iterator[tuple[str, Tensor | PackedLayer]]:
        """Dense tensors as they come, and each packed layer once whole. It may be called again."""
        known = self._copies, self._made_from, self.checkpoint.files.headers
        for name, tensor in tensors:
            if not any(name in each for each in known):
                yield name, tensor  # from a source of the model's own
            elif self._is_first(name):
                given = None if self._reads_anew(name) else tensor
                yield from self._take(name, given)
                for made in self._made_from.get(name, ()):
                    header = self.checkpoint.files.headers[made]
                    is_at_hand = given is not None and made in self._layers_of
                    yield from self._take(made, header.cut_from(tensor) if is_at_hand else None)

    def check_nothing_is_half_read(self) -> None:
        for layer, gathered in self._gathered.items():
            missing = set(self.checkpoint.layers[layer].tensor_names) - set(gathered)
            raise QuantdockError(f"{min(gathered)} was loaded without {min(missing)}")

    def _take(self, name: str, tensor: Tensor | None) -> Iterator[tuple[str, Tensor | PackedLayer]]:
        source = self.checkpoint
        if name in self._layers_of:
            yield from self._gather(name, tensor)
        elif name in self._dense:
            yield name, source.tensor(name) if tensor is None else source.checked(name, tensor)

    def _reads_anew(self, name: str) -> bool:
        """A stream does not say which of several files a tensor came from, nor scale FP8."""
        return self._mapped or self._copies[name] > 1 or name in self.checkpoint.scaled

    def _is_first(self, name: str) -> bool:
        if self._copies[name] < 2:
            return True
        is_first = name not in self._seen
        self._seen.add(name)
        return is_first

    def _gather(self, name: str, tensor: Tensor | None) -> Iterator[tuple[str, PackedLayer]]:
        if tensor is not None:
            header = self.checkpoint.files.headers[name]
            if (tensor.shape, tensor.dtype) != (header.shape, header.dtype):
                raise QuantdockError(
                    f"{name} is {tensor.dtype} {list(tensor.shape)}, but {self.checkpoint.folder} "
                    f"holds it as {header.dtype} {list(header.shape)}"
                )
            if tensor.is_cuda:  # a loader may reuse its buffer for the next tensor
                tensor = tensor.clone()
        for layer in self._layers_of[name]:
            self._gathered.setdefault(layer, {})[name] = tensor
            if len(self._gathered[layer]) == len(self.checkpoint.layers[layer].tensor_names):
                held = {n: t for n, t in self._gathered.pop(layer).items() if t is not None}
                yield layer, PackedLayer(self.checkpoint, layer, held)
