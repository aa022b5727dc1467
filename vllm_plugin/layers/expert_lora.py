"""LoRA on packed experts. Each projection runs alone, so that an adapter can add to it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEKernel,
    FusedMoEKernelModularImpl,
)
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)

from vllm_plugin.layers.expert_layout import gate_and_up, local_ids

# What the adapters add to the first projection, and a function for the weighted second one.
_Changes = tuple[Tensor, Callable[[Tensor], Tensor]]


class AdaptedKernel(FusedMoEKernel):
    """vLLM puts adapters only on experts that have one of these. It then calls `apply`."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self.impl = FusedMoEKernelModularImpl.__new__(FusedMoEKernelModularImpl)
        self.impl.prepare_finalize = MoEPrepareAndFinalizeNoDPEPModular()
        self.impl.fused_experts = self._adapters = _Adapters(layer)

    def apply(
        self, hidden_states: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        layer, x, weights = self._layer, hidden_states, topk_weights
        experts, ids = layer.packed, local_ids(layer, topk_ids)
        if experts.weights_on_inputs:  # vLLM then routes a token to one expert
            x, weights = (x * weights).to(x.dtype), torch.ones_like(weights)
        changes = self._adapters.on_gpu if x.is_cuda else self._adapters.on_cpu
        first, second = changes(x, topk_ids, weights)
        parts = zip(experts.first_products(x, ids), gate_and_up(layer), strict=True)
        hidden = experts.activation.apply(*(part + first[..., rows] for part, rows in parts))
        outputs = experts.second_product(hidden, ids) * weights[..., None] + second(hidden)
        result: Tensor = outputs.sum(1).to(x.dtype)
        return result


class _Adapters(LoRAExpertsMixin):
    consumes_expert_mask = False

    def __init__(self, layer: Any) -> None:
        self._layer, self.moe_config = layer, layer.moe_config

    def on_gpu(self, x: Tensor, ids: Tensor, weights: Tensor) -> _Changes:
        """With vLLM's own kernels, which read only the shapes of the experts' weights."""
        layer, context = self._layer, self._lora_context
        shared = {"topk_weights": weights, "w1": layer.w13_weight, "w2": layer.w2_weight}
        shared |= {"num_tokens": len(x), "top_k_num": ids.shape[1]}
        first = x.new_zeros(*ids.shape, layer.w13_weight.shape[1])
        sorting = self.apply_w13_lora(
            context, y=first, x=x, topk_ids=ids, expert_map=layer.expert_map, **shared
        )
        names = "sorted_token_ids_lora", "expert_ids_lora", "num_tokens_post_padded_lora"
        shared |= dict(zip((*names, "token_lora_mapping"), sorting, strict=True))

        def second(hidden: Tensor) -> Tensor:
            change = x.new_zeros(*ids.shape, x.shape[1])
            self.apply_w2_lora(context, y=change, x=hidden.flatten(0, 1), **shared)
            return change

        return first, second

    def on_cpu(self, x: Tensor, ids: Tensor, weights: Tensor) -> _Changes:
        layer, context, ids = self._layer, self._lora_context, local_ids(self._layer, ids)
        adapters = context.punica_wrapper.token_lora_indices[: len(x), None].expand_as(ids)

        def change(inputs: Tensor, a: Tensor, b: Tensor) -> Tensor:
            result = inputs.new_zeros(*ids.shape, b.shape[2])
            for adapter, expert, chosen in _by_adapter(adapters, ids, context.adapter_enabled):
                # A factor that all experts share is stored once.
                down, up = (each[adapter, expert % each.shape[1]].to(x.dtype) for each in (a, b))
                result[chosen] = inputs[chosen] @ down.T @ up.T
            return result

        first = x.new_empty(*ids.shape, layer.w13_weight.shape[1])
        places = gate_and_up(layer) if context.w13_num_slices > 1 else (slice(None),)
        factors = zip(places, context.w13_lora_a_stacked, context.w13_lora_b_stacked, strict=True)
        for rows, a, b in factors:
            first[..., rows] = change(x[:, None].expand(*ids.shape, -1), a, b)
        (a,), (b,) = context.w2_lora_a_stacked, context.w2_lora_b_stacked
        return first, lambda hidden: change(hidden, a, b) * weights[..., None]


def _by_adapter(
    adapters: Tensor, experts: Tensor, enabled: Sequence[int]
) -> Iterator[tuple[int, int, Tensor]]:
    pairs = torch.stack([adapters, experts], -1).flatten(0, 1).unique(dim=0)
    for adapter, expert in pairs.tolist():
        if adapter >= 0 and expert >= 0 and enabled[adapter]:
            yield adapter, expert, (adapters == adapter) & (experts == expert)
