"""The map that a head's keys, or its values, pass through before they are rounded.

With S their covariance and R what an error in each direction costs, the map is
``rotation @ (R^1/2 S R^1/2)^-1/4 @ R^1/2``. Among linear maps it makes evenly spread rounding noise
cost least. It is a continuous function of S and R, so machines whose arithmetic differs a little
can read each other's pages.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from quantdock.weight.rotation import hadamard

_DAMPING = 0.05  # of each channel's own variance
_FLOOR = 1e-4  # of the channels' mean variance


class Map(NamedTuple):
    """Float32, with an axis of cached heads in front."""

    mean: Tensor  # [head size]
    forward: Tensor  # [width, head size]
    inverse: Tensor  # [head size, width]
    # [width]: where a text's first token lands. It draws most of the attention and lies far from
    # the others, so a vector that is nearer to it than to the mean is measured from there.
    anchor: Tensor

    def apply(self, vectors: Tensor) -> Tensor:
        return (vectors.float() - self.mean[:, None]) @ self.forward.mT

    def undo(self, mapped: Tensor) -> Tensor:
        return mapped @ self.inverse.mT + self.mean[:, None]

    def to(self, device: torch.device) -> Self:
        return type(self)(*(part.to(device) for part in self))


class CacheMaps(NamedTuple):
    keys: Map
    values: Map


@dataclass
class Moments:
    """Sums over vectors for each cached head, in float64 because a key's bias can dwarf the rest.

    A vector is extended by a one, so the last row holds the plain sum and the count.
    """

    sums: Tensor  # [heads, head size + 1, head size + 1]

    @classmethod
    def empty(cls, heads: int, head_size: int) -> Self:
        shape = heads, head_size + 1, head_size + 1
        return cls(torch.zeros(shape, dtype=torch.float64, device="cpu"))

    def add(self, vectors: Tensor) -> None:
        """[heads, count, head size]"""
        extended = torch.nn.functional.pad(vectors.double(), (0, 1), value=1)
        self.sums += (extended.mT @ extended).cpu()

    @property
    def mean(self) -> Tensor:
        return self.sums[:, -1, :-1] / self.sums[:, -1, -1:].clamp_min(1)

    @property
    def second(self) -> Tensor:
        return self.sums[:, :-1, :-1] / self.sums[:, -1:, -1:].clamp_min(1)


def fit_map(vectors: Moments, firsts: Moments, cost: Tensor, width: int) -> Map:
    """``firsts`` are texts' first tokens, and ``vectors`` the others. ``cost`` is R."""
    mean, second = vectors.mean, vectors.second
    # A head that hardly varied here may still do so later, so its size sets a floor too.
    spread = _damped(second - mean[:, :, None] * mean[:, None], 1e-3 * second + firsts.second / 100)
    cost_root, cost_unroot = _power_and_inverse(_damped(cost, cost), 1 / 2)
    whiten, colour = _power_and_inverse(cost_root @ spread @ cost_root, -1 / 4)
    balance = whiten @ cost_root
    gain = (width / _diagonal(balance @ spread @ balance.mT).sum(-1)).sqrt()[:, None, None]
    rotation = _rotation(width)[:, : mean.shape[1]]
    forward, inverse = gain * rotation @ balance, cost_unroot @ colour @ rotation.T / gain
    anchor = (forward @ (firsts.mean - mean)[..., None])[..., 0]
    return Map(*(part.float() for part in (mean, forward, inverse, anchor)))


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)


def _damped(matrices: Tensor, also: Tensor) -> Tensor:
    """Calibration sees little text, so no direction may count as unused."""
    level = torch.maximum(_diagonal(matrices).mean(-1), _diagonal(also).mean(-1))[:, None]
    floor = torch.where(level > 0, _FLOOR * level, 1)
    return matrices + torch.diag_embed(_DAMPING * _diagonal(matrices) + floor)


def _power_and_inverse(matrices: Tensor, exponent: float) -> tuple[Tensor, Tensor]:
    """Not through ``linalg.inv``: on several threads, MKL's batched LU fails at size 256."""
    values, vectors = torch.linalg.eigh(matrices)
    powers = values.maximum(1e-14 * values[:, -1:])[:, None] ** exponent
    return vectors * powers @ vectors.mT, vectors / powers @ vectors.mT


@cache
def _rotation(width: int) -> Tensor:
    """Two Hadamard transforms, each after signs that no library's generator can change."""
    mix = hadamard(width, torch.device("cpu")).double() / width**0.5
    residues = torch.tensor([pow(i + 1, 515, 1031) == 1 for i in range(2 * width)])
    first, second = (2.0 * residues.double() - 1).chunk(2)
    return (mix * second) @ (mix * first)
