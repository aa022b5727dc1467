"""What the chooser and the operator ask of a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantdock.kernels.activation import Activation
from quantdock.weight import (
    AFFINE,
    EXL3_HASHES,
    FP8,
    INTEGER_LEVELS,
    MXFP4,
    NO_ROTATION,
    NVFP4,
    OFFSETS,
    TRELLIS,
    WIDE_LEVELS,
    Layout,
    Weight,
    check_levels,
)

DENSE_BITS = 16
GATE_ROWS = 8  # for run_experts, so many rows of the gate and of `up` take turns
# By decoding, those that our CPU kernel has. The GPU's differ only a little.
DECODED_WIDTHS: dict[int, Sequence[int]] = {
    **dict.fromkeys((AFFINE, OFFSETS), (2, 3, 4, 5, 6, 8)),
    **dict.fromkeys((INTEGER_LEVELS, TRELLIS), (2, 3, 4)),
    **dict.fromkeys((NVFP4, MXFP4, WIDE_LEVELS), (4,)),
    **dict.fromkeys(EXL3_HASHES, range(1, 9)),
    FP8: (8,),
}

Unpacked = dict[str, Any]  # fields of a Weight


def dense_layout(out_features: int, in_features: int) -> Layout:
    """The layout of a matrix that is not quantized, such as a dense expert among packed ones."""
    return Layout(
        DENSE_BITS, in_features, out_features, in_features, in_features, 0, 0, NO_ROTATION
    )


def check_codebook(weight: Weight) -> None:
    if weight.codebook is not None and weight.decoding == INTEGER_LEVELS:
        check_levels(weight.codebook)


class StackedProjection(NamedTuple):
    """One projection of several experts: ``pack``'s tensors and the bias, with an axis in front.

    With ``slots``, the kernel's ``cached_tensors`` lie in a cache: their first axis may have any
    stride, and an expert's place on it is ``slots[expert]``.
    """

    tensors: list[Tensor]
    layout: Layout
    bias: Tensor | None = None
    slots: Tensor | None = None


class Norm(NamedTuple):
    """A layer's inputs are ``rms_norm(x + residual) * scales``."""

    residual: Tensor
    scales: Tensor
    epsilon: float


class Kernel(ABC):
    """Stateless: all that a layer needs is in the tensors from ``pack`` and in its ``Layout``."""

    name: str
    stacks = True  # whether experts' packed tensors can be stacked for multiply_routed
    routes_on_host = True  # multiply_routed reads the routing there, which no CUDA graph can
    fuses_experts = False  # whether it has run_experts
    cached_tensors = 0  # how many of pack's first tensors it can read from a cache of experts
    rounds = False  # whether it is only for those who ask for 8-bit activations

    @abstractmethod
    def refusal(self, layout: Layout, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why it cannot run such a layer on activations of ``device`` and ``dtype``, or None."""

    @abstractmethod
    def pack(self, weight: Weight, dtype: torch.dtype) -> list[Tensor]:
        """Repack once, gather and rotation included.

        The weight need not lie on the device that the kernel was chosen for. The tensors may then
        be moved there as they are, whole or an expert at a time.
        """

    def pack_several(self, weights: Sequence[Weight], dtype: torch.dtype) -> list[list[Tensor]]:
        """``pack`` for each of some weights of one layout. The results may share memory."""
        return [self.pack(weight, dtype) for weight in weights]

    def pack_dense(self, matrix: Tensor) -> list[Tensor]:
        """Like ``pack``, for a ``dense_layout``. The matrix has the activations' dtype."""
        raise NotImplementedError

    @abstractmethod
    def unpack(self, packed: Sequence[Tensor], layout: Layout) -> Unpacked:
        """The codes, and the scales, zeros, offsets and super-blocks that ``pack`` was given.

        Scales wider than float16 must be exact only beside offsets or super-blocks. Those may come
        back narrower, or not at all.
        """

    @abstractmethod
    def multiply(
        self, x: Tensor, packed: Sequence[Tensor], layout: Layout, bias: Tensor | None
    ) -> Tensor:
        """Contiguous [M, in_features] to a new [M, N] of the same dtype. M may be zero."""

    def looks_up(self, layout: Layout) -> bool:
        """Whether such a layer can use ``look_up``, and so be an embedding as well as a head."""
        return False

    def look_up(
        self, token_ids: Tensor, packed: Sequence[Tensor], layout: Layout, dtype: torch.dtype
    ) -> Tensor:
        """The dense weight's rows ``token_ids`` (contiguous int64 [M]): a new [M, in_features]."""
        raise NotImplementedError

    def fuses_gate(self, layout: Layout, device: torch.device) -> bool:
        """Whether such a layer can use ``multiply_gated``."""
        return False

    def multiply_gated(
        self,
        x: Tensor,
        packed: Sequence[Tensor],
        layout: Layout,
        bias: Tensor | None,
        gate: Activation,
    ) -> Tensor:
        """``gate`` of the two halves of ``multiply``'s outputs, the gate's being first."""
        return gate.apply(*self.multiply(x, packed, layout, bias).chunk(2, 1))

    def fuses_norm(self, layout: Layout, device: torch.device) -> bool:
        """Whether such a layer gains by ``multiply_normed``."""
        return False

    def multiply_normed(
        self,
        x: Tensor,
        norm: Norm,
        packed: Sequence[Tensor],
        layout: Layout,
        bias: Tensor | None,
        gate: Activation | None,
    ) -> tuple[Tensor, Tensor]:
        """``multiply``, or ``multiply_gated``, behind a norm. It also gives the new residual."""
        total = x.float() + norm.residual
        x = torch.rms_norm(total, x.shape[1:], norm.scales.float(), norm.epsilon).to(x.dtype)
        if gate:
            return self.multiply_gated(x, packed, layout, bias, gate), total.to(x.dtype)
        return self.multiply(x, packed, layout, bias), total.to(x.dtype)

    def multiply_routed(
        self,
        x: Tensor,
        experts: Tensor,
        stacked: Sequence[Tensor],
        layout: Layout,
        slots: Tensor | None = None,
    ) -> Tensor:
        """Row m times each expert in ``experts[m]`` (int32 [M, top_k]), giving [M, top_k, N].

        ``stacked`` and ``slots`` are as in ``StackedProjection``. A negative expert gives zeros.
        """
        result = x.new_zeros(*experts.shape, layout.out_features)
        for expert in experts[experts >= 0].unique().tolist():
            rows, choices = (experts == expert).nonzero(as_tuple=True)
            slot = expert if slots is None else int(slots[expert])
            packed = [t[slot if i < self.cached_tensors else expert] for i, t in enumerate(stacked)]
            result[rows, choices] = self.multiply(x[rows], packed, layout, None)
        return result

    def run_experts(
        self,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        up: StackedProjection,
        down: StackedProjection,
        activation: Activation,
    ) -> Tensor:
        """Both projections, the activation, and the sum by ``weights`` [M, top_k].

        ``up`` includes the gate if it has twice as many outputs as ``down`` has inputs.
        """
        raise NotImplementedError

    def dry_run(self) -> AbstractContextManager[None]:
        """Calls made inside may give garbage, and leave ready whatever they need compiled."""
        return nullcontext()

    def batch_sizes(self, max_tokens: int) -> list[int]:
        """In rising order, enough of them for a dry run of every batch of up to ``max_tokens``."""
        return [max_tokens]
