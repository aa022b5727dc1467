"""What stands in a Transformers model where it had dense matrices."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quantdock.checkpoint.formats import write_layer
from quantdock.layers.linear import QuantLinear

# Gate, up and down, as checkpoints name them.
EXPERT_PROJECTIONS = (("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj"))


class LinearSlot(nn.Module):
    """Empty while Transformers loads and places the rest of the model; then it gets ``layer``."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.layer: QuantLinear | None = None
        self.saved_as: str | None = None  # the format of its entries in a state dict

    @property
    def weight(self) -> Tensor:
        """Models read a dtype or device from this. It has no elements, so using it fails loudly."""
        if self.layer is None:
            return torch.empty(0)
        part = self.layer.parts[0]
        return torch.empty(0, dtype=part.dtype, device=part.device)

    @property
    def bias(self) -> Tensor | None:
        return None if self.layer is None else self.layer.bias

    def forward(self, x: Tensor) -> Tensor:
        assert self.layer is not None
        part = self.layer.parts[0]
        if x.device == part.device and x.dtype == part.dtype:
            return self.layer.forward(x)
        # A layer that the device map left on the CPU runs there, instead of being copied each call.
        return self.layer.forward(x.to(part.device, part.dtype)).to(x.device, x.dtype)

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> Any:  # type: ignore[override]
        """The layer as a checkpoint stores it, which is what makes ``save_pretrained`` work."""
        destination = {} if destination is None else destination
        if self.layer is not None and self.saved_as is not None:
            tensors = write_layer(self.saved_as, self.layer.parts[0].unpack())
            # Copies: fused layers share a rotation, and Transformers refuses shared memory.
            destination.update({prefix + suffix: t.clone() for suffix, t in tensors.items()})
            if self.bias is not None:
                destination[prefix + "bias"] = self.bias.detach()
        return destination


class ExpertSlots(nn.ModuleList):
    """For Transformers 5's stacked experts. The layers stay apart, so their widths may differ."""

    def __init__(self, experts: list[Mapping[str, LinearSlot]], stacked: nn.Module) -> None:
        super().__init__(nn.ModuleDict(expert) for expert in experts)
        self._activate = stacked._apply_gate  # the model's own, on gate and up side by side

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        result = torch.zeros_like(x)
        for index in top_k_index[top_k_index < len(self)].unique().tolist():
            rows, slots = (top_k_index == index).nonzero(as_tuple=True)
            gate, up, down = self[index].children()
            inputs = x[rows]
            hidden = self._activate(torch.cat([gate(inputs), up(inputs)], -1))  # type: ignore[operator]
            result.index_add_(
                0, rows, (down(hidden) * top_k_weights[rows, slots, None]).to(x.dtype)
            )
        return result
