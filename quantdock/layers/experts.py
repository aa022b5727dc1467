"""A mixture-of-experts block whose experts stay packed, and of which only the routed ones run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantdock.errors import QuantdockError
from quantdock.kernels import choose_kernel, kernel_named
from quantdock.kernels.activation import ACTIVATIONS, Activation
from quantdock.kernels.base import GATE_ROWS, Kernel, StackedProjection, dense_layout
from quantdock.layers import operators
from quantdock.layers.linear import KernelWeight
from quantdock.weight import Layout, Weight
from quantdock.weight.sharding import join_outputs, select_outputs

# Tensors are dense [N, K]. A KernelWeight goes on working, on its part of the experts' stack.
Matrix = Weight | KernelWeight | Tensor
_Chooser = Callable[[Matrix, torch.device], Kernel]
_PACKED_AT_ONCE = 1 << 26  # weights, which take a byte each until then
_ALIGNMENT = 64  # bytes, which a kernel may expect of a single layer's tensors


class Expert(NamedTuple):
    """``down(activation(gate(x), up(x)))``; without a gate, ``down(activation(up(x)))``."""

    gate: Matrix | None
    up: Matrix
    down: Matrix
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class _Projection(NamedTuple):
    """One product of one expert, with the kernel that will run it."""

    matrix: Matrix
    bias: Tensor | None
    kernel: Kernel

    @classmethod
    def of(
        cls, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype, choose: _Chooser
    ) -> "_Projection":
        device = matrix.codes.device if isinstance(matrix, Weight) else matrix.device
        if isinstance(matrix, KernelWeight):
            kernel = kernel_named(matrix.kernel)
        else:
            kernel = choose(matrix, device)
        return cls(matrix, None if bias is None else bias.to(device, dtype), kernel)

    def select(self, rows: Tensor) -> "_Projection":
        matrix, bias, kernel = self
        assert not isinstance(matrix, KernelWeight)
        matrix = select_outputs(matrix, rows) if isinstance(matrix, Weight) else matrix[rows]
        return _Projection(matrix, None if bias is None else bias[rows], kernel)


class _PackedProjection(NamedTuple):
    kernel: str
    layout: Layout
    tensors: list[Tensor]
    bias: Tensor | None
    owner: KernelWeight | None = None

    @property
    def signature(self) -> tuple[object, ...]:
        tensors = ((tensor.shape, tensor.dtype) for tensor in self.tensors)
        return self.kernel, self.layout, self.bias is None, *tensors


def _layout(matrix: Matrix) -> Layout:
    return dense_layout(*matrix.shape) if isinstance(matrix, Tensor) else matrix.layout


def _first_products(expert: Expert) -> list[tuple[Matrix, Tensor | None]]:
    """The gate and ``up`` as one matrix, where they can be joined."""
    gate, up, _, gate_bias, up_bias, _ = expert
    if gate is None:
        return [(up, up_bias)]
    if (gate_bias is None) == (up_bias is None):
        bias = None if gate_bias is None or up_bias is None else torch.cat([gate_bias, up_bias])
        if isinstance(gate, Tensor) and isinstance(up, Tensor):
            return [(torch.cat([gate, up]), bias)]
        if isinstance(gate, Weight) and isinstance(up, Weight):
            joined, *apart = join_outputs([gate, up])
            if not apart:
                return [(joined, bias)]
    return [(gate, gate_bias), (up, up_bias)]


def _projections(
    expert: Expert, dtype: torch.dtype, choose: _Chooser
) -> tuple[bool, list[_Projection]]:
    """Whether one kernel call can run the whole expert, and its products in order."""
    products = [*_first_products(expert), (expert.down, expert.down_bias)]
    parts = [_Projection.of(matrix, bias, dtype, choose) for matrix, bias in products]
    inner, kernel = _layout(expert.up).out_features, parts[0].kernel
    fused = len(parts) == 2 and parts[1].kernel is kernel and kernel.fuses_experts
    fused = fused and inner % GATE_ROWS == 0 and not any(_layout(m).is_exl3 for m, _ in products)
    if fused and expert.gate is not None:
        rows = torch.arange(2 * inner, device="cpu").view(2, -1, GATE_ROWS)
        parts[0] = parts[0].select(rows.transpose(0, 1).flatten())
    return fused, parts


def _pack(alike: Sequence[_Projection], dtype: torch.dtype) -> list[_PackedProjection]:
    """Of one layout and kernel."""
    (first, _, kernel), matrices = alike[0], [each.matrix for each in alike]
    if owners := [(m, bias) for m, bias, _ in alike if isinstance(m, KernelWeight)]:
        return [_PackedProjection(m.kernel, m.layout, m.packed, bias, m) for m, bias in owners]
    weights = [matrix for matrix in matrices if isinstance(matrix, Weight)]
    dense = [kernel.pack_dense(m.to(dtype)) for m in matrices if isinstance(m, Tensor)]
    packed = zip(dense or kernel.pack_several(weights, dtype), alike, strict=True)
    return [
        _PackedProjection(kernel.name, _layout(first), tensors, each.bias)
        for tensors, each in packed
    ]


def _packed_in_turn(
    experts: Iterable[Expert], dtype: torch.dtype, choose: _Chooser
) -> Iterator[tuple[bool, bool, tuple[_PackedProjection, ...]]]:
    """For each expert, whether it is fused, whether it has a gate, and its products."""

    def kind(expert: tuple[bool, bool, list[_Projection]]) -> tuple[bool, bool, list[Layout]]:
        return expert[0], expert[1], [_layout(part.matrix) for part in expert[2]]

    prepared = ((each.gate is not None, *_projections(each, dtype, choose)) for each in experts)
    for (gated, fused, layouts), run in groupby(prepared, kind):
        size = sum(layout.out_features * layout.columns for layout in layouts)
        at_once = max(1, _PACKED_AT_ONCE // size)
        while batch := [parts for *_, parts in islice(run, at_once)]:
            products = [_pack(alike, dtype) for alike in zip(*batch, strict=True)]
            batch.clear()
            yield from ((fused, gated, parts) for parts in zip(*products, strict=True))


class StackedWeight(nn.Module):
    """Weights of one layout, one for each of several experts.

    If they are offloaded, kernels read the ``cached`` tensors and not the buffers of those names.
    """

    bias: Tensor | None

    def __init__(self, members: Sequence[_PackedProjection]) -> None:
        super().__init__()
        self.kernel, self.layout = members[0].kernel, members[0].layout
        self.cached: dict[str, Tensor] = {}
        self.slots: Tensor | None = None
        self._layout_values = list(self.layout)
        self.names = [f"packed_{i}" for i in range(len(members[0].tensors))]
        for i, name in enumerate(self.names):
            stacked = torch.stack([member.tensors[i] for member in members])
            self.register_buffer(name, stacked, persistent=False)
            for member, part in zip(members, stacked, strict=True):
                if member.owner is not None and part.data_ptr() % _ALIGNMENT == 0:
                    member.owner.register_buffer(name, part, persistent=False)
        biases = [member.bias for member in members if member.bias is not None]
        self.register_buffer("bias", torch.stack(biases) if biases else None, persistent=False)

    @property
    def stack(self) -> StackedProjection:
        tensors = [self.cached[n] if n in self.cached else getattr(self, n) for n in self.names]
        return StackedProjection(tensors, self.layout, self.bias, self.slots)

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        """[M, K] and [M, top_k] to [M, top_k, N]. A negative expert gives zeros."""
        (tensors, _, bias, slots), layout = self.stack, self._layout_values
        result: Tensor = operators.routed(x, experts, tensors, self.kernel, layout, slots)
        if bias is None:
            return result
        return result + bias[experts.clamp(min=0)] * (experts >= 0)[..., None]


class AlikeExperts(nn.Module):
    """The experts whose products have the same layouts, and so share their launches."""

    def __init__(
        self,
        experts: list[list[_PackedProjection]],
        fused: bool,
        gated: bool,
        activation: Activation,
    ) -> None:
        super().__init__()
        self.fused, self.gated, self.activation = fused, gated, activation
        self.products = [StackedWeight(members) for members in zip(*experts, strict=True)]
        for i, product in enumerate(self.products):
            self.add_module(f"product_{i}", product)

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        *first, down = self.products
        if not self.fused:
            hidden = self.activation.apply(*self.first_products(x, experts))
            outputs = self.second_product(hidden, experts)
            return (outputs * weights[..., None]).sum(1).to(x.dtype)
        arguments = x, experts, weights, first[0].stack, down.stack, self.activation
        if torch.compiler.is_compiling():
            return operators.experts(down.kernel, *arguments)
        return kernel_named(down.kernel).run_experts(*arguments)

    def first_products(self, x: Tensor, experts: Tensor) -> list[Tensor]:
        """The gate's outputs if there is one, and ``up``'s."""
        parts = [product.forward(x, experts) for product in self.products[:-1]]
        if not self.gated or len(parts) == 2:
            return parts
        run = GATE_ROWS if self.fused else parts[0].shape[2] // 2
        return [half.flatten(2) for half in parts[0].unflatten(2, (-1, 2, run)).unbind(3)]

    def second_product(self, hidden: Tensor, experts: Tensor) -> Tensor:
        outputs: Tensor = self.products[-1].forward(hidden.flatten(0, 1), experts.reshape(-1, 1))
        return outputs.view(*experts.shape, outputs.shape[2])


class QuantExperts(nn.Module):
    """Experts are packed as they arrive, so a generator keeps only a few unpacked at a time.

    With ``weights_on_inputs``, as in Llama 4, a routing weight scales what an expert reads instead
    of what it gives. ``top_k`` and ``in_steps`` only tell ``compile_kernels`` what calls to expect.
    ``device`` is the one that computes, if not the weights' own; they stay where they are.
    ``rounds`` asks for 8-bit activations, as a weight's own file may.
    """

    places: Tensor

    def __init__(
        self,
        experts: Iterable[Expert],
        *,
        dtype: torch.dtype,
        device: torch.device | None = None,
        activation: str | Activation = "silu",
        weights_on_inputs: bool = False,
        top_k: int = 2,
        in_steps: bool = False,
        rounds: bool = False,
    ) -> None:
        super().__init__()
        activation = Activation(activation) if isinstance(activation, str) else activation
        if activation.name not in ACTIVATIONS:
            raise QuantdockError(
                f"experts with the activation {activation.name!r} are not supported; "
                f"known: {', '.join(ACTIVATIONS)}"
            )
        self.dtype, self.activation, self.weights_on_inputs = dtype, activation, weights_on_inputs
        self.top_k, self.in_steps = top_k, in_steps
        # If offloaded: given `places`, a step and its arguments, it fetches experts and runs it.
        self.through_cache: Callable[..., Any] | None = None

        def choose(matrix: Matrix, own: torch.device) -> Kernel:
            asks = rounds or (isinstance(matrix, Weight) and matrix.rounds_inputs)
            return choose_kernel(_layout(matrix), device or own, dtype, routed=True, rounds=asks)

        alike: dict[tuple[bool, bool, tuple[object, ...]], dict[int, list[_PackedProjection]]] = {}
        for number, (fused, gated, parts) in enumerate(_packed_in_turn(experts, dtype, choose)):
            kind = fused, gated, tuple(part.signature for part in parts)
            alike.setdefault(kind, {})[number] = list(parts)
        # Each expert's place in each group. The extra column takes the negative ids.
        shape = len(alike), sum(map(len, alike.values())) + 1
        places = torch.full(shape, -1, dtype=torch.int32, device="cpu")
        self.groups: list[AlikeExperts] = []
        for i, ((fused, gated, _), members) in enumerate(alike.items()):
            places[i, list(members)] = torch.arange(len(members), dtype=torch.int32, device="cpu")
            self.groups.append(AlikeExperts(list(members.values()), fused, gated, activation))
            self.add_module(f"group_{i}", self.groups[i])
            members.clear()
        self.register_buffer("places", places.to(next(self.buffers()).device), persistent=False)

    @property
    def kernel(self) -> str:
        return "+".join(dict.fromkeys(p.kernel for group in self.groups for p in group.products))

    @property
    def in_features(self) -> int:
        return self.groups[0].products[0].layout.in_features

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """[M, H] to [M, H], routed by [M, top_k] ids and weights. A negative id adds nothing."""
        if not self.weights_on_inputs:
            return self._run(self._weighted_sum, x, expert_ids.int(), expert_weights)
        pairs = (x[:, None] * expert_weights[..., None]).to(x.dtype).flatten(0, 1)
        ones = expert_weights.new_ones(len(pairs), 1)
        outputs = self._run(self._weighted_sum, pairs, expert_ids.int().reshape(-1, 1), ones)
        return (
            outputs if expert_ids.shape[1] == 1 else outputs.unflatten(0, expert_ids.shape).sum(1)
        )

    def first_products(self, x: Tensor, expert_ids: Tensor) -> list[Tensor]:
        """The gate's outputs if there is one, and ``up``'s, each [M, top_k, inner]."""
        return self._run(self._first_products, x, expert_ids.int())

    def second_product(self, hidden: Tensor, expert_ids: Tensor) -> Tensor:
        """From the activated [M, top_k, inner] to [M, top_k, H], right after ``first_products``."""
        parts = (group.second_product(hidden, ids) for group, ids in self._by_group(expert_ids))
        return reduce(torch.add, parts)

    def _run(self, step: Callable[..., Any], *arguments: Tensor) -> Any:
        if self.through_cache:
            return self.through_cache(self.places, step, *arguments)
        return step(*arguments)

    def _by_group(self, experts: Tensor) -> list[tuple[AlikeExperts, Tensor]]:
        if len(self.groups) == 1:
            return [(self.groups[0], experts.int().contiguous())]
        return list(zip(self.groups, self.places[:, experts.clamp(min=-1)].unbind(), strict=True))

    def _first_products(self, x: Tensor, experts: Tensor) -> list[Tensor]:
        parts = (group.first_products(x, ids) for group, ids in self._by_group(experts))
        return [reduce(torch.add, each) for each in zip(*parts, strict=True)]

    def _weighted_sum(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        results = [group.forward(x, ids, weights) for group, ids in self._by_group(experts)]
        return results[0] if len(results) == 1 else torch.stack(results).sum(0)
