"""Experts in the CUDA kernel's layout, as native/gpu_experts.h wants them described."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantdock.kernels.activation import Activation
from quantdock.kernels.base import StackedProjection
from quantdock.kernels.cpu.fields import FLOAT_TYPES, Fields, array, double
from quantdock.kernels.cuda.linear.launches import Tiled
from quantdock.kernels.cuda.linear.tiles import TILE_ROWS, Encoding
from quantdock.weight import AFFINE

_ACTIVATIONS = ("silu", "gelu_tanh", "relu2")


class GpuLayer(NamedTuple):
    fields: Fields
    held: list[Tensor | None]  # what the fields point to


def _encoding(stack: StackedProjection) -> Encoding:
    return Encoding.of(stack.layout, *Tiled(*stack.tensors).storage)


def can_read(stacks: list[StackedProjection], activation: Activation) -> bool:
    """Plain 4-bit integers and floats, of fused experts."""
    for stack in stacks:
        encoding = _encoding(stack)
        is_integer = encoding.decoding == AFFINE and encoding.bits == 4 and encoding.group >= 32
        is_moved = stack.layout.has_gather or stack.layout.rotation
        if is_moved or encoding.factor_bits or not (is_integer or encoding.is_fp4):
            return False
    return activation.name in _ACTIVATIONS


def describe(
    records: Tensor, offsets: list[int], stacks: list[StackedProjection], activation: Activation
) -> GpuLayer:
    """``offsets`` are those of each product's codes and groups in one of the ``records``.

    Biases and divisors are copied from wherever the ``stacks`` have them.
    """
    fields, held = [records.data_ptr(), *records.shape], list[Tensor | None]([records])
    for i, stack in enumerate(stacks):
        encoding, layout, bias = _encoding(stack), stack.layout, stack.bias
        divisors = Tiled(*stack.tensors).divisors.cpu()
        if bias is not None:
            bias = pad(bias.float().cpu(), (0, -layout.out_features % TILE_ROWS))
        has_zeros = encoding.decoding == AFFINE and not encoding.symmetric
        fields += *offsets[2 * i : 2 * i + 2], layout.out_features, layout.in_features
        fields += encoding.decoding, encoding.group, FLOAT_TYPES[encoding.scale_type], has_zeros
        fields += *array(divisors, torch.float32), *array(bias, torch.float32)
        held += divisors, bias
    name, limit, *others = activation
    fields += _ACTIVATIONS.index(name), *map(double, (limit or math.inf, *others))
    return GpuLayer(tuple(fields), held)
