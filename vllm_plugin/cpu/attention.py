"""Paged attention in torch. Caches are [blocks, KV heads, block size, head size].

Argument order is vLLM's.
"""

import torch
from torch import Tensor

_QUERIES_AT_ONCE = 256  # bounds the score matrix


def write_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *unused: object
) -> None:
    tokens = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[tokens] // keys.shape[2], slots[tokens] % keys.shape[2]
    keys[blocks, :, offsets] = key[tokens].to(keys.dtype)
    values[blocks, :, offsets] = value[tokens].to(values.dtype)


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    output: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    window: int,
    block_table: Tensor,
    soft_cap: float,
    schedule: None,
    sinks: Tensor | None,
    causal_by_request: Tensor | None,
    *unused: object,
) -> None:
    kv_heads, bounds = keys.shape[1], starts.tolist()
    for row, length in enumerate(lengths.tolist()):
        is_causal = causal if causal_by_request is None else bool(causal_by_request[row])
        for start in range(bounds[row], bounds[row + 1], _QUERIES_AT_ONCE):
            stop = min(start + _QUERIES_AT_ONCE, bounds[row + 1])
            first = length - (bounds[row + 1] - start)  # the position of the first query
            low = max(0, first - window + 1) if window > 0 else 0
            high = first + stop - start if is_causal else length
            # [KV heads, queries of a KV head, tokens, head size]
            q = query[start:stop].float().unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3) * scale
            scores = q.flatten(1, 2) @ _read(keys, block_table[row], low, high).mT
            scores = scores.view(-1, stop - start, high - low)
            if soft_cap:
                scores = scores.div_(soft_cap).tanh_().mul_(soft_cap)
            if stop - start > 1 or alibi_slopes is not None or not is_causal:
                behind = torch.arange(first, first + stop - start)[:, None] - torch.arange(
                    low, high
                )
                _mask(scores, behind, is_causal, window, alibi_slopes)
            weights = scores.softmax(-1)
            if sinks is not None:
                weights *= (scores.logsumexp(-1, True) - sinks.float()[:, None, None]).sigmoid()
            mixed = weights.view(kv_heads, -1, high - low) @ _read(
                values, block_table[row], low, high
            )
            output[start:stop] = mixed.view(-1, stop - start, mixed.shape[-1]).transpose(0, 1)


def _read(cache: Tensor, blocks: Tensor, low: int, high: int) -> Tensor:
    """Positions ``low`` to ``high`` of one request, float32 [KV heads, positions, head size]."""
    size = cache.shape[2]
    pages = cache.transpose(0, 1)[:, blocks[low // size : -(-high // size)]]
    return pages.flatten(1, 2)[:, low % size : low % size + high - low].float()


def _mask(
    scores: Tensor, behind: Tensor, causal: bool, window: int, alibi_slopes: Tensor | None
) -> None:
    if alibi_slopes is not None:
        scores -= alibi_slopes[:, None, None] * behind.abs()
    if causal:
        scores.masked_fill_(behind < 0, -torch.inf)
    if window > 0:
        scores.masked_fill_(behind.abs() >= window, -torch.inf)
