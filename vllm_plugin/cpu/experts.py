"""Unquantized experts in torch, in place of the operator that only vLLM's CPU builds have."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, UnquantizedFusedMoEMethod

from vllm_plugin.layers.expert_layout import activation_of, gate_and_up, local_ids


@CustomOp.register_oot(name="UnquantizedFusedMoEMethod")
class DenseExpertsMethod(UnquantizedFusedMoEMethod):
    is_monolithic = False
    unquantized_backend = None

    def __init__(self, moe: Any) -> None:
        FusedMoEMethodBase.__init__(self, moe)  # vLLM's own would look for a kernel

    def process_weights_after_loading(self, layer: Any) -> None:
        """The weights stay as they were loaded."""

    def forward_native(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        experts = local_ids(layer, topk_ids)
        activation, cuts = activation_of(layer), gate_and_up(layer)
        result = torch.zeros_like(x, dtype=torch.float32)
        for expert in experts[experts >= 0].unique().tolist():
            tokens, slots = (experts == expert).nonzero(as_tuple=True)
            shares = [topk_weights[tokens, slots, None], topk_weights.new_ones(1)]
            after, before = shares[::-1] if layer.apply_router_weight_on_input else shares
            first_bias, down_bias = (
                (layer.w13_bias[expert], layer.w2_bias[expert])
                if self.moe.has_bias
                else (None, None)
            )
            first = linear((x[tokens] * before).to(x.dtype), layer.w13_weight[expert], first_bias)
            inner = activation.apply(*(first[:, cut] for cut in cuts))
            output = linear(inner, layer.w2_weight[expert], down_bias)
            result.index_add_(0, tokens, output.float() * after)
        return result.to(x.dtype)

    forward_cpu = forward_native
