"""A packed matrix, or a dense vector, in a form that gradients can move."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from quantdock.quantize.distillation import ranks
from quantdock.quantize.rounding.grid import split_groups
from quantdock.weight import AFFINE, Weight
from quantdock.weight.packing import pack_bits, unpack_bits

WIDEST_MOVING = 4  # bits; finer codes gain nothing by it
_POSITION_BITS = 15


class Adjusted(nn.Module):
    """Numbers that change by a trained multiple of ``units``, and are stored as ``dtype``."""

    def __init__(self, start: Tensor, dtype: torch.dtype, units: Tensor | None = None) -> None:
        super().__init__()
        self.start, self.dtype = start.float(), dtype
        self.units = self.start if units is None else units
        self.change = nn.Parameter(torch.zeros_like(self.start))

    def stored(self) -> Tensor:
        return torch.addcmul(self.start, self.units, self.change).to(self.dtype)

    def forward(self, like: Tensor) -> Tensor:
        """Training skips the file's type, in which gradients might overflow."""
        if not torch.is_grad_enabled():
            return self.stored().to(like.dtype)
        return torch.addcmul(self.start, self.units, self.change).to(like.dtype)


class TrainedWeight(nn.Module):
    """Decodes the matrix each time that it is called. Its codes are held in one of three ways.

    - Moving, if there is a ``rate``: each has a position, in 16 bits, whose whole part is its
      level's rank.
    - Fixed and roomy: their levels, decoded once.
    - Fixed: packed.
    """

    positions: Tensor | None

    def __init__(
        self,
        weight: Weight,
        dtype: torch.dtype,
        scales: Adjusted | None,
        input_scales: Adjusted | None,
        rate: Tensor | None,
        is_roomy: bool,
    ) -> None:
        super().__init__()
        self.scales, self.input_scales, self.dtype = scales, input_scales, dtype
        self.rate = rate  # of a level, that a typical position moves in the next backward pass
        moves = rate is not None
        self._columns, self._shift = weight.columns, _POSITION_BITS - weight.bits
        self._size = weight.columns if weight.layout.has_trellis else weight.group_size
        self._order = None if weight.gather is None else weight.column_of_input()
        self._turns = None if weight.rotation is None else weight.rotation.matrices().to(dtype)
        self._is_affine, self._decoded = weight.decoding == AFFINE, None
        self._is_bytes = weight.codes.dtype == torch.uint8  # EXL3's are packed already
        self.register_buffer("positions", self._positions_of(weight) if moves else None)
        if is_roomy and not moves:
            self._decoded = self._turned(_levels(weight).to(dtype))
        if moves:
            weight = replace(weight, codes=weight.codes[:, :0].clone())
        elif self._is_bytes:
            # On the CPU if only the file will need them.
            words = pack_bits(weight.codes, weight.bits)
            weight = replace(weight, codes=words.cpu() if is_roomy else words)
        self._weight = weight

    def _positions_of(self, weight: Weight) -> Tensor:
        places = weight.codes
        if weight.codebook is not None:
            self._ladder, self._codes = weight.codebook.to(self.dtype).sort(stable=True)
            places = self._codes.argsort()[places.int()]
        return (places.short() << self._shift) + (1 << self._shift - 1)

    def _held(self) -> Weight:
        weight = self._weight
        codes = weight.codes.to(weight.scales.device)
        if self.positions is not None:
            places = self.positions >> self._shift
            codes = (places if self._is_affine else self._codes[places.int()]).to(torch.uint8)
        elif self._is_bytes:
            codes = unpack_bits(codes, weight.bits)[:, : self._columns]
        return replace(weight, codes=codes)

    def weight(self) -> Weight:
        """As it stands."""
        weight = self._held()
        if self.scales is not None:
            weight = replace(weight, scales=self.scales.stored())
        if self.input_scales is not None and weight.rotation is not None:
            rotation = replace(weight.rotation, input_scales=self.input_scales.stored())
            weight = replace(weight, rotation=rotation)
        return weight

    def moving_levels(self) -> Tensor:
        assert self.positions is not None
        places = self.positions >> self._shift
        if (zeros := self._weight.zeros) is None:
            return self._ladder[places.int()]
        levels = split_groups(places, self._size) - zeros[..., None].to(self.dtype)
        return levels.flatten(1)[:, : self._columns].contiguous()

    def _turned(self, levels: Tensor) -> Tensor:
        """Out of the rotated basis. Scales can follow, as a group has one and is turned alone."""
        if self._turns is None:
            return levels
        groups = levels.unflatten(1, (len(self._turns), -1))
        return torch.einsum("ngi,gij->ngj", groups, self._turns).flatten(1)

    def forward(self, anchor: Tensor) -> Tensor:
        """``anchor`` is empty. It has the type to compute in, and makes autograd come here."""
        if (levels := self._decoded) is None:
            is_moving = self.positions is not None
            levels = _Moving.apply(anchor, self) if is_moving else _levels(self._held())
            levels = self._turned(levels.to(self.dtype))
        scales = self._weight.scales if self.scales is None else self.scales(anchor)
        scales = scales.to(self.dtype).view(len(levels), -1, 1)
        matrix = (split_groups(levels, self._size) * scales).flatten(1)
        if matrix.shape[1] != self._columns:
            matrix = matrix[:, : self._columns]
        if (rotation := self._weight.rotation) is not None:
            inputs = (
                rotation.input_scales if self.input_scales is None else self.input_scales(anchor)
            )
            matrix = matrix * inputs.to(self.dtype)
        return matrix if self._order is None else matrix.index_select(1, self._order)

    def move(self, gradient: Tensor) -> None:
        """Adam's step without its state, which would be four times the size of the model.

        A position sums its steps anyway, and rows and columns show how large a gradient is usual.
        """
        assert self.positions is not None and self.rate is not None
        steps = gradient / _lengths(gradient, 0)
        size = (1 << self._shift) * math.sqrt(self._columns)
        moved = torch.addcmul(self.positions, steps, self.rate / _lengths(steps, 1), value=-size)
        self.positions.copy_(moved.round_().clamp_(0, (1 << _POSITION_BITS) - 1))


class _Moving(torch.autograd.Function):
    """Passes straight through the rounding, and spends each gradient as soon as it is known."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, layer: TrainedWeight) -> Tensor:
        context.layer = layer
        return layer.moving_levels()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None]:
        context.layer.move(ranks.summed(gradient))
        return None, None


def _levels(weight: Weight) -> Tensor:
    return replace(weight, scales=torch.ones_like(weight.scales)).decode()


def _lengths(matrix: Tensor, axis: int) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(matrix, 2, axis, True, dtype=torch.float32)
    return lengths.clamp_(min=1e-30)
