"""TGI's mixture-of-experts layer on packed experts. Only the routed ones run."""

from typing import Any

from text_generation_server.layers import moe as tgi
from torch import Tensor, nn

from quantdock.errors import QuantdockError
from quantdock.layers.experts import Expert, QuantExperts

_PARTS = "gate_proj", "up_proj", "down_proj"


class RoutedLayer(nn.Module):
    """Does the work of ``SparseMoELayer``. TGI sums the ranks' outputs."""

    def __init__(
        self,
        scoring_func: str | None = None,
        e_score_correction_bias: Tensor | None = None,
        **settings: Any,
    ) -> None:
        """``settings`` are the other arguments, which ``DenseMoELayer`` takes too."""
        super().__init__()
        prefix, weights = settings["prefix"], settings["weights"]
        if scoring_func not in (None, "softmax") or e_score_correction_bias is not None:
            raise QuantdockError(
                f"{prefix}: {scoring_func} routing with a correction bias, as in DeepSeek-V3, "
                "is not supported on packed experts in TGI: serve it with vLLM"
            )
        self._routing = {name: value for name, value in settings.items() if name != "weights"}
        self.dense: nn.Module | None = None
        parts = [settings.get(f"{part}_name", part) for part in _PARTS]
        names = [[f"{prefix}.{i}.{part}" for part in parts] for i in range(settings["n_experts"])]
        if not all(weights.loader.packed_layer(weights, name) for each in names for name in each):
            self.dense = tgi.DenseMoELayer(**settings)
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
