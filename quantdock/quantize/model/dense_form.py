"""A checkpoint of any format as the tensors that `convert --to dense` would write, one by one."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantdock.checkpoint.config.names import is_embedding, usual_name
from quantdock.checkpoint.read.layouts.plans import fitted
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import dense_tensors, own_dtype
from quantdock.modeling.placement import dense_stacks


class DenseForm:
    """Nothing is kept: a tensor is read, checked and decoded each time that it is asked for."""

    def __init__(self, folder: Path, model: Any, zero_points: str | None = None) -> None:
        self.checkpoint = source = fitted(Checkpoint(folder, zero_points=zero_points), model)
        source.check_dense_values()
        source.check_scales()
        self._dtype, self._stacks = own_dtype(source), dense_stacks(model, source)
        # Of each tensor: the layer or tensor that it is decoded from, or a stack's first.
        self.origins = {stack.name: next(iter(stack.views)) for stack in self._stacks}
        self.tensors = {stack.name: _empty(stack.shape, self._dtype) for stack in self._stacks}
        stacked = {layer for stack in self._stacks for layer in stack.views}
        for stored in (*source.layers, *source.dense_names):
            if stored not in stacked:
                name, shape = _name_and_shape(source, stored)
                is_decoded = stored in source.layers or stored in source.scaled
                dtype = self._dtype if is_decoded else source.files.headers[stored].dtype
                self.origins[name], self.tensors[name] = stored, _empty(shape, dtype)

    def read(self, name: str) -> Tensor:
        origin, stacks = self.origins[name], [s for s in self._stacks if s.name == name]
        ((_, tensor),) = dense_tensors(self.checkpoint, [origin], self._dtype, stacks, False)
        return tensor

    @property
    def precision(self) -> str:
        """Of the source: its format, or the dtype of most of a dense one's weights."""
        if self.checkpoint.spec:
            return self.checkpoint.describe()
        counts = Counter[torch.dtype]()
        for tensor in self.tensors.values():
            counts[tensor.dtype] += tensor.numel()
        return str(counts.most_common(1)[0][0]).removeprefix("torch.")


def _name_and_shape(source: Checkpoint, stored: str) -> tuple[str, tuple[int, ...]]:
    if (layer := source.layers.get(stored)) is None:
        return stored, source.files.headers[stored].shape
    shape = layer.out_features, layer.in_features
    is_conv1d = source.config.get("model_type") == "gpt2" and ".c_" in stored
    is_transposed = is_embedding(stored) or is_conv1d
    return f"{usual_name(stored)}.weight", shape[::-1] if is_transposed else shape


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
