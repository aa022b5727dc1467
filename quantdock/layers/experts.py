"""A mixture-of-experts block whose experts stay packed, and of which only the routed ones run."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quantdock.errors import QuantdockError
from quantdock.kernels import choose_kernel
from quantdock.layers import operators
from quantdock.weight import Layout, Weight
from quantdock.weight.sharding import join_outputs

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "gelu": nn.functional.gelu,
    "gelu_tanh": lambda x: nn.functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


class Expert(NamedTuple):
    """``down(activation(gate(x)) * up(x))``; without a gate, ``down(activation(up(x)))``."""

    gate: Weight | None
    up: Weight
    down: Weight


class _Packed(NamedTuple):
    kernel: str
    layout: Layout
    tensors: list[Tensor]

    @classmethod
    def of(cls, weight: Weight, dtype: torch.dtype) -> "_Packed":
        kernel = choose_kernel(weight.layout, weight.codes.device, dtype, routed=True)
        return cls(kernel.name, weight.layout, kernel.pack(weight, dtype))

    @property
    def signature(self) -> tuple[object, ...]:
        return self.kernel, self.layout, *((tensor.shape, tensor.dtype) for tensor in self.tensors)


class StackedWeight(nn.Module):
    """Weights of one layout, one for each of several experts."""

    def __init__(self, members: list[_Packed]) -> None:
        super().__init__()
        self.kernel, self.layout = members[0].kernel, members[0].layout
        self._layout_values = list(self.layout)
        for i, tensors in enumerate(zip(*(member.tensors for member in members), strict=True)):
            self.register_buffer(f"packed_{i}", torch.stack(tensors), persistent=False)

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        stacked = list(self._buffers.values())
        result: Tensor = operators.routed(x, experts, stacked, self.kernel, self._layout_values)
        return result


class RoutedLinear(nn.Module):
    """One projection of every expert, in a kernel call for each layout among them.

    An expert's entry lists its parts, whose outputs lie side by side.
    """

    slots: Tensor

    def __init__(self, experts: list[list[_Packed]]) -> None:
        super().__init__()
        alike: dict[tuple[object, ...], list[int]] = {}
        for expert, parts in enumerate(experts):
            alike.setdefault(tuple(part.signature for part in parts), []).append(expert)
        self.stacks = [
            [StackedWeight(list(part)) for part in zip(*(experts[i] for i in ids), strict=True)]
            for ids in alike.values()
        ]
        self.weights = nn.ModuleList(part for parts in self.stacks for part in parts)
        # Each expert's place in each stack. The extra column takes the negative ids.
        slots = torch.full((len(alike), len(experts) + 1), -1, dtype=torch.int32, device="cpu")
        for row, ids in zip(slots, alike.values(), strict=True):
            row[ids] = torch.arange(len(ids), dtype=torch.int32, device="cpu")
        self.register_buffer("slots", slots.to(experts[0][0].tensors[0].device), persistent=False)

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        """[M, K] and [M, top_k] to [M, top_k, N]."""
        if len(self.stacks) == 1:
            return _side_by_side(self.stacks[0], x, experts)
        slots = self.slots[:, experts.clamp(min=-1)]
        result = _side_by_side(self.stacks[0], x, slots[0])
        for i in range(1, len(self.stacks)):
            result += _side_by_side(self.stacks[i], x, slots[i])
        return result


def _side_by_side(parts: list[StackedWeight], x: Tensor, experts: Tensor) -> Tensor:
    outputs = [part.forward(x, experts) for part in parts]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)


class QuantExperts(nn.Module):
    """Each expert is packed as it arrives, so a generator keeps one unpacked at a time."""

    def __init__(
        self, experts: Iterable[Expert], *, dtype: torch.dtype, activation: str = "silu"
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise QuantdockError(
                f"experts with the activation {activation!r} are not supported; "
                f"known: {', '.join(ACTIVATIONS)}"
            )
        self.activation = ACTIVATIONS[activation]
        first, second = [], []
        for gate, up, down in experts:
            self.gated = gate is not None
            parts = [up] if gate is None else join_outputs([gate, up])
            first.append([_Packed.of(part, dtype) for part in parts])
            second.append([_Packed.of(down, dtype)])
        self.expand = RoutedLinear(first)
        self.contract = RoutedLinear(second)

    @property
    def kernel(self) -> str:
        stacks = (module for module in self.modules() if isinstance(module, StackedWeight))
        return "+".join(dict.fromkeys(stack.kernel for stack in stacks))

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """[M, H] to [M, H], routed by [M, top_k] ids and weights. A negative id adds nothing."""
        expert_ids = expert_ids.int()
        hidden = self.expand.forward(x, expert_ids)
        if self.gated:
            gate, up = hidden.chunk(2, 2)
            hidden = self.activation(gate) * up
        else:
            hidden = self.activation(hidden)
        outputs = self.contract.forward(hidden.flatten(0, 1), expert_ids.reshape(-1, 1))
        outputs = outputs.view(*expert_ids.shape, outputs.shape[2])
        return (outputs * expert_weights[..., None]).sum(1).to(x.dtype)
