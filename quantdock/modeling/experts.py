"""Transformers 5 stacks a block's experts into two parameters. Here each matrix is a layer."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from quantdock.kernels import kernel_named
from quantdock.layers.experts import Expert, Matrix, QuantExperts
from quantdock.modeling.layers import LinearSlot

DOWN = "down_proj"
_GATE_AND_UP, _UP = "gate_up_proj", "up_proj"


@dataclass(frozen=True)
class Stacking:
    """How one module holds its experts."""

    module: Any
    first: str  # the parameter that the input meets
    is_transposed: bool

    @classmethod
    def of(cls, module: Any) -> Self | None:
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


class ExpertLayers(nn.ModuleDict):
    """One expert. ``changed`` is called when a layer is wrapped, moved or loaded anew."""

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        activate: Callable[[Tensor], Tensor],
        biases: Callable[[], list[Tensor]],
        changed: Callable[[], None],
    ) -> None:
        super().__init__()
        self._modules.update(layers)
        self._activate, self._biases, self._changed = activate, biases, changed

    def forward(self, x: Tensor) -> Tensor:
        (*firsts, down), biases = self.children(), self._biases()
        inner = torch.cat([layer(x) for layer in firsts], -1)
        y: Tensor = down(self._activate(inner + biases[0] if biases else inner))
        return y + biases[1] if biases else y

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            self._changed()

    def __setitem__(self, name: str, layer: nn.Module) -> None:
        super().__setitem__(name, layer)
        self._changed()

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        self._changed()
        return super()._apply(*arguments, **options)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._changed()
        super()._load_from_state_dict(*arguments)


class SplitExperts(nn.ModuleList):
    """Each matrix is a layer, which can be saved, observed, cut or given an adapter by its name.

    After ``run_together`` they run on ``QuantExperts``, as in every engine, which shares their
    memory. Only gradients and adapters need one expert at a time. Biases stay stacked, as in files.
    """

    def __init__(self, stacking: Stacking, experts: Sequence[Mapping[str, nn.Module]]) -> None:
        super().__init__(
            ExpertLayers(layers, stacking.activate, partial(self._biases_of, number), self._changed)
            for number, layers in enumerate(experts)
        )
        for name in f"{stacking.first}_bias", f"{DOWN}_bias":
            if (bias := getattr(stacking.module, name, None)) is not None:
                self.register_parameter(name, bias)
        self.has_dense = any(type(m) is nn.Linear for layers in experts for m in layers.values())
        self._activate, self._group = stacking.activate, None
        self._runs_together = self._is_stale = False
        self._together: tuple[QuantExperts, ...] = ()  # not a submodule: the layers own its memory

    def run_together(self, group: Any = None) -> None:
        """``group`` is the process group whose ranks each hold a part of every expert."""
        self._runs_together, self._group = True, group
        self._stack()

    def forward(
        self, x: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        if top_k_index is None or top_k_weights is None:  # the rows are sorted by expert
            owners = torch.arange(len(self), device=x.device).repeat_interleave(len(x) // len(self))
            ids, weights = torch.where(x.any(1), owners, -1)[:, None], x.new_ones(len(x), 1)
        else:
            ids, weights = torch.where(top_k_index < len(self), top_k_index, -1), top_k_weights
        if torch.is_grad_enabled():
            if self.has_dense:  # which may be trained
                self._changed()
            return self._one_at_a_time(x, ids, weights)
        if self._is_stale:
            self._stack()
        if not self._together:
            return self._one_at_a_time(x, ids, weights)
        outputs = self._all_at_once(self._together[0], x, ids).to(x.device)
        result = (outputs * weights[..., None]).sum(1).to(x.dtype)
        if self._group is not None:
            torch.distributed.all_reduce(result, group=self._group)
        return result

    def _all_at_once(self, experts: QuantExperts, x: Tensor, ids: Tensor) -> Tensor:
        """In two steps, with the model's own activation between them."""
        device = experts.places.device
        x, ids = x.to(device, experts.dtype), ids.to(device)
        biases = [bias.to(device) * (ids >= 0)[..., None] for bias in self._biases_of(ids)]
        inner = torch.cat(experts.first_products(x, ids), -1)
        inner = self._activate((inner + biases[0] if biases else inner).flatten(0, 1))
        y = experts.second_product(inner.to(x.dtype).unflatten(0, ids.shape), ids)
        return y + biases[1] if biases else y

    def _one_at_a_time(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        result = torch.zeros_like(x)
        for number in ids[ids >= 0].unique().tolist():
            rows, slots = (ids == number).nonzero(as_tuple=True)
            share = self[number](x[rows]) * weights[rows, slots, None]
            result.index_add_(0, rows, share.to(x.dtype))
        return result

    def _biases_of(self, numbers: int | Tensor) -> list[Tensor]:
        stacked = (bias for bias in self._parameters.values() if bias is not None)
        return [bias[torch.as_tensor(numbers, device=bias.device)] for bias in stacked]

    def _changed(self) -> None:
        self._together, self._is_stale = (), self._runs_together

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)
        if self._is_stale:
            self._stack()
        return self

    @torch.no_grad()
    def _stack(self) -> None:
        self._together, self._is_stale = (), False
        matrices: list[list[Any]] = [list(map(_matrix_of, each.children())) for each in self]
        if any(matrix is None for expert in matrices for matrix in expert):
            return
        if len({(matrix.device, matrix.dtype) for expert in matrices for matrix in expert}) == 1:
            experts = (Expert(gate[0] if gate else None, up, down) for *gate, up, down in matrices)
            self._together = (QuantExperts(experts, dtype=matrices[0][0].dtype),)


def _matrix_of(layer: nn.Module) -> Matrix | None:
    """None for a layer that must be called: one in an adapter, or on a kernel with no routing."""
    if isinstance(layer, LinearSlot) and layer.layer is not None:
        part = layer.layer.parts[0]
        return part if kernel_named(part.kernel).stacks else None
    return layer.weight.detach() if type(layer) is nn.Linear else None
