"""95% confidence intervals for a mean over tokens.

Neighbouring tokens are alike, and so are the windows of one document. So it is runs of windows
that count as independent draws: the method of batch means.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

_CONFIDENCE = 0.95
_FEWEST_RUNS = 4


class Estimate(NamedTuple):
    mean: float
    margin: float | None  # None where one window is all that there is

    def bounds(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)

    def positive_bounds(self) -> tuple[float, float] | None:
        """On a scale of logarithms, for a figure that is never negative and has a long tail."""
        if self.margin is None:
            return None
        factor = math.exp(self.margin / self.mean) if self.margin < 50 * self.mean else 1
        return self.mean / factor, self.mean * factor


def estimate(texts: Sequence[Sequence[Tensor]]) -> Estimate:
    """From each token's figure, by text and window. The texts' shares are taken as given."""
    if any(len(windows) < 2 for windows in texts):
        texts = [[window for windows in texts for window in windows]]
    sums = [_in_runs([float(window.sum()) for window in windows]) for windows in texts]
    counts = [_in_runs([len(window) for window in windows]) for windows in texts]
    tokens = np.concatenate(counts).sum()
    mean = float(np.concatenate(sums).sum() / tokens)
    if len(texts[0]) < 2:
        return Estimate(mean, None)
    spreads = np.array(
        [
            len(s) * (s - c * s.sum() / c.sum()).var(ddof=1)
            for s, c in zip(sums, counts, strict=True)
        ]
    )
    if not spreads.any():
        return Estimate(mean, 0.0)
    # Satterthwaite's: a text that varies far more than the others counts as if it were alone.
    freedom = 1 / ((spreads / spreads.sum()) ** 2 / [len(s) - 1 for s in sums]).sum()
    return Estimate(mean, float(student_t(freedom) * math.sqrt(spreads.sum()) / tokens))


def _in_runs(values: Sequence[float]) -> np.ndarray:
    """Their sums. With more windows, the runs get both longer and more."""
    runs = min(len(values), max(_FEWEST_RUNS, math.isqrt(len(values)) // 2))
    return np.array([run.sum() for run in np.array_split(values, runs)])


def student_t(freedom: float) -> float:
    """With t = sqrt(freedom) tan(angle), the density is a power of the angle's cosine."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(_CONFIDENCE * mass[-1], mass, edges[1:]))
