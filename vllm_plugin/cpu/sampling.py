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
    tokens = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if request < 0 or (temperature := float(temperatures[request])) == 0:
            continue
        scores = logits[row].double() / (temperature if apply_temperature else 1)
        cumulative = scores.softmax(-1).cumsum(-1)
        draw = np.random.default_rng([int(seeds[request]) % 2**64, int(positions[row])]).random()
        chosen = torch.searchsorted(cumulative, cumulative[-1] * draw, right=True)
        tokens[row] = chosen.clamp(max=len(cumulative) - 1)
    return tokens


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
