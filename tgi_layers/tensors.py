"""A checkpoint behind the safetensors interface that TGI's ``Weights`` reads. Imports no TGI."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from quantdock.checkpoint.reader import Checkpoint
from quantdock.checkpoint.spec import is_embedding
from quantdock.errors import QuantdockError
from quantdock.weight import Weight

_BLOCK = re.compile(r"\.layers\.(\d+)\.")


class TensorSource:
    """Notes what the model reads, so that nothing that matters is left behind unnoticed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.names = [*checkpoint.dense_names, *(f"{name}.weight" for name in checkpoint.layers)]
        self._read: set[str] = set()

    @property
    def was_read(self) -> bool:
        return bool(self._read)

    def packed_layer(self, tensor_name: str) -> str | None:
        layer = tensor_name.removesuffix(".weight")
        return layer if layer != tensor_name and layer in self.checkpoint.layers else None

    def weight(self, layer: str, device: torch.device) -> Weight:
        self._read.add(layer)
        return self.checkpoint.weight(layer, device)

    def get_tensor(self, name: str) -> Tensor:
        if (layer := self.packed_layer(name)) is None:
            self._read.add(name)
            return self.checkpoint.tensor(name)
        # Anything else that bypasses the loader may also expect a transposed or reordered matrix.
        if not is_embedding(layer):
            family = self.checkpoint.config.get("model_type")
            raise QuantdockError(
                f"TGI's {family} model takes only a dense {layer}, and this one is packed: "
                "serve it with vLLM"
            )
        return self.weight(layer, torch.device("cpu")).dequantize().T.contiguous()

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self, name)

    def shape(self, name: str) -> list[int]:
        if (layer := self.packed_layer(name)) is None:
            return list(self.checkpoint.files.headers[name].shape)
        info = self.checkpoint.layers[layer]
        shape = [info.out_features, info.in_features]
        return shape[::-1] if is_embedding(layer) else shape

    def check_nothing_is_lost(self) -> None:
        """Call it on the first rank, the only one that reads every bias."""
        layers = self.checkpoint.layers
        unread = [name for name in layers if name not in self._read and not self._is_draft(name)]
        biases = {f"{name}.bias" for name in layers if name in self._read} - self._read
        self.checkpoint.drop_unplaced([*unread, *(name for name in self.names if name in biases)])

    def _is_draft(self, layer: str) -> bool:
        """DeepSeek stores layers for speculation after its last one."""
        config, block = self.checkpoint.config, _BLOCK.search(layer)
        if block is None or not config.get("num_nextn_predict_layers"):
            return False
        return bool(int(block[1]) >= config["num_hidden_layers"])

    def check_shapes(self) -> None:
        """TGI compares none with the config, and fails only at the first request, if at all."""
        try:
            config = AutoConfig.for_model(**self.checkpoint.config)
            with torch.device("meta"):
                expected = AutoModelForCausalLM.from_config(config).state_dict()
        except Exception:  # of any kind, for an architecture that only TGI knows
            return
        for name in self.names:
            if name in expected and (wanted := list(expected[name].shape)) != self.shape(name):
                raise QuantdockError(
                    f"{self.checkpoint.folder}: {name} is {self.shape(name)}, but config.json says "
                    f"{wanted}: check that it belongs to these weights"
                )


@dataclass(frozen=True)
class _Slice:
    source: TensorSource
    name: str

    def get_shape(self) -> list[int]:
        return self.source.shape(self.name)

    def __getitem__(self, index: Any) -> Tensor:
        whole = self.source.get_tensor(self.name)
        part = whole[index]
        return (
            part if part.numel() == whole.numel() else part.clone()
        )  # a rank keeps only its share
