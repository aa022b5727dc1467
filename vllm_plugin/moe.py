"""vLLM's routed experts on our kernels. vLLM routes; tickets or dense weights fill the experts."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from quantdock.checkpoint.spec import Spec
from quantdock.errors import QuantdockError
from quantdock.layers.experts import Expert, QuantExperts
from quantdock.weight import Weight
from quantdock.weight.sharding import cut_inputs, cut_outputs
from vllm_plugin.linear import drop_biases
from vllm_plugin.row_ids import Tickets

_GATE, _UP, _DOWN = "w1", "w3", "w2"  # vLLM's shard ids; experts without a gate have no w3
_HOLDERS = ("w13_qweight", "w2_qweight", "w13_weight", "w2_weight")


class QuantMoEMethod(FusedMoEMethodBase):
    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        self.quantize: Callable[[Tensor], Weight] | None = None
        self._shards = (_GATE, _UP, _DOWN) if moe.is_act_and_mul else (_GATE, _DOWN)
        self._arrived: dict[tuple[int, str], Any] = {}  # tickets, or weights quantized at load

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        unsupported = {
            "biases": self.moe.has_bias,
            "a clamped activation": layer.swiglu_limit is not None,
            "routing weights on their inputs": layer.apply_router_weight_on_input,
        }
        if feature := next((name for name, used in unsupported.items() if used), None):
            raise QuantdockError(f"{layer.layer_name}: experts with {feature} are not supported")
        lora = get_current_vllm_config().lora_config
        if lora is not None and is_in_target_modules(layer.layer_name, lora.target_modules):
            raise QuantdockError(
                f"{layer.layer_name}: LoRA on packed experts is not supported: "
                "name the other layers, as in --lora-target-modules qkv_proj o_proj"
            )

        def load(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> bool:
            return self._receive(layer, loaded_weight, *args, **kwargs)

        for name in _HOLDERS:
            holder = nn.Parameter(torch.empty(0, dtype=layer.params_dtype), requires_grad=False)
            vars(holder).update(weight_loader=load)
            layer.register_parameter(name, holder)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if not hasattr(layer, "packed"):
            raise QuantdockError(f"{layer.layer_name} was not loaded: use --load-format auto")

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        if (local_ids := layer.expert_map) is not None:
            topk_ids = torch.where(topk_ids < 0, -1, local_ids[topk_ids])
        result: Tensor = layer.packed.forward(x, topk_ids, topk_weights)
        return result

    def finish(self, layer: Any, tickets: Tickets) -> None:
        def redeem(expert: int, shard: str) -> Weight:
            held, (outputs, inputs) = self._arrived.pop((expert, shard)), self._shape(shard)
            if held.numel() != outputs:
                raise tickets.misfit(tickets.name(held), f"{outputs} outputs")
            [(name, weight)] = tickets.redeem(held, inputs, layer.w2_weight.device)
            drop_biases(tickets, [name])
            return self._own_share(weight, shard)

        for key in itertools.product(range(layer.local_num_experts), self._shards):
            if key not in self._arrived:
                raise QuantdockError(
                    f"{tickets.checkpoint.folder}: no tensor gives {layer.layer_name} the "
                    f"{self._name(layer, key[1])} of its expert {key[0]} on this rank"
                )
        self._pack(layer, redeem)

    def fill_randomly(self, layer: Any, spec: Spec) -> None:
        def draw(expert: int, shard: str) -> Weight:
            name = f"{layer.layer_name}.{expert}.{self._name(layer, shard)}"
            weight = spec.random_weight(name, *self._shape(shard), layer.w2_weight.device)
            if weight is None:
                raise _dense_experts(layer)
            return self._own_share(weight, shard)

        self._pack(layer, draw)

    def _receive(
        self,
        layer: Any,
        tensor: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        expert = layer._map_global_expert_id_to_local_expert_id(expert_id)
        if expert < 0:
            return False
        if not tensor.is_floating_point():
            self._arrived[expert, shard_id] = tensor
            return True
        if self.quantize is None:
            raise _dense_experts(layer)
        if tensor.shape != (shape := self._shape(shard_id)):
            raise QuantdockError(f"{weight_name} is {list(tensor.shape)}; expected {list(shape)}")
        dense = tensor.to(layer.w2_weight.device, layer.params_dtype)
        self._arrived[expert, shard_id] = self._own_share(self.quantize(dense), shard_id)
        if len(self._arrived) == layer.local_num_experts * len(self._shards):
            self._pack(layer, lambda *key: self._arrived.pop(key))
        return True

    def _pack(self, layer: Any, weight: Callable[[int, str], Weight]) -> None:
        def expert(i: int) -> Expert:
            *gate, up, down = (weight(i, shard) for shard in self._shards)
            return Expert(gate[0] if gate else None, up, down)

        layer.packed = QuantExperts(
            map(expert, range(layer.local_num_experts)),
            dtype=layer.params_dtype,
            activation=layer.activation.value.removesuffix("_no_mul"),
        )
        for name in _HOLDERS:
            delattr(layer, name)

    def _shape(self, shard: str) -> tuple[int, int]:
        """Before tensor parallelism cuts it."""
        inner = self.moe.intermediate_size_per_partition * self.moe.tp_size
        return (self.moe.hidden_dim, inner) if shard == _DOWN else (inner, self.moe.hidden_dim)

    def _own_share(self, weight: Weight, shard: str) -> Weight:
        share, rank = self.moe.intermediate_size_per_partition, self.moe.tp_rank
        cut = cut_inputs if shard == _DOWN else cut_outputs
        return cut(weight, rank * share, (rank + 1) * share)

    @staticmethod
    def _name(layer: Any, shard: str) -> str:
        role = {_GATE: "gate", _UP: "up", _DOWN: "down"}[shard]
        return str(getattr(layer, f"ckpt_{role}_proj_name"))


def _dense_experts(layer: Any) -> QuantdockError:
    return QuantdockError(
        f"{layer.layer_name}: dense experts in a quantized model are not supported: "
        "use a checkpoint that packs all of them"
    )
