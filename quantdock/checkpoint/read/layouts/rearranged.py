"""A checkpoint under other names, where each layer is some rows of the stored ones."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.store.tensors import Origin
from quantdock.errors import QuantdockError
from quantdock.weight import Weight
from quantdock.weight.sharding import join_outputs, select_outputs


class Piece(NamedTuple):
    module: str  # as stored
    rows: Tensor | None = None  # None for all


Plan = Mapping[str, Sequence[Piece]]  # the outputs of each new module, in order


def weight_shape(checkpoint: Checkpoint, module: str) -> tuple[int, ...] | None:
    if (layer := checkpoint.layers.get(module)) is not None:
        return layer.out_features, layer.in_features
    header = checkpoint.files.headers.get(f"{module}.weight")
    return header.shape if header else None


class Rearranged(Checkpoint):
    """No number changes. A layer stays packed if all of its pieces are."""

    def __init__(self, stored: Checkpoint, plan: Plan, left_out: Collection[str] = ()) -> None:
        vars(self).update(vars(stored))
        self._source, self._plan = stored, plan
        self.files = copy.copy(stored.files)
        self.files.headers, self.scaled = dict(stored.files.headers), dict(stored.scaled)
        self.layers, self._made = dict(stored.layers), set[str]()
        dense, used = set(stored.dense_names), set(left_out)
        for module, pieces in plan.items():
            parts = [piece.module for piece in pieces]
            weights = [part if part in stored.layers else f"{part}.weight" for part in parts]
            if all(part in stored.layers for part in parts):
                self._add_layer_of(module, pieces)
            else:
                self._add_tensor_of(f"{module}.weight", weights, pieces)
            if dense.issuperset(biases := [f"{part}.bias" for part in parts]):
                self._add_tensor_of(f"{module}.bias", biases, pieces)
                used.update(biases)
            used.update(weights)
        self.dense_names = [n for n in (*stored.dense_names, *sorted(self._made)) if n not in used]
        self.layers = {name: each for name, each in self.layers.items() if name not in used}
        self.scaled = {name: each for name, each in self.scaled.items() if name not in used}

    def weights(
        self,
        name: str,
        device: torch.device | str = "cpu",
        tensors: Mapping[str, Tensor] | None = None,
    ) -> list[Weight]:
        if name not in self._plan:
            return self._source.weights(name, device, tensors)
        parts = []
        for module, rows in self._plan[name]:
            weight = self._source.weight(module, device, tensors)
            parts.append(weight if rows is None else select_outputs(weight, rows.to(device)))
        return join_outputs(parts)

    def tensor(self, name: str) -> Tensor:
        if name not in self._made:
            return self._source.tensor(name)
        (owner, _, suffix), source, parts = name.rpartition("."), self._source, []
        for module, rows in self._plan[owner]:
            is_packed = suffix == "weight" and module in source.layers
            whole = source.dequantized(module) if is_packed else source.tensor(f"{module}.{suffix}")
            parts.append(whole if rows is None else whole[rows])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _add_layer_of(self, module: str, pieces: Sequence[Piece]) -> None:
        infos = [self._source.layers[piece.module] for piece in pieces]
        outputs, _ = self._joined(module, [(i.out_features, i.in_features) for i in infos], pieces)
        stored_outputs = sum(info.out_features for info in infos)
        self.layers[module] = infos[0]._replace(
            out_features=outputs,
            nbytes=sum(info.nbytes for info in infos) * outputs // stored_outputs,
            tensor_names=tuple(name for info in infos for name in info.tensor_names),
        )

    def _add_tensor_of(self, name: str, parts: Sequence[str], pieces: Sequence[Piece]) -> None:
        source, headers = self._source, self.files.headers
        first = next(part for part in parts if part not in source.layers)
        shape = self._joined(name, list(map(source.shape, parts)), pieces)
        origin = headers[first].origin or Origin(first)
        headers[name] = replace(headers[first], shape=shape, origin=origin)
        self._made.add(name)
        if any(part in source.layers or part in source.scaled for part in parts):
            self.scaled[name] = first

    def _joined(
        self, name: str, shapes: Sequence[tuple[int, ...]], pieces: Sequence[Piece]
    ) -> tuple[int, ...]:
        if len({shape[1:] for shape in shapes}) > 1 or () in shapes:
            raise QuantdockError(
                f"{self.folder}: the parts of {name} have shapes that do not fit together: "
                + ", ".join(str(list(shape)) for shape in shapes)
            )
        pairs = zip(shapes, pieces, strict=True)
        return sum(s[0] if p.rows is None else len(p.rows) for s, p in pairs), *shapes[0][1:]
