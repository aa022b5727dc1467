"""Attention in plain torch, for one sequence: what calibration runs, and what the kernels equal."""

from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.cache import RECENT_TOKENS

_QUERIES_AT_ONCE = 128


class Scoring(NamedTuple):
    """From a product to a score. ``slopes`` (ALiBi) and ``sinks`` hold one number a query head."""

    scale: float
    soft_cap: float = 0
    window: int = 0
    slopes: Tensor | None = None
    sinks: Tensor | None = None


def attend(
    queries: Tensor,
    cached: tuple[Tensor, Tensor],
    scoring: Scoring,
    recent: tuple[Tensor, Tensor] | None = None,
    seen: Tensor | None = None,
) -> Tensor:
    """Queries [heads, tokens, head size] are the last of the cached keys' and values' positions.

    A query's latest positions come from ``recent``, which is shaped like ``cached``. ``seen``
    [tokens, positions] replaces the causal mask and the window.
    """
    (keys, values), tokens = (part.float()[:, None] for part in cached), queries.shape[1]
    grouped = queries.float().unflatten(0, (len(keys), -1)) * scoring.scale
    positions = torch.arange(keys.shape[2], device=keys.device)
    outputs = []
    for rows in torch.arange(tokens, device=keys.device).split(_QUERIES_AT_ONCE):
        age = positions[rows - tokens, None] - positions
        scores, is_recent = grouped[:, :, rows] @ keys.mT, (age >= 0) & (age < RECENT_TOKENS)
        if recent is not None:
            scores = (grouped[:, :, rows] @ recent[0].float()[:, None].mT).where(is_recent, scores)
        usual = (age >= 0) & (age < (scoring.window or len(positions)))
        weights = _weights(scores, age, usual if seen is None else seen[rows], scoring)
        outputs.append(weights @ values)
        if recent is not None:
            outputs[-1] += (weights * is_recent) @ (recent[1].float()[:, None] - values)
    return torch.cat(outputs, 2).flatten(0, 1)


def _weights(scores: Tensor, age: Tensor, seen: Tensor, scoring: Scoring) -> Tensor:
    by_head = *scores.shape[:2], 1, 1
    if scoring.soft_cap:
        scores = scoring.soft_cap * (scores / scoring.soft_cap).tanh()
    if scoring.slopes is not None:
        scores = scores - scoring.slopes.view(by_head) * age.abs()
    scores = scores.masked_fill(~seen, -torch.inf)
    if scoring.sinks is None:
        return scores.softmax(-1)
    sinks = scoring.sinks.float().view(by_head).expand(*scores.shape[:3], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
