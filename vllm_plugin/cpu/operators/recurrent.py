"""Mamba-2, short convolutions and the gated delta rule, as vLLM's CPU code calls for them."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from quantdock.kernels.cpu.recurrences import convolve, linear_attention

_NORM_EPSILON = 1e-6


def convolution_step(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    conv_state_indices: Tensor,
    *unused: Any,
) -> Tensor:
    """One token of each sequence."""
    histories, slots = conv_state[..., : weight.shape[1] - 1], conv_state_indices.flatten().tolist()
    rows = [convolve(x[i, None], histories[slot], weight, bias) for i, slot in enumerate(slots)]
    return (silu(torch.cat(rows)) if activation else torch.cat(rows)).to(x.dtype)


def mamba_scan(
    out: Tensor,
    final_states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    cu_seqlens: Tensor,
    chunk_states: None = None,
    cu_chunk_seqlens: Tensor | None = None,
) -> None:
    """Sequences laid end to end, with a float32 state for each."""
    if chunk_states is not None:
        raise NotImplementedError("the scan keeps only the state at the end of each sequence")
    heads = x.shape[1]
    for state, span in zip(final_states, itertools.pairwise(cu_seqlens.tolist()), strict=True):
        tokens = slice(*span)
        inputs, step = x[tokens].float(), dt[tokens]
        q, k = (_by_head(each[tokens], heads) for each in (C, B))
        values = (inputs * step[..., None]).transpose(0, 1)
        y = linear_attention(state, q, k, values, (step * A).T).transpose(0, 1)
        y = y if D is None else y + inputs * D.reshape(heads, -1)
        out[tokens] = y if z is None else y * silu(z[tokens].float())


def mamba_step(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    state_batch_indices: Tensor,
    dst_state_batch_indices: Tensor | None,
    null_block_id: int,
    out: Tensor,
    *speculation: Any,
) -> None:
    """One token of each sequence. What belongs to a whole head comes repeated along its axes."""
    dt = dt[..., 0].float() + (0 if dt_bias is None else dt_bias[..., 0])
    dt = softplus(dt) if dt_softplus else dt
    held, starts = state[state_batch_indices.flatten()].float(), torch.arange(len(x) + 1)
    mamba_scan(out, held, x, dt, A[:, 0, 0], B, C, D, z, starts)
    slots = state_batch_indices if dst_state_batch_indices is None else dst_state_batch_indices
    state[slots.flatten()] = held.to(state.dtype)


def gated_delta_rule(mixed: Tensor, rates: Tensor, decays: Tensor, out: Tensor, name: Any) -> None:
    """All of the layer between its projections, for prompts and single tokens alike."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
    from vllm.utils.torch_utils import _resolve_layer_name

    context = get_forward_context()
    if context.attn_metadata is None:  # a warm-up run
        return
    layer = context.no_compile_layers[_resolve_layer_name(name)]
    batch, (histories, states) = context.attn_metadata[layer.prefix], layer.kv_cache[:2]
    histories = histories if is_conv_state_dim_first() else histories.mT
    filters, heads = layer.conv1d.weight.flatten(1), out.shape[1]
    log_decays = -layer.A_log.float().exp() * softplus(decays.float() + layer.dt_bias)
    rates = rates.float().sigmoid() * getattr(layer, "beta_scale", 1.0)
    key_features = (len(filters) - heads * layer.head_v_dim) // 2
    spans = itertools.pairwise(batch.non_spec_query_start_loc.tolist())
    for i, (slot, span) in enumerate(zip(batch.non_spec_state_indices_tensor, spans, strict=False)):
        tokens, history, state = slice(*span), histories[slot], states[slot].float()
        if i >= batch.num_decodes and not batch.has_initial_state[i]:
            history.zero_(), state.zero_()
        inputs = convolve(mixed[tokens], history, filters, layer.conv1d.bias)
        inputs = silu(inputs) if layer.activation else inputs
        *both, values = inputs.tensor_split([key_features, 2 * key_features], 1)
        q, k = (_by_head(_unit(each.unflatten(1, (-1, layer.head_k_dim))), heads) for each in both)
        values = _by_head(values.unflatten(1, (heads, -1)), heads)
        y = linear_attention(state, q, k, values, log_decays[tokens].T, rates[tokens].T)
        out[tokens], states[slot] = y.transpose(0, 1) * layer.head_k_dim**-0.5, state


def _by_head(x: Tensor, heads: int) -> Tensor:
    """[T, G, K] to float32 [H, T, K], where neighbouring heads share a group."""
    return x.float().transpose(0, 1).repeat_interleave(heads // x.shape[1], 0)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
