"""The float16 overflow guard for Gemma-2 and Gemma-3.

Only norms read their residual stream, and only the embedding and the post-norms write it. A norm
does not see the scale of its input, so the stream can be held at a power of two ``s`` times its
value with the same result: the writers multiply by ``s`` and the readers' epsilon by ``s**2``.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from quantdock.errors import QuantdockError
from quantdock.hosting.plan.float16 import FLOAT16_MAX

_READERS = ("input_layernorm", "pre_feedforward_layernorm")
_WRITERS = ("post_attention_layernorm", "post_feedforward_layernorm")
# Leaves room for every addition to the stream rounding upwards.
_CEILING = 60000.0
# For loaders that never report back. Published models need 1/128 at most.
_UNCALIBRATED_SCALE = 2.0**-10


def residual_scale(gain_sums: Tensor) -> float:
    """The largest power of two that keeps the stream in range for every input.

    ``gain_sums`` [hidden] adds up ``abs(gain)`` over all post-norms. A normalized channel never
    exceeds ``sqrt(hidden)``, and the embedding is taken to be any finite float16, so that image
    features and prompt embeddings are covered too.
    """
    bound = FLOAT16_MAX + math.sqrt(gain_sums.numel()) * float(gain_sums.max())
    if not math.isfinite(bound):
        raise QuantdockError("a post-norm weight is not finite: download the checkpoint again")
    return 2.0 ** math.floor(math.log2(_CEILING / bound))


class OverflowGuard(nn.Module):
    """Rewires ``decoder`` (``layers`` and a final ``norm``), keeping its parameters as named.

    Layers that another pipeline stage holds are skipped. Call ``calibrate`` once weights are in.
    """

    # A tensor, so that a compiled graph stays right when the weights change.
    scale: Tensor

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        self.register_buffer(
            "scale", torch.full((1,), _UNCALIBRATED_SCALE, dtype=torch.float32), persistent=False
        )
        layers = [layer for layer in decoder.layers if _is_decoder_layer(layer)]
        self.holds_every_layer = len(layers) == len(decoder.layers)
        self.writers = [self._swap(layer, name, True) for layer in layers for name in _WRITERS]
        for layer in layers:
            for name in _READERS:
                self._swap(layer, name, False)
        if hasattr(decoder.norm, "weight"):
            self._swap(decoder, "norm", False)
        if _is_decoder_layer(decoder.layers[0]):
            decoder.layers[0].register_forward_pre_hook(_scale_input)
        decoder.residual_guard = self

    @staticmethod
    def fits(module: nn.Module) -> bool:
        layers = getattr(module, "layers", None)
        return (
            isinstance(layers, nn.ModuleList)
            and hasattr(module, "norm")
            and any(map(_is_decoder_layer, layers))
        )

    def gain_sums(self) -> Tensor:
        """This stage's share of ``residual_scale``'s argument."""
        gains = [1 + norm.weight.detach().cpu().float() for norm in self.writers]
        return torch.stack(gains).abs().sum(0)

    def calibrate(self, gain_sums: Tensor) -> None:
        self.scale.fill_(residual_scale(gain_sums))

    def _swap(self, parent: nn.Module, name: str, writes: bool) -> ScaledNorm:
        norm = getattr(parent, name)
        epsilon = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
        scaled = ScaledNorm(norm.weight, epsilon, self, writes)
        setattr(parent, name, scaled)
        return scaled


class ScaledNorm(nn.Module):
    """Gemma's RMS norm, with gain ``1 + weight``, reading or writing a scaled residual stream."""

    guard: OverflowGuard

    def __init__(
        self, weight: nn.Parameter, epsilon: float, guard: OverflowGuard, writes: bool
    ) -> None:
        super().__init__()
        self.weight, self.epsilon, self.writes = weight, epsilon, writes
        object.__setattr__(self, "guard", guard)  # shared, so not a submodule

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        scale = self.guard.scale
        # A scaled gain stored in float16 would make the error four times larger.
        gain = 1 + self.weight.float()
        gain = gain * scale if self.writes else gain
        epsilon = self.epsilon if self.writes else self.epsilon * scale * scale
        total = x.float() if residual is None else x.float() + residual.float()
        y = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + epsilon) * gain
        return y.to(x.dtype) if residual is None else (y.to(x.dtype), total.to(x.dtype))


def hold_stream_in_float32(decoder: Any) -> None:
    """The guard for Transformers' own layers, which add in the wider of two dtypes.

    It needs no scale and replaces no module, so offloading and hidden states stay as they are.
    It acts only while the norms are float16, which covers a later ``.half()``.
    """
    for layer in decoder.layers:
        for name in _WRITERS:
            getattr(layer, name).register_forward_pre_hook(_widen_input)
        for name in _READERS:
            getattr(layer, name).register_forward_hook(_narrow_output)
    decoder.norm.register_forward_hook(_narrow_output)


def _widen_input(norm: Any, args: tuple[Tensor]) -> tuple[Tensor]:
    return (args[0].float(),) if norm.weight.dtype == torch.float16 else args


def _narrow_output(norm: Any, _: Any, output: Tensor) -> Tensor:
    return output.half() if norm.weight.dtype == torch.float16 else output


def _scale_input(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    # Through the layer: a cached graph would find a closure by the hook's id, which can change.
    scale = layer.input_layernorm.guard.scale
    # Some engines pass the positions before the hidden states.
    at = 0 if args[0].is_floating_point() else 1
    return *args[:at], (args[at].float() * scale).to(args[at].dtype), *args[at + 1 :]


def _is_decoder_layer(layer: nn.Module) -> bool:
    return all(hasattr(layer, name) for name in (*_READERS, *_WRITERS))
