"""vLLM's routed experts on our kernels. vLLM routes; packed or dense weights fill the experts."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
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
from vllm_plugin.loading.install import install
from vllm_plugin.loading.ledger import Ledger, misfit
from vllm_plugin.loading.packed_view import PackedView, Part

_GATE, _UP, _DOWN = "w1", "w3", "w2"  # vLLM's shard ids; experts without a gate have no w3
_HOLDERS = ("w13_weight", "w2_weight")


class QuantMoEMethod(FusedMoEMethodBase):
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

        for name in _HOLDERS:
            holder = nn.Parameter(torch.empty(0, dtype=layer.params_dtype), requires_grad=False)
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


class ExpertsLoader:
    """Fills one layer of experts, and packs it as soon as this rank's are all there."""

    def __init__(self, layer: Any, name: str, ledger: Ledger) -> None:
        self.layer, self.name, self._ledger = layer, name, ledger
        self._moe = layer.quant_method.moe
        self._holders = {name: getattr(layer, name) for name in _HOLDERS}
        self._device = layer.w2_weight.device
        self._shards = (_GATE, _UP, _DOWN) if self._moe.is_act_and_mul else (_GATE, _DOWN)
        self._quantize: Callable[[Tensor], Weight] | None = None
        self._arrived: dict[tuple[int, str], Part | Weight] = {}

    @property
    def reloads_itself(self) -> bool:
        return hasattr(self.layer, "packed")

    def quantize_on_arrival(self, quantize: Callable[[Tensor], Weight]) -> None:
        self._quantize = quantize

    def mark_unloaded(self) -> None:
        """What has arrived is known without marks."""

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        def load(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> bool:
            return self._receive(loaded_weight, *args, **kwargs)

        load.supports_moe_loading = True  # type: ignore[attr-defined]
        for name, holder in self._holders.items():
            holder.weight_loader = load
            self.layer.register_parameter(name, holder)
        try:
            yield
        finally:
            self._hide_holders()

    def finish(self) -> None:
        if not self.reloads_itself:
            self._require_every_expert()

    def finish_reload(self) -> None:
        if self._arrived:
            self._require_every_expert()

    def fill_randomly(self, spec: Spec) -> None:
        def draw(expert: int, shard: str) -> Weight:
            name = f"{self.layer.layer_name}.{expert}.{self._name(shard)}"
            if (weight := spec.random_weight(name, *self._shape(shard), self._device)) is None:
                raise _dense_experts(self.layer)
            return self._own_share(weight, shard)

        self._pack(draw)
        self._hide_holders()

    def _receive(
        self,
        tensor: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        expert = self.layer._map_global_expert_id_to_local_expert_id(expert_id)
        if expert < 0:
            return False
        self._arrived[expert, shard_id] = self._held(tensor, weight_name, shard_id)
        if len(self._arrived) == self.layer.local_num_experts * len(self._shards):
            self._pack(self._weight)
        return True

    def _held(self, tensor: Tensor, name: str, shard: str) -> Part | Weight:
        outputs, inputs = self._shape(shard)
        parts = tensor.parts() if isinstance(tensor, PackedView) else None
        if parts and len(parts) == 1:
            if tensor.shape != (outputs, inputs):
                raise misfit(parts[0].layer, f"{outputs} outputs and {inputs} inputs")
            self._ledger.record(parts, has_bias=False)
            return parts[0]
        if self._quantize is None:
            raise _dense_experts(self.layer)
        if tensor.shape != (outputs, inputs):
            raise QuantdockError(f"{name} is {list(tensor.shape)}; expected {[outputs, inputs]}")
        dense = tensor.to(self._device, self.layer.params_dtype)
        return self._own_share(self._quantize(dense), shard)

    def _weight(self, expert: int, shard: str) -> Weight:
        held = self._arrived.pop((expert, shard))
        if isinstance(held, Part):
            return self._own_share(held.weight(self._device, self.layer.params_dtype), shard)
        return held

    def _require_every_expert(self) -> None:
        for expert, shard in itertools.product(range(self.layer.local_num_experts), self._shards):
            if (expert, shard) not in self._arrived:
                what = f"the {self._name(shard)} of its expert {expert} on this rank"
                raise self._ledger.missing(f"{self.layer.layer_name} {what}")

    def _pack(self, weight: Callable[[int, str], Weight]) -> None:
        def expert(i: int) -> Expert:
            *gate, up, down = (weight(i, shard) for shard in self._shards)
            return Expert(gate[0] if gate else None, up, down)

        packed = QuantExperts(
            map(expert, range(self.layer.local_num_experts)),
            dtype=self.layer.params_dtype,
            activation=self.layer.activation.value.removesuffix("_no_mul"),
        )
        install(self.layer, self.name, packed)

    def _hide_holders(self) -> None:
        if self.reloads_itself:
            for name in self._holders:
                delattr(self.layer, name)

    def _shape(self, shard: str) -> tuple[int, int]:
        """Before tensor parallelism cuts it."""
        inner = self._moe.intermediate_size_per_partition * self._moe.tp_size
        return (self._moe.hidden_dim, inner) if shard == _DOWN else (inner, self._moe.hidden_dim)

    def _own_share(self, weight: Weight, shard: str) -> Weight:
        share, rank = self._moe.intermediate_size_per_partition, self._moe.tp_rank
        cut = cut_inputs if shard == _DOWN else cut_outputs
        return cut(weight, rank * share, (rank + 1) * share)

    def _name(self, shard: str) -> str:
        role = {_GATE: "gate", _UP: "up", _DOWN: "down"}[shard]
        return str(getattr(self.layer, f"ckpt_{role}_proj_name"))


def _dense_experts(layer: Any) -> QuantdockError:
    return QuantdockError(
        f"{layer.layer_name}: dense experts in a quantized model are not supported: "
        "use a checkpoint that packs all of them"
    )
