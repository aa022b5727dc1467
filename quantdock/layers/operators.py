"""Our custom operators. torch.compile sees one opaque node, so kernels may branch on batch size."""

import torch
from torch import Tensor

from quantdock.kernels import kernel_named
from quantdock.weight import Layout


def _linear(
    x: Tensor, packed: list[Tensor], bias: Tensor | None, kernel: str, layout: list[int]
) -> Tensor:
    return kernel_named(kernel).multiply(x.contiguous(), packed, Layout(*layout), bias)


def _linear_shape(
    x: Tensor, packed: list[Tensor], bias: Tensor | None, kernel: str, layout: list[int]
) -> Tensor:
    return x.new_empty(x.shape[0], Layout(*layout).out_features)


def _routed(
    x: Tensor, experts: Tensor, stacked: list[Tensor], kernel: str, layout: list[int]
) -> Tensor:
    routing = experts.int().contiguous()
    return kernel_named(kernel).multiply_routed(x.contiguous(), routing, stacked, Layout(*layout))


def _routed_shape(
    x: Tensor, experts: Tensor, stacked: list[Tensor], kernel: str, layout: list[int]
) -> Tensor:
    return x.new_empty(*experts.shape, Layout(*layout).out_features)


# The low-level interface: torch.library.custom_op adds tens of microseconds to every call.
_library = torch.library.Library("quantdock", "DEF")
_library.define(
    "linear(Tensor x, Tensor[] packed, Tensor? bias, str kernel, int[] layout) -> Tensor"
)
_library.define(
    "routed(Tensor x, Tensor experts, Tensor[] stacked, str kernel, int[] layout) -> Tensor"
)
_library.impl("linear", _linear, "CompositeExplicitAutograd")
_library.impl("routed", _routed, "CompositeExplicitAutograd")
torch.library.register_fake("quantdock::linear", _linear_shape, lib=_library)
torch.library.register_fake("quantdock::routed", _routed_shape, lib=_library)

linear = torch.ops.quantdock.linear.default
routed = torch.ops.quantdock.routed.default
