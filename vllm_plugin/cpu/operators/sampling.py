"""Sampling for vLLM's CPU runner."""

import numpy as np
import torch
from torch import Tensor


def sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """A draw depends on its request's seed and position alone, not on the rest of the batch."""
    scores = logits.float().numpy()
    tokens = scores.argmax(-1)
    for row, request in enumerate(expanded_idx_mapping.tolist()):
        if request < 0 or (warmth := float(temperature[request])) == 0:
            continue
        gaps = scores[row] - scores[row, tokens[row]]
        weights = np.exp(gaps / np.float32(warmth) if apply_temperature else gaps)
        cumulative = weights.cumsum(dtype=np.float64)
        draw = np.random.default_rng([int(seeds[request]) % 2**64, int(positions[row])]).random()
        tokens[row] = min(cumulative.searchsorted(cumulative[-1] * draw, "right"), len(weights) - 1)
    return torch.from_numpy(tokens)


def keep_likeliest(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    """Top-k, then top-p, in place. Sorting the values alone is enough to find the cut."""
    if k is None and p is None:
        return logits
    for row, scores in enumerate(logits.float().numpy()):
        count = len(scores) if k is None else int(k[row])
        share = 1.0 if p is None else float(p[row])
        if count >= len(scores) and share >= 1:
            continue
        ascending = np.sort(scores)
        kept = ascending[ascending.searchsorted(ascending[-min(count, len(scores))]) :]
        if share < 1:
            cumulative = np.exp(kept - kept[-1]).cumsum(dtype=np.float64)
            dropped = cumulative.searchsorted((1 - share) * cumulative[-1], "right")
            kept = kept[min(dropped, len(kept) - 1) :]
        drop = scores < kept[0]
        tied = np.flatnonzero(scores == kept[0])
        drop[tied[: len(tied) - kept.searchsorted(kept[0], "right")]] = True
        logits[row].masked_fill_(torch.from_numpy(drop), -torch.inf)
    return logits


def apply_logit_bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    positions: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool,
) -> None:
    for row, request in enumerate(expanded_idx_mapping.tolist()):
        scores = logits[row]
        if count := int(num_allowed_token_ids[request]):
            ids = allowed_token_ids[request, :count]
            kept = scores[ids]
            scores.fill_(-torch.inf)[ids] = kept
        if count := int(num_logit_bias[request]):
            scores[logit_bias_token_ids[request, :count]] += logit_bias[request, :count]
        if (count := int(num_stop_token_ids[request])) and positions[row] + 1 < min_lens[request]:
            ids = stop_token_ids[request, :count]
            kept = scores[ids]
            scores[ids] = -torch.inf
            # A grammar may allow nothing but a stop.
            if restore_when_all_masked[request] and scores.max() == -torch.inf:
                scores[ids] = kept
