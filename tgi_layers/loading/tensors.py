"""A checkpoint behind the safetensors interface that TGI's ``Weights`` reads. Imports no TGI."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantdock.checkpoint.config.names import TOKEN_ROWS, has_token_rows, is_embedding
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.errors import QuantdockError
from quantdock.weight import Weight


class TensorSource:
    """Notes what the model reads, so that nothing that matters is left behind unnoticed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._layers = {
            f"{name.removesuffix(TOKEN_ROWS)}.weight": name for name in checkpoint.layers
        }
        self.names = [*checkpoint.dense_names, *self._layers]
        self.read: set[str] = set()

    def packed_layer(self, tensor_name: str) -> str | None:
        return self._layers.get(tensor_name)

    def weight(self, layer: str, device: torch.device) -> Weight:
        self.read.add(layer)
        return self.checkpoint.weight(layer, device)

    def get_tensor(self, name: str) -> Tensor:
        if (layer := self.packed_layer(name)) is None:
            self.read.add(name)
            return self.checkpoint.tensor(name)
        if has_token_rows(layer):
            return self.weight(layer, torch.device("cpu")).dequantize()
        # Anything else that bypasses the loader may also expect a transposed or reordered matrix.
        if not is_embedding(layer):
            model_type = self.checkpoint.config.get("model_type")
            raise QuantdockError(
                f"TGI's {model_type} model takes only a dense {layer}, and this one is packed: "
                "serve it with vLLM"
            )
        return self.weight(layer, torch.device("cpu")).dequantize().T.contiguous()

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self, name)

    def shape(self, name: str) -> list[int]:
        layer = self.packed_layer(name)
        shape = list(self.checkpoint.shape(layer or name))
        return shape[::-1] if layer and is_embedding(layer) else shape


@dataclass(frozen=True)
class _Slice:
    source: TensorSource
    name: str

    def get_shape(self) -> list[int]:
        return self.source.shape(self.name)

    def __getitem__(self, index: Any) -> Tensor:
        whole = self.source.get_tensor(self.name)
        part = whole[index]
        # A view would keep every rank's share alive.
        return part if part.numel() == whole.numel() else part.clone()
