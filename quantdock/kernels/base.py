"""What the chooser and the operator ask of a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from quantdock.weight import Layout, Weight


class Kernel(ABC):
    """Stateless: all that a layer needs is in the tensors from ``pack`` and in its ``Layout``."""

    name: str
    stacks = True  # whether experts' packed tensors can be stacked for multiply_routed

    @abstractmethod
    def refusal(self, layout: Layout, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this kernel cannot run such a layer on ``dtype`` activations, or None if it can."""

    def is_default(self, layout: Layout, device: torch.device) -> bool:
        """Whether to use it without being asked for by name."""
        return True

    @abstractmethod
    def pack(self, weight: Weight, dtype: torch.dtype) -> list[Tensor]:
        """Repack once, on the weight's device, gather and rotation included."""

    @abstractmethod
    def unpack(
        self, packed: Sequence[Tensor], layout: Layout
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The codes, scales and zeros given to ``pack``. Only float16 scales must be exact."""

    @abstractmethod
    def multiply(
        self, x: Tensor, packed: Sequence[Tensor], layout: Layout, bias: Tensor | None
    ) -> Tensor:
        """Contiguous [M, in_features] to a new [M, N] of the same dtype. M may be zero."""

    def multiply_routed(
        self, x: Tensor, experts: Tensor, stacked: Sequence[Tensor], layout: Layout
    ) -> Tensor:
        """Row m times each expert in ``experts[m]`` (int32 [M, top_k]), giving [M, top_k, N].

        ``stacked`` is ``pack``'s tensors with a leading expert axis. A negative expert gives zeros.
        This version reads the routing on the host, so a CUDA graph cannot capture it.
        """
        result = x.new_zeros(*experts.shape, layout.out_features)
        for expert in experts[experts >= 0].unique().tolist():
            rows, slots = (experts == expert).nonzero(as_tuple=True)
            packed = [tensor[expert] for tensor in stacked]
            result[rows, slots] = self.multiply(x[rows], packed, layout, None)
        return result
