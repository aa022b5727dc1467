"""The original's next-token distributions, in 400 bytes a token whatever its vocabulary.

Each keeps the tokens with the highest ``probability / uniform`` (priority sampling; Duffield, Lund
and Thorup, 2007). That holds every likely token exactly, and an unbiased sample of the long tail.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_KEPT = 64
_LOGITS_AT_ONCE = 1 << 26  # in float32


class Predictions(NamedTuple):
    """For one window, or with a first axis for several."""

    tokens: Tensor  # [T]
    ids: Tensor  # int32 [T, kept]
    logs: Tensor  # float16 [T, kept]: their log-probabilities
    floors: Tensor  # float16 [T, 1]: the log of the probability that an unlikelier id stands for

    @classmethod
    def of(cls, windows: Tensor, logits: Tensor, generator: torch.Generator) -> Predictions:
        """On the CPU."""
        parts, kept = [], min(_KEPT, logits.shape[-1] - 1)
        for (rows,) in _in_pieces(logits):
            logs = rows.log_softmax(-1, dtype=torch.float32)
            noise = torch.empty_like(logs).exponential_(generator=generator)
            priorities, ids = noise.add_(logs).topk(kept + 1)
            ids = ids[:, :kept]
            parts.append((ids.int(), logs.gather(1, ids).half(), priorities[:, kept:].half()))
        joined = (torch.cat(each).unflatten(0, windows.shape) for each in zip(*parts, strict=True))
        return cls(windows, *(each.cpu() for each in joined))

    @classmethod
    def stacked(cls, windows: Iterable[Predictions], device: torch.device) -> Predictions:
        return cls(*(torch.stack(each).to(device) for each in zip(*windows, strict=True)))

    def _weights(self) -> Tensor:
        return self.logs.maximum(self.floors).float().exp()

    def divergence(self, logits: Tensor) -> Tensor:
        """KL of ``logits`` from these, summed over the tokens."""
        total = logits.new_zeros((), dtype=torch.float32)
        for rows, ids, logs, weights in _in_pieces(logits, self.ids, self.logs, self._weights()):
            own = rows.log_softmax(-1, dtype=torch.float32).gather(1, ids.long())
            total += (weights * (logs - own)).nan_to_num(torch.inf).sum()
        return total

    def gradient(self, logits: Tensor) -> Tensor:
        """Of `divergence`. Autograd would keep several copies of all the logits, in float32."""
        gradient = torch.empty_like(logits, memory_format=torch.contiguous_format)
        for rows, ids, weights, result in _in_pieces(logits, self.ids, self._weights(), gradient):
            own = rows.softmax(-1, dtype=torch.float32).mul_(weights.sum(1, keepdim=True))
            result.copy_(own.scatter_add_(1, ids.long(), -weights))
        return gradient


def _in_pieces(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max(1, _LOGITS_AT_ONCE // logits.shape[-1])
    return zip(*(each.flatten(0, -2).split(rows) for each in (logits, *others)), strict=True)
