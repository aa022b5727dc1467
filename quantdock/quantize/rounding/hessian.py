"""The second moment of a layer's input, and how far calibration's estimate of it is trusted."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_PANEL = 192
_DAMPING = 3.0  # times inputs per token: the fewer the tokens, the less their correlations count
_RIDGE = 10.0  # likewise, for the correction towards the original model
# Of a typical channel's energy. Other text may wake a channel that calibration left faint, so no
# error may be hidden there.
_FLOOR = 0.03


@contextmanager
def allowing_tf32() -> Iterator[None]:
    """TF32 on a GPU: float32's range, and ample precision for sums over thousands of tokens."""
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


class SecondMoment:
    """The sum of ``x^T x``. A CPU computes only the lower triangle, which halves the work."""

    def __init__(self, size: int, device: torch.device):
        self._sum = torch.zeros(size, size, device=device)
        self._panel = _PANEL if device.type == "cpu" else size
        self.tokens = 0

    def add(self, x: Tensor) -> None:
        self.tokens += len(x)
        for start in range(0, x.shape[1], self._panel):
            stop = start + self._panel
            self._sum[start:stop, :stop].addmm_(x[:, start:stop].T, x[:, :stop])

    def total(self) -> Tensor:
        return self._sum.tril() + self._sum.tril(-1).T


def energy(x: Tensor) -> Tensor:
    """The sum of ``x^2`` for each channel, with every token scaled to the same length."""
    squares = x.square()
    return squares.mean(1).clamp(min=1e-20).reciprocal() @ squares


def floored(energies: Tensor) -> Tensor:
    """With a share of a typical channel's energy added to each; all 1 if there was no input.

    The mean would follow a few massive channels, and the median a faint majority.
    """
    trimmed = energies.clamp(max=energies.quantile(0.99)).mean()
    return energies + (_FLOOR * float(trimmed.maximum(energies.mean() / 10)) or 1.0)


def damped(hessian: Tensor, strength: float) -> Tensor:
    """Trust the diagonal more than the correlations."""
    diagonal, result = hessian.diagonal(), hessian.clone()
    result.diagonal().copy_(floored(diagonal) + strength * diagonal)
    return result


def hessian_of(moment: SecondMoment, strength: float = _DAMPING) -> Tensor:
    total = moment.total()
    return damped(total, max(0.01, strength * len(total) / max(1, moment.tokens)))


def correction(moment: SecondMoment, cross: Tensor) -> Tensor:
    """The matrix that best gives ``wanted`` from x, where ``cross`` sums ``wanted^T x``."""
    factor = torch.linalg.cholesky(hessian_of(moment, _RIDGE))
    return torch.cholesky_solve(cross.T, factor).T


def moment_of(inputs: Iterable[Tensor], columns: int, device: torch.device) -> SecondMoment:
    moment = SecondMoment(columns, device)
    with allowing_tf32():
        for x in inputs:
            moment.add(x.reshape(-1, columns).to(device))
    return moment


def tied_hessian(moment: SecondMoment) -> Tensor:
    """Error feedback hides the head's errors in directions that the embedding does use."""
    hessian = hessian_of(moment)
    hessian.diagonal().add_(hessian.diagonal().median())
    return hessian
