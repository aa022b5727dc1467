"""A quantized linear layer as a module, on the kernel that suits its device."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from quantdock.kernels import choose_kernel, kernel_named
from quantdock.layers import operators
from quantdock.weight import Weight
from quantdock.weight.sharding import cut_outputs, join_outputs

# On the same packed tensors. Rounded activations put a model's gradients off by several percent.
_EXACT_TWINS = {"cpu": "cpu-exact", "cuda-8bit": "cuda"}
_DECODED_AT_ONCE = 1 << 24  # weights; bounds the scratch for a large vocabulary
# An operator, which is what torch.compile can trace, takes a number but not a module.
_layers: WeakValueDictionary[int, "KernelWeight"] = WeakValueDictionary()
_handles = itertools.count()


class KernelWeight(nn.Module):
    """One weight in one kernel's layout. Moving or casting the module repacks it without loss."""

    may_train = False  # whether later layers' gradients can depend on it when its input has none

    def __init__(self, weight: Weight, dtype: torch.dtype, kernel: str | None = None) -> None:
        super().__init__()
        self._requested_kernel = kernel
        self._register()
        self._pack(weight, dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()  # a copy may move or outlive its original

    def _register(self) -> None:
        self.handle = next(_handles)
        _layers[self.handle] = self

    def _pack(self, weight: Weight, dtype: torch.dtype) -> None:
        device, layout = weight.codes.device, weight.layout
        name, rounds = self._requested_kernel, weight.rounds_inputs
        kernel = choose_kernel(layout, device, dtype, name, rounds=rounds)
        packed = kernel.pack(weight, dtype)
        self.device, self.dtype, self.layout, self.kernel = device, dtype, layout, kernel.name
        self._layout_values = list(layout)
        self._buffers.clear()
        for i, tensor in enumerate(packed):
            self.register_buffer(f"packed_{i}", tensor, persistent=False)
        # What Kernel.unpack does not give back.
        nothing = torch.empty(0, device="cpu")
        has_blocks = weight.offsets is not None or weight.super_scales is not None
        is_given_back = weight.scales.dtype == torch.float16 or layout.has_floats or has_blocks
        wide_scales = nothing.to(weight.scales.dtype) if is_given_back else weight.scales
        bare = replace(weight, zeros=None, offsets=None, super_scales=None, super_offsets=None)
        self._remainder = replace(bare, codes=nothing, scales=wide_scales).to("cpu")

    @property
    def packed(self) -> list[Tensor]:
        return [tensor for tensor in self._buffers.values() if tensor is not None]

    def unpack(self) -> Weight:
        remainder = self._remainder.to(self.device)
        found, kept = kernel_named(self.kernel).unpack(self.packed, self.layout), remainder.scales
        found["scales"] = kept if kept.numel() else found["scales"].to(kept.dtype)
        return replace(remainder, **found)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """[M, in_features] to [M, N]."""
        if torch.is_grad_enabled() and (
            self.may_train or x.requires_grad or (bias is not None and bias.requires_grad)
        ):
            result: Tensor = _Frozen.apply(x, bias, self)
            return result
        return self._multiply(x, bias, self.kernel)

    def _multiply(self, x: Tensor, bias: Tensor | None, kernel: str) -> Tensor:
        if torch.compiler.is_compiling():
            result: Tensor = operators.linear(x, self.packed, bias, kernel, self._layout_values)
            return result
        # The dispatcher costs as much as a small layer, and eager mode does not need it.
        return kernel_named(kernel).multiply(x.contiguous(), self.packed, self.layout, bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        target = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if (target.device, target.dtype) != (self.device, self.dtype):
            self._pack(self.unpack().to(target.device), target.dtype)
        return self


class _Frozen(torch.autograd.Function):
    """A packed layer is not trained, so only its input and its bias have gradients."""

    @staticmethod
    def forward(context: Any, x: Tensor, bias: Tensor | None, layer: KernelWeight) -> Tensor:
        context.layer = layer  # which also keeps it alive until the backward pass
        return layer._multiply(x, bias, _EXACT_TWINS.get(layer.kernel, layer.kernel))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        layer, (of_input, of_bias, _) = context.layer, context.needs_input_grad
        inputs = layer.layout.in_features
        return (
            _input_gradient(gradient, layer.handle, inputs) if of_input else None,
            gradient.sum(0) if of_bias else None,
            None,
        )


@torch.library.custom_op("quantdock::input_gradient", mutates_args=())
def _input_gradient(gradient: Tensor, handle: int, in_features: int) -> Tensor:
    """Decodes the layer anew, so that training holds one dense layer at a time."""
    weight = _layers[handle].unpack()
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


class QuantLinear(nn.Module):
    """The outputs of ``weights`` side by side, in as few kernel calls as their transforms allow."""

    def __init__(
        self,
        weights: Sequence[Weight],
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype,
        kernel: str | None = None,
    ) -> None:
        super().__init__()
        self.in_features = weights[0].in_features
        self.out_features = sum(weight.out_features for weight in weights)
        self.parts = [KernelWeight(weight, dtype, kernel) for weight in join_outputs(weights)]
        for i, part in enumerate(self.parts):
            self.add_module(f"part_{i}", part)
        self.bias: nn.Parameter | None = None
        if bias is not None:
            self.bias = nn.Parameter(bias.to(self.parts[0].device, dtype), requires_grad=False)

    @property
    def kernel(self) -> str:
        return "+".join(dict.fromkeys(part.kernel for part in self.parts))

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """``bias`` is for engines that keep their own; it takes the place of the module's."""
        if x.shape[-1] != self.in_features:
            raise ValueError(f"expected {self.in_features} input features, got {x.shape[-1]}")
        if bias is None:
            bias = self.bias
        rows = x if x.ndim == 2 else x.reshape(-1, self.in_features)
        if len(self.parts) == 1:
            y = self.parts[0].forward(rows, bias)
        else:
            y = torch.cat([part.forward(rows) for part in self.parts], 1)
            y = y if bias is None else y + bias
        return y if x.ndim == 2 else y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        bits = "+".join(str(part.layout.bits) for part in self.parts)
        return f"{self.in_features} -> {self.out_features}, bits={bits}, kernel={self.kernel}"
