"""Our custom operators. torch.compile sees one opaque node, so kernels may branch on batch size."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantdock.kernels import kernel_named
from quantdock.kernels.activation import Activation
from quantdock.kernels.base import Norm, StackedProjection
from quantdock.weight import Layout

_compiled: set[object] = set()


def _linear(
    x: Tensor, packed: list[Tensor], bias: Tensor | None, kernel: str, layout: list[int]
) -> Tensor:
    return kernel_named(kernel).multiply(x.contiguous(), packed, Layout(*layout), bias)


def _linear_shape(
    x: Tensor, packed: list[Tensor], bias: Tensor | None, kernel: str, layout: list[int]
) -> Tensor:
    return x.new_empty(x.shape[0], Layout(*layout).out_features)


def _gated(
    x: Tensor,
    packed: list[Tensor],
    bias: Tensor | None,
    kernel: str,
    layout: list[int],
    activation: str,
    max_tokens: int,
) -> Tensor:
    arguments = packed, Layout(*layout), bias, Activation(activation)

    def run(x: Tensor) -> Tensor:
        return kernel_named(kernel).multiply_gated(x, *arguments)

    _ready(run, x, kernel, max_tokens, activation, *layout, *_kinds(packed))
    return run(x.contiguous())


def _normed(
    residual: Tensor,
    scales: Tensor,
    epsilon: float,
    x: Tensor,
    packed: list[Tensor],
    bias: Tensor | None,
    kernel: str,
    layout: list[int],
    activation: str | None,
    max_tokens: int,
) -> tuple[Tensor, Tensor]:
    arguments = packed, Layout(*layout), bias, Activation(activation) if activation else None

    def run(x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        norm = Norm(x if residual is None else residual, scales.contiguous(), epsilon)
        return kernel_named(kernel).multiply_normed(x, norm, *arguments)

    rows = x.contiguous().view(-1, x.shape[-1])
    _ready(run, rows, kernel, max_tokens, Norm, activation, *layout, *_kinds(packed))
    y, total = run(rows, residual.contiguous().view(rows.shape))
    return y, total.view(x.shape)


def _kinds(packed: list[Tensor]) -> list[object]:
    return [(tensor.dtype, tensor.shape) for tensor in packed]


def _ready(
    run: Callable[[Tensor], object], x: Tensor, kernel: str, max_tokens: int, *settings: object
) -> None:
    """Only a compiled graph knows what is fused into each layer, so its first run compiles that."""
    if (kind := (kernel, x.dtype, x.device, max_tokens, *settings)) not in _compiled:
        _compiled.add(kind)
        chosen = kernel_named(kernel)
        sizes = chosen.batch_sizes(max_tokens)
        inputs = x.new_empty(sizes[-1], x.shape[1])
        with chosen.dry_run():
            for tokens in reversed(sizes):  # so that each result fits where the last one lay
                run(inputs[:tokens])


def _normed_shape(
    residual: Tensor, scales: Tensor, epsilon: float, x: Tensor, *others: Any
) -> tuple[Tensor, Tensor]:
    width = Layout(*others[3]).out_features // (2 if others[4] else 1)
    return x.new_empty(math.prod(x.shape[:-1]), width), x.new_empty(x.shape)


def _gated_shape(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape[0], Layout(*others[3]).out_features // 2)


def _routed(
    x: Tensor,
    experts: Tensor,
    stacked: list[Tensor],
    kernel: str,
    layout: list[int],
    slots: Tensor | None,
) -> Tensor:
    arguments = x.contiguous(), experts.int().contiguous(), stacked, Layout(*layout), slots
    return kernel_named(kernel).multiply_routed(*arguments)


def _routed_shape(x: Tensor, experts: Tensor, *others: Any) -> Tensor:
    return x.new_empty(*experts.shape, Layout(*others[2]).out_features)


def _experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    up: list[Tensor],
    up_layout: list[int],
    up_bias: Tensor | None,
    down: list[Tensor],
    down_layout: list[int],
    down_bias: Tensor | None,
    activation: str,
    limit: float | None,
    alpha: float,
    beta: float,
    kernel: str,
) -> Tensor:
    stacks = (
        StackedProjection(up, Layout(*up_layout), up_bias),
        StackedProjection(down, Layout(*down_layout), down_bias),
    )
    function = Activation(activation, limit, alpha, beta)
    return kernel_named(kernel).run_experts(x, experts, weights, *stacks, function)


def _experts_shape(x: Tensor, experts: Tensor, weights: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape[0], Layout(*others[4]).out_features)


# The low-level interface: torch.library.custom_op adds tens of microseconds to every call.
_library = torch.library.Library("quantdock", "DEF")


def _operator(function: Callable[..., Any], shape: Callable[..., Any]) -> Any:
    name, schema = function.__name__[1:], torch.library.infer_schema(function, mutates_args=())
    _library.define(name + schema.replace("SymInt", "int"))
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"quantdock::{name}", shape, lib=_library)
    return getattr(torch.ops.quantdock, name).default


_operator(_experts, _experts_shape)
gated = _operator(_gated, _gated_shape)
linear = _operator(_linear, _linear_shape)
normed = _operator(_normed, _normed_shape)
routed = _operator(_routed, _routed_shape)


def experts(
    kernel: str,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: StackedProjection,
    down: StackedProjection,
    activation: Activation,
) -> Tensor:
    """``Kernel.run_experts`` as one node of a graph."""
    assert up.slots is None, "a cache runs outside compiled code"
    first, second = [(stack.tensors, list(stack.layout), stack.bias) for stack in (up, down)]
    result: Tensor = torch.ops.quantdock.experts(
        x, ids, weights, *first, *second, *activation, kernel
    )
    return result
