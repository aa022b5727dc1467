"""What vLLM's layer of experts says about its rows, its activation and its share of the experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pcp_group

from quantdock.kernels.activation import Activation

FIRST, DOWN = "w13", "w2"  # vLLM's names; the first projection is the gate and `up` together
_GPT_OSS = Activation("silu", limit=7.0, alpha=1.702, beta=1.0)


def local_ids(layer: Any, experts: Tensor) -> Tensor:
    """Negative for the experts of other ranks."""
    if (of_rank := layer.expert_map) is None:
        return experts
    return torch.where(experts < 0, -1, of_rank[experts])


def on_all_tokens(
    layer: Any, run: Callable[..., Tensor], x: Tensor, experts: Tensor, weights: Tensor
) -> Tensor:
    """Gives ``run`` the tokens of every rank, with the local numbers of their experts.

    vLLM brings them itself, except where only prefill contexts divide both tokens and experts.
    """
    ranks = layer.moe_config.moe_parallel_config
    if ranks.pcp_size == 1 or not ranks.use_ep or ranks.dp_size > 1 or ranks.is_sequence_parallel:
        return run(x, local_ids(layer, experts), weights)
    group = get_pcp_group()
    x, experts, weights = (group.all_gather(each, dim=0) for each in (x, experts, weights))
    result: Tensor = group.reduce_scatter(run(x, local_ids(layer, experts), weights), dim=0)
    return result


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
    """Their rows in the first projection; only ``up``'s where there is no gate."""
    inner = layer.moe_config.intermediate_size_per_partition
    if not layer.moe_config.is_act_and_mul:
        return (slice(inner),)
    if layer.activation.value == "swigluoai":
        return slice(0, None, 2), slice(1, None, 2)
    return slice(inner), slice(inner, None)
