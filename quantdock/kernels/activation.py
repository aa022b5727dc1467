"""What an MLP does between its two products. Fused kernels are tested against this."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2", "silu_step", "situ")


class Activation(NamedTuple):
    """``f(min(gate, limit)) * (clamp(up, -limit, limit) + beta)``, or ``f(gate)`` with no ``up``.

    ``silu`` is ``x * sigmoid(alpha * x)``. Two functions limit in their own way: ``silu_step``
    caps its result and not its input, and ``situ`` bounds the gate by ``alpha`` and ``up`` by
    ``limit`` through tanh.
    """

    name: str = "silu"
    limit: float | None = None  # configs write 0 for none too
    alpha: float = 1.0
    beta: float = 0.0

    def apply(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        result, limit = self._function(gate), self.limit
        if up is None:
            return result
        if limit:
            up = limit * (up / limit).tanh() if self.name == "situ" else up.clamp(-limit, limit)
        return result * (up + self.beta if self.beta else up)

    def _function(self, x: Tensor) -> Tensor:
        if self.name == "silu_step":
            return self._capped(silu(x))
        if self.name == "situ":
            return self.alpha * (x / self.alpha).tanh() * x.sigmoid()
        x = self._capped(x)
        if self.name == "silu":
            return silu(x) if self.alpha == 1 else x * torch.sigmoid(self.alpha * x)
        if self.name == "relu2":
            return x.relu().square()
        return gelu(x, approximate="tanh" if self.name == "gelu_tanh" else "none")

    def _capped(self, x: Tensor) -> Tensor:
        return x.clamp(max=self.limit) if self.limit else x
