"""The backward pass of a packed layer. Its weights are frozen, so only the input has a gradient."""

import itertools
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from quantdock.weight import Layout, Weight
from quantdock.weight.sharding import cut_outputs

_DECODED_AT_ONCE = 1 << 24  # weights; bounds the scratch for a large vocabulary


class FrozenLayer(Protocol):
    handle: int
    layout: Layout

    def multiply_exactly(self, x: Tensor, bias: Tensor | None) -> Tensor: ...
    def unpack(self) -> Weight: ...


# An operator, which is what torch.compile can trace, takes a number but not a module.
_by_handle: WeakValueDictionary[int, FrozenLayer] = WeakValueDictionary()
_handles = itertools.count()


def new_handle(packed: FrozenLayer) -> int:
    handle = next(_handles)
    _by_handle[handle] = packed
    return handle


@torch.library.custom_op("quantdock::input_gradient", mutates_args=())
def _input_gradient(gradient: Tensor, handle: int, in_features: int) -> Tensor:
    """Decodes the layer anew, so that training holds one dense layer at a time."""
    weight = _by_handle[handle].unpack()
    dtype = gradient.dtype if gradient.is_cuda else torch.float32
    result = gradient.new_zeros(len(gradient), in_features, dtype=torch.float32)
    step = max(1, _DECODED_AT_ONCE // in_features)
    with torch.autocast(gradient.device.type, enabled=False):
        for start in range(0, weight.out_features, step):
            stop = min(start + step, weight.out_features)
            rows = weight if step >= weight.out_features else cut_outputs(weight, start, stop)
            result += gradient[:, start:stop].to(dtype) @ rows.dequantize(dtype)
    return result.to(gradient.dtype)


@_input_gradient.register_fake
def _input_gradient_shape(gradient: Tensor, handle: int, in_features: int) -> Tensor:
    return gradient.new_empty(gradient.shape[0], in_features)


class Multiply(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, bias: Tensor | None, packed: FrozenLayer) -> Tensor:
        context.packed = packed  # which also keeps it alive until the backward pass
        return packed.multiply_exactly(x, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        packed, (of_input, of_bias, _) = context.packed, context.needs_input_grad
        return (
            _input_gradient(gradient, packed.handle, packed.layout.in_features)
            if of_input
            else None,
            gradient.sum(0) if of_bias else None,
            None,
        )
