"""The recurrences of state-space and linear-attention layers, for one sequence, in float32.

Heads come first: [H, T, ...]. A state is [H, V, K] and is updated in place. Tokens go in chunks,
within which the recurrence unrolls into matrix products.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

_CHUNK = 64


def convolve(x: Tensor, history: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each channel of [T, C] with its own [C, W] filter. ``history`` [C, W - 1] moves on."""
    padded = torch.cat([history.T.float(), x.float()])
    history.copy_(padded[len(x) :].T)
    result = torch.zeros_like(padded[: len(x)]) + (0 if bias is None else bias)
    for tap, factors in enumerate(weight.T):
        result.addcmul_(padded[tap : tap + len(x)], factors)
    return result


def linear_attention(
    state: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decays: Tensor,
    rates: Tensor | None = None,
) -> Tensor:
    """Each token decays the state, adds ``value x key``, and reads it by its query.

    That is Mamba-2. With ``rates`` it is the gated delta rule, which adds only that share of what
    the state does not yet recall of the value.
    """
    result = torch.empty_like(values)
    for chunk, since_start, between in _chunks(log_decays):
        q, k, v = queries[:, chunk], keys[:, chunk], values[:, chunk]
        if rates is not None:
            rate = rates[:, chunk, None]
            v = rate * (v - since_start * (k @ state.mT))
            if v.shape[1] > 1:
                earlier = rate * (k @ k.mT) * between
                v = torch.linalg.solve_triangular(earlier, v, upper=False, unitriangular=True)
        result[:, chunk] = since_start * (q @ state.mT) + (q @ k.mT * between) @ v
        state.mul_(since_start[:, -1:]).baddbmm_((v * between[:, -1, :, None]).mT, k)
    return result


def _chunks(log_decays: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The decay up to each token [H, T, 1], and from each earlier token to it [H, T, T]."""
    for start in range(0, log_decays.shape[1], _CHUNK):
        chunk = slice(start, start + _CHUNK)
        total = log_decays[:, chunk, None].double().cumsum(1)  # differences of large sums follow
        yield chunk, total.exp().float(), (total - total.mT).float().tril().exp().tril()
