"""vLLM's routed experts on our kernels. vLLM routes; packed or dense weights fill the experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from quantdock.errors import QuantdockError
from quantdock.kernels.activation import Activation

FIRST, DOWN = "w13", "w2"  # vLLM's names; the first product is the gate and `up` together
_GPT_OSS = Activation("silu", limit=7.0, alpha=1.702, beta=1.0)


class QuantMoEMethod(FusedMoEMethodBase):
    def create_weights(self, layer: Any, *args: Any, **attributes: Any) -> None:
        """The weights take no memory: one number for each row."""
        lora = get_current_vllm_config().lora_config
        if lora is not None and is_in_target_modules(layer.layer_name, lora.target_modules):
            raise QuantdockError(
                f"{layer.layer_name}: LoRA on packed experts is not supported: "
                "name the other layers, as in --lora-target-modules qkv_proj o_proj"
            )
        inner, hidden = self.moe.intermediate_size_per_partition, self.moe.hidden_dim
        shapes = {FIRST: (inner * (1 + self.moe.is_act_and_mul), hidden), DOWN: (hidden, inner)}
        for product, (outputs, inputs) in shapes.items():
            rows = torch.full((layer.local_num_experts, outputs), torch.nan)
            tensors = {"weight": rows.to(layer.params_dtype)[..., None].expand(-1, -1, inputs)}
            tensors |= {"bias": rows.to(layer.params_dtype, copy=True)} if self.moe.has_bias else {}
            for kind, tensor in tensors.items():
                parameter = nn.Parameter(tensor, requires_grad=False)
                # Without the second, the offloader would write it out in full.
                vars(parameter).update(attributes, _vllm_is_uva_offloaded=True)
                layer.register_parameter(f"{product}_{kind}", parameter)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if not hasattr(layer, "packed"):
            raise QuantdockError(f"{layer.layer_name} was not loaded: use --load-format auto")

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        result: Tensor = layer.packed.forward(x, local_ids(layer, topk_ids), topk_weights)
        return result


def local_ids(layer: Any, experts: Tensor) -> Tensor:
    """Negative for the experts of other ranks."""
    if (of_rank := layer.expert_map) is None:
        return experts
    return torch.where(experts < 0, -1, of_rank[experts])


def activation_of(layer: Any) -> Activation:
    """What vLLM's ``apply_moe_activation`` computes for this layer."""
    name, limit, moe = layer.activation.value, layer.swiglu_limit, layer.moe_config
    if name == "swigluoai":
        return _GPT_OSS
    if name == "swigluoai_uninterleave":
        return Activation("silu", limit, layer.swiglu_alpha or 1.0, layer.swiglu_beta or 0.0)
    if name == "swiglustep":
        return Activation("silu_step", _GPT_OSS.limit if limit is None else limit)
    if name == "situ":
        return Activation(name, moe.activation_situ_linear_beta, moe.activation_situ_beta)
    return Activation(name.removesuffix("_no_mul"), limit if name == "silu" else None)


def gate_and_up(layer: Any) -> tuple[slice, ...]:
    """Their rows in the first product; only ``up``'s where there is no gate."""
    inner = layer.moe_config.intermediate_size_per_partition
    if not layer.moe_config.is_act_and_mul:
        return (slice(inner),)
    if layer.activation.value == "swigluoai":
        return slice(0, None, 2), slice(1, None, 2)
    return slice(inner), slice(inner, None)
