"""Sampling for vLLM's CPU runner. Argument order is vLLM's."""

import numpy as np
import torch
from torch import Tensor


def sample(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """A draw depends on its request's seed and position alone, not on the rest of the batch."""
    scores = logits.float().numpy()
    tokens = scores.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if request < 0 or (temperature := float(temperatures[request])) == 0:
            continue
        gaps = scores[row] - scores[row, tokens[row]]
        weights = np.exp(gaps / np.float32(temperature) if apply_temperature else gaps)
        cumulative = weights.cumsum(dtype=np.float64)
        draw = np.random.default_rng([int(seeds[request]) % 2**64, int(positions[row])]).random()
        tokens[row] = min(cumulative.searchsorted(cumulative[-1] * draw, "right"), len(weights) - 1)
    return torch.from_numpy(tokens)


def keep_likeliest(
    logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True
) -> Tensor:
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
    requests: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed: Tensor,
    num_biased: Tensor,
    biased: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    num_stops: Tensor,
    may_restore: Tensor,
    stops: Tensor,
    any_may_restore: bool,
) -> None:
    for row, request in enumerate(requests.tolist()):
        scores = logits[row]
        if count := int(num_allowed[request]):
            ids = allowed[request, :count]
            kept = scores[ids]
            scores.fill_(-torch.inf)[ids] = kept
        if count := int(num_biased[request]):
            scores[biased[request, :count]] += biases[request, :count]
        if (count := int(num_stops[request])) and positions[row] + 1 < min_lengths[request]:
            ids = stops[request, :count]
            kept = scores[ids]
            scores[ids] = -torch.inf
            # A grammar may allow nothing but a stop.
            if may_restore[request] and scores.max() == -torch.inf:
                scores[ids] = kept
