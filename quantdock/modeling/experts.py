"""Transformers 5 stacks a block's experts into two parameters. Here each matrix is a layer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

DOWN = "down_proj"
_GATE_AND_UP, _UP = "gate_up_proj", "up_proj"


@dataclass(frozen=True)
class Stacking:
    """How one module holds its experts."""

    module: Any
    first: str  # the parameter that the input meets
    is_transposed: bool

    @classmethod
    def of(cls, module: Any) -> Stacking | None:
        """None for any other module, and for experts that compute more than we know of."""
        own = dict(module.named_parameters(recurse=False))
        first = _GATE_AND_UP if _GATE_AND_UP in own else _UP
        if any(name not in own or own[name].ndim != 3 for name in (first, DOWN)):
            return None
        known = {first, DOWN, f"{first}_bias", f"{DOWN}_bias"}
        if dict(module.named_parameters()).keys() - known or len(own[first]) != len(own[DOWN]):
            return None
        if not (hasattr(module, "_apply_gate") or _takes_sorted_tokens(module)):
            return None
        by_shape = own[first].shape[2] == 2 * own[DOWN].shape[1]
        return cls(module, first, getattr(module, "is_transposed", by_shape))

    @property
    def count(self) -> int:
        return len(self.module.down_proj)

    @property
    def spellings(self) -> list[tuple[str, ...]]:
        """What files call one expert's layers, in running order. vLLM knows the first."""
        if self.first == _GATE_AND_UP and getattr(self.module, "is_concatenated", True):
            return [("gate_proj", _UP, DOWN), ("w1", "w3", "w2")]
        return [(self.first, DOWN)]

    def parameter_of(self, part: int) -> str:
        return DOWN if part == len(self.spellings[0]) - 1 else self.first

    def matrix(self, stack: Tensor, expert: int, part: int) -> Tensor:
        """A view, [outputs, inputs], into the tensor that ``parameter_of`` names."""
        matrix, firsts = stack[expert], len(self.spellings[0]) - 1
        matrix = matrix.T if self.is_transposed else matrix
        return matrix if part == firsts else matrix.chunk(firsts)[part]

    def shape(self, part: int) -> torch.Size:
        return self.matrix(getattr(self.module, self.parameter_of(part)), 0, part).shape

    def activate(self, x: Tensor) -> Tensor:
        """``x`` holds the outputs of the first layers side by side."""
        if self.first == _UP:
            return self.module.act_fn(x)
        if hasattr(self.module, "_apply_gate"):
            return self.module._apply_gate(x)
        gate, up = x.chunk(2, -1)
        return self.module.act_fn(gate) * up


def _takes_sorted_tokens(module: nn.Module) -> bool:
    """As in Llama 4: every expert is given every token, scaled by its share."""
    return hasattr(module, "act_fn") and len(inspect.signature(module.forward).parameters) == 1


class Expert(nn.ModuleDict):
    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        activate: Callable[[Tensor], Tensor],
        biases: Callable[[], list[Tensor]],
    ) -> None:
        super().__init__(layers)
        self._activate, self._biases = activate, biases

    def forward(self, x: Tensor) -> Tensor:
        (*firsts, down), biases = self.children(), self._biases()
        inner = torch.cat([layer(x) for layer in firsts], -1)
        y: Tensor = down(self._activate(inner + biases[0] if biases else inner))
        return y + biases[1] if biases else y


class SplitExperts(nn.ModuleList):
    """The layers stay apart, so their widths may differ. Biases stay stacked, as in files."""

    def __init__(self, stacking: Stacking, experts: Sequence[Mapping[str, nn.Module]]) -> None:
        super().__init__(
            Expert(layers, stacking.activate, partial(self._biases_of, number))
            for number, layers in enumerate(experts)
        )
        for name in f"{stacking.first}_bias", f"{DOWN}_bias":
            if (bias := getattr(stacking.module, name, None)) is not None:
                self.register_parameter(name, bias)

    def _biases_of(self, number: int) -> list[Tensor]:
        return [bias[number] for bias in self._parameters.values() if bias is not None]

    def forward(
        self, x: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        result = torch.zeros_like(x)
        if top_k_index is None or top_k_weights is None:
            for index, rows in enumerate(torch.arange(len(x), device=x.device).chunk(len(self))):
                if len(chosen := rows[x[rows].any(1)]):
                    result.index_add_(0, chosen, self[index](x[chosen]))
            return result
        for index in top_k_index[top_k_index < len(self)].unique().tolist():
            rows, slots = (top_k_index == index).nonzero(as_tuple=True)
            share = self[index](x[rows]) * top_k_weights[rows, slots, None]
            result.index_add_(0, rows, share.to(x.dtype))
        return result
