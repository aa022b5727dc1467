"""TGI's mixture-of-experts layer on packed experts. Only the routed ones run."""

from typing import Any

from text_generation_server.layers import moe as tgi
from torch import Tensor, nn

from quantdock.errors import QuantdockError
from quantdock.layers.experts import Expert, QuantExperts


class RoutedLayer(nn.Module):
    """Does the work of ``SparseMoELayer``. TGI sums the ranks' outputs."""

    def __init__(
        self,
        *,
        prefix: str,
        weights: Any,
        n_experts: int,
        gate_proj_name: str = "gate_proj",
        up_proj_name: str = "up_proj",
        down_proj_name: str = "down_proj",
        scoring_func: str | None = None,
        e_score_correction_bias: Tensor | None = None,
        **routing: Any,
    ) -> None:
        super().__init__()
        if scoring_func not in (None, "softmax") or e_score_correction_bias is not None:
            raise QuantdockError(
                f"{prefix}: {scoring_func} routing with a correction bias, as in DeepSeek-V3, "
                "is not supported on packed experts in TGI: serve it with vLLM"
            )
        self._routing = routing
        self.dense: nn.Module | None = None
        parts = {
            "gate_proj_name": gate_proj_name,
            "up_proj_name": up_proj_name,
            "down_proj_name": down_proj_name,
        }
        names = [[f"{prefix}.{i}.{part}" for part in parts.values()] for i in range(n_experts)]
        if not all(weights.loader.packed_layer(weights, name) for each in names for name in each):
            layout = {"prefix": prefix, "weights": weights, "n_experts": n_experts, **parts}
            self.dense = tgi.DenseMoELayer(**layout, **routing)
            return
        experts = (
            Expert(
                *weights.loader.get_multi_weights_col(weights, [gate, up], 0).parts,
                *weights.loader.get_weights_row(weights, down).parts,
            )
            for gate, up, down in names
        )
        self.experts = QuantExperts(experts, dtype=weights.dtype)

    def forward(self, x: Tensor, *, gating_output: Tensor) -> Tensor:
        if self.dense is not None:
            return self.dense(x, gating_output=gating_output)
        x, routing = x.view(-1, x.shape[-1]), self._routing
        arguments = x, gating_output, routing["topk"], routing["renormalize"]
        if routing["n_expert_group"] is None:
            shares, chosen = tgi.fused_topk(*arguments)
        else:
            groups = routing["n_expert_group"], routing["topk_group"]
            shares, chosen = tgi.grouped_topk(*arguments, *groups)
        return self.experts(x, chosen, shares)
