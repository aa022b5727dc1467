"""The fused kernel for NVIDIA GPUs from Turing on: it checks a call and picks the launches."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.kernels.activation import Activation
from quantdock.kernels.base import GATE_ROWS, Kernel, Norm, StackedProjection, Unpacked
from quantdock.kernels.cuda.experts.launches import run
from quantdock.kernels.cuda.large import rounding
from quantdock.kernels.cuda.linear import exl3, packing
from quantdock.kernels.cuda.linear.checks import (
    CACHED_TENSORS,
    check_layer,
    check_tensor,
    gpu_refusal,
    layout_refusal,
)
from quantdock.kernels.cuda.linear.launches import (
    Epilogue,
    Projection,
    Tiled,
    expand_into,
    is_aligned,
)
from quantdock.kernels.cuda.linear.product import matmul, prepared_inputs
from quantdock.kernels.cuda.linear.schedule import HOPPER, rounded_tokens
from quantdock.kernels.cuda.linear.tiles import TILE_ROWS
from quantdock.kernels.cuda.linear.transform import CHUNK
from quantdock.kernels.cuda.runtime import driver
from quantdock.kernels.cuda.runtime.compiler import known_capabilities
from quantdock.kernels.cuda.runtime.driver import Gpu
from quantdock.weight import Layout, Weight
from quantdock.weight.sharding import can_join, join_outputs

_MAX_EXPERTS = 4096  # route.cu counts them in shared memory
_PLAIN = Epilogue(routed=False)
_MAX_ROWS = 1 << 18  # in one launch; a grid is at most 65,535 batches deep


class CudaKernel(Kernel):
    """One that ``rounds`` runs large batches in int8. The other can run what it packs."""

    routes_on_host = False
    fuses_experts = True
    cached_tensors = CACHED_TENSORS

    def __init__(self, name: str, *, rounds: bool) -> None:
        self.name, self.rounds = name, rounds

    def refusal(self, layout: Layout, device: torch.device, dtype: torch.dtype) -> str | None:
        if torch.version.hip:
            return "it runs on NVIDIA GPUs, not under ROCm"
        major, minor = torch.cuda.get_device_capability(device)
        if reason := gpu_refusal(10 * major + minor, dtype) or layout_refusal(layout, dtype):
            return reason
        if self.rounds and 10 * major + minor != HOPPER:
            return "it needs a Hopper card, such as an H100: use cuda"
        try:
            known_capabilities()
        except QuantdockError as error:
            return str(error)
        return None

    def pack(self, weight: Weight, dtype: torch.dtype) -> list[Tensor]:
        layer = packing.pack(weight, bool(self._rounding(weight.layout)))
        if layer.codes.is_cuda:  # a launch reads its weights without waiting for earlier kernels
            torch.cuda.current_stream(layer.codes.device).synchronize()
        return list(layer)

    def _rounding(self, layout: Layout) -> int:
        return rounding.rounding_of(layout) if self.rounds else rounding.UNROUNDED

    def pack_several(self, weights: Sequence[Weight], dtype: torch.dtype) -> list[list[Tensor]]:
        """As one tall matrix if they can be, since small ones take longer to launch than to do."""
        first, count = weights[0], len(weights)
        is_alike = (can_join(first, w) and w.scales.dtype == first.scales.dtype for w in weights)
        if first.out_features % TILE_ROWS or not all(is_alike):
            return super().pack_several(weights, dtype)
        tall = Tiled(*self.pack(join_outputs(weights)[0], dtype))
        by_row = tall.codes, tall.groups, tall.divisors, tall.multipliers
        return [
            list(tall._replace(codes=codes, groups=groups, divisors=divisors, multipliers=others))
            for codes, groups, divisors, others in zip(
                *(tensor.tensor_split(count) for tensor in by_row), strict=True
            )
        ]

    def pack_dense(self, matrix: Tensor) -> list[Tensor]:
        return list(packing.pack_dense(matrix))

    def unpack(self, packed: Sequence[Tensor], layout: Layout) -> Unpacked:
        return packing.unpack(Tiled(*packed), layout)

    def looks_up(self, layout: Layout) -> bool:
        is_transformed = layout.has_gather or layout.rotation or layout.is_exl3
        return not is_transformed and layout.in_features % 2 == 0

    def look_up(
        self, token_ids: Tensor, packed: Sequence[Tensor], layout: Layout, dtype: torch.dtype
    ) -> Tensor:
        if not self.looks_up(layout):
            raise QuantdockError(f"the {self.name} kernel cannot look up this layer's rows")
        layer, count = Tiled(*packed), token_ids.numel()
        rows = token_ids.new_empty(count, layout.in_features, dtype=dtype)
        gpu, encoding = check_layer(rows, layer, layout, (), rounding.UNROUNDED)
        check_tensor("token ids", token_ids, (count,), torch.int64, gpu.ordinal)
        if count:
            expand_into(rows, gpu, layer, encoding, token_ids)
        return rows

    def fuses_gate(self, layout: Layout, device: torch.device) -> bool:
        if layout.is_exl3 or layout.out_features % (2 * TILE_ROWS):
            return False
        return driver.gpu_at(device.index).capability == HOPPER  # others leave prompts to cuBLAS

    def fuses_norm(self, layout: Layout, device: torch.device) -> bool:
        return bool(self._rounding(layout)) and layout.in_features % CHUNK == 0

    def multiply_normed(
        self,
        x: Tensor,
        norm: Norm,
        packed: Sequence[Tensor],
        layout: Layout,
        bias: Tensor | None,
        gate: Activation | None,
    ) -> tuple[Tensor, Tensor]:
        is_plain = all(is_aligned(t) for t in (x, norm.residual, norm.scales[None]))
        if not (is_plain and 0 < len(x) <= _MAX_ROWS and self.fuses_norm(layout, x.device)):
            return super().multiply_normed(x, norm, packed, layout, bias, gate)
        check_tensor("residual", norm.residual, x.shape, x.dtype, x.get_device())
        check_tensor("norm's scales", norm.scales, x.shape[1:], x.dtype, x.get_device())
        normed = rounding.Normed(norm, torch.empty_like(x))
        return self.multiply(x, packed, layout, bias, gate, normed), normed.totals

    def multiply(
        self,
        x: Tensor,
        packed: Sequence[Tensor],
        layout: Layout,
        bias: Tensor | None,
        gate: Activation | None = None,
        normed: rounding.Normed | None = None,
    ) -> Tensor:
        if gate and not self.fuses_gate(layout, x.device):
            raise QuantdockError(f"the {self.name} kernel cannot fuse this layer's gate here")
        layer, how = Tiled(*packed), self._rounding(layout)
        gpu, encoding = check_layer(x, layer, layout, (), how)
        check_tensor("inputs", x, (*x.shape[:1], layout.in_features), x.dtype, gpu.ordinal)
        if bias is not None:
            bias = bias.to(x.dtype).contiguous()
            check_tensor("bias", bias, (layout.out_features,), x.dtype, gpu.ordinal)
        tokens = x.shape[0]
        if tokens == 0:
            return x.new_empty(0, layout.out_features // (2 if gate else 1))
        if tokens > _MAX_ROWS:
            return torch.cat(
                [self.multiply(part, packed, layout, bias, gate) for part in x.split(_MAX_ROWS)]
            )
        padded, has_picks = exl3.padded_layout(layer, layout), layer.picks.numel()
        epilogue = Epilogue(gate, gated=True, routed=False) if gate else _PLAIN
        projection = Projection(layer, padded, encoding, how, None if has_picks else bias, epilogue)
        y = matmul(gpu, prepared_inputs(gpu, x, projection, normed), projection)
        if not has_picks:
            return y
        y = y.index_select(1, layer.picks)
        return y if bias is None else y.add_(bias.detach())

    multiply_gated = multiply

    def multiply_routed(
        self,
        x: Tensor,
        experts: Tensor,
        stacked: Sequence[Tensor],
        layout: Layout,
        slots: Tensor | None = None,
    ) -> Tensor:
        """Unknown experts give zeros too."""
        stack = StackedProjection(list(stacked), layout, None, slots)
        gpu, projection = self._projection(x, stack, Epilogue(), Tiled(*stacked).count_of_experts)
        rows = _run_routed(gpu, x, experts, None, [projection])
        if layout.is_exl3:
            rows = exl3.mix(gpu, rows, projection.packed, experts=experts)
        if (picks := projection.packed.picks).numel():
            rows = rows.gather(1, picks[experts.flatten().clamp(0, len(picks) - 1)])
        return rows.view(*experts.shape, layout.out_features)

    def run_experts(
        self,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        up: StackedProjection,
        down: StackedProjection,
        activation: Activation,
    ) -> Tensor:
        x, inner = x.contiguous(), down.layout.in_features
        gated = up.layout.out_features != inner
        if inner % GATE_ROWS or up.layout.out_features != inner * (1 + gated):
            raise QuantdockError(
                f"the cuda kernel cannot fuse experts with {up.layout.out_features} inner outputs "
                f"and {inner} inner inputs"
            )
        if up.layout.is_exl3 or down.layout.is_exl3:
            raise QuantdockError(
                "the cuda kernel cannot fuse EXL3 experts, whose outputs are mixed"
            )
        count = Tiled(*up.tensors).count_of_experts
        gpu, first = self._projection(x, up, Epilogue(activation, gated), count)
        _, second = self._projection(x, down, Epilogue(), count)
        experts, weights = experts.contiguous(), weights.float().contiguous()
        check_tensor("routing weights", weights, experts.shape, torch.float32, gpu.ordinal)
        return _run_routed(gpu, x, experts, weights, [first, second])

    def dry_run(self) -> AbstractContextManager[None]:
        return driver.dry_run()

    def batch_sizes(self, max_tokens: int) -> list[int]:
        return sorted({rounded_tokens(tokens) for tokens in range(1, max_tokens + 1)})

    def _projection(
        self, x: Tensor, stack: StackedProjection, epilogue: Epilogue, count: int
    ) -> tuple[Gpu, Projection]:
        layer, layout, how = Tiled(*stack.tensors), stack.layout, self._rounding(stack.layout)
        gpu, encoding = check_layer(x, layer, layout, (count,), how, stack.slots)
        if not 0 < count <= _MAX_EXPERTS:
            raise QuantdockError(f"the cuda kernel takes 1 to {_MAX_EXPERTS} experts, not {count}")
        if stack.bias is not None:
            check_tensor("bias", stack.bias, (count, layout.out_features), x.dtype, gpu.ordinal)
        padded = exl3.padded_layout(layer, layout)
        return gpu, Projection(layer, padded, encoding, how, stack.bias, epilogue, stack.slots)


def _run_routed(
    gpu: Gpu, x: Tensor, experts: Tensor, weights: Tensor | None, projections: list[Projection]
) -> Tensor:
    tokens, top_k = x.shape[0], experts.shape[-1]
    check_tensor("inputs", x, (tokens, projections[0].layout.in_features), x.dtype, gpu.ordinal)
    check_tensor("experts", experts, (tokens, top_k), torch.int32, gpu.ordinal)
    if tokens * top_k == 0:
        return x.new_zeros(0 if weights is None else tokens, projections[-1].layout.out_features)
    if tokens * top_k <= _MAX_ROWS or tokens == 1:
        return run(gpu, x, experts, weights, projections)
    shares = (None, None) if weights is None else weights.chunk(2)
    halves = zip(x.chunk(2), experts.chunk(2), shares, strict=True)
    return torch.cat([_run_routed(gpu, *half, projections) for half in halves])
