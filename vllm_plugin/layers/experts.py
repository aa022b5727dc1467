"""vLLM's routed experts on our kernels. vLLM routes; packed or dense weights fill the experts."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from quantdock.errors import QuantdockError
from vllm_plugin.layers.expert_layout import DOWN, FIRST, on_all_tokens


class QuantMoEMethod(FusedMoEMethodBase):
    def __init__(self, moe: Any, *, rounds: bool = False) -> None:
        super().__init__(moe)
        self.rounds = rounds  # whether the user asks for 8-bit activations

    def create_weights(self, layer: Any, *args: Any, **attributes: Any) -> None:
        """The weights take no memory: one number for each row."""
        lora = get_current_vllm_config().lora_config
        if lora is not None and is_in_target_modules(layer.layer_name, lora.target_modules):
            self._prepare_for_adapters(layer, lora)
        inner, hidden = self.moe.intermediate_size_per_partition, self.moe.hidden_dim
        shapes = {FIRST: (inner * (1 + self.moe.is_act_and_mul), hidden), DOWN: (hidden, inner)}
        for projection, (outputs, inputs) in shapes.items():
            rows = torch.full((layer.local_num_experts, outputs), torch.nan)
            tensors = {"weight": rows.to(layer.params_dtype)[..., None].expand(-1, -1, inputs)}
            tensors |= {"bias": rows.to(layer.params_dtype, copy=True)} if self.moe.has_bias else {}
            for kind, tensor in tensors.items():
                parameter = nn.Parameter(tensor, requires_grad=False)
                # Without the second, the offloader would write it out in full.
                vars(parameter).update(attributes, _vllm_is_uva_offloaded=True)
                layer.register_parameter(f"{projection}_{kind}", parameter)

    def _prepare_for_adapters(self, layer: Any, lora: Any) -> None:
        way_out = "name the other layers, as in --lora-target-modules qkv_proj o_proj"
        parallel = self.moe.moe_parallel_config
        divides_tokens = max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1
        if divides_tokens or lora.fully_sharded_loras:
            raise QuantdockError(
                f"{layer.layer_name}: LoRA on packed experts works neither with data, context or "
                f"sequence parallelism nor with --fully-sharded-loras: {way_out}"
            )
        try:
            from vllm_plugin.layers.expert_lora import AdaptedKernel
        except ImportError as error:
            raise QuantdockError(
                f"this vLLM cannot put LoRA on packed experts ({error}): {way_out}"
            ) from error
        self.moe_kernel = AdaptedKernel(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if not hasattr(layer, "packed"):
            raise QuantdockError(f"{layer.layer_name} was not loaded: use --load-format auto")

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        return on_all_tokens(layer, layer.packed.forward, x, topk_ids, topk_weights)
