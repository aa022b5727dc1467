"""A token's row in the cache, for one head. The kernels are tested against this.

    key's codes | value's codes | key's scale | value's scale | ticket

Codes are one little-endian stream of bits, and stand for ``(code - center) * |scale|``. Scales are
float16, and a negative one adds the map's anchor. The ticket, 32 bits, names the row's 8-bit copy.
"""

import torch
from torch import Tensor

from quantdock.cache.maps import Map

COPY_BITS = 8
_LARGEST_SCALE = 4000
_GAUSSIAN_STEPS = {2: 0.9957, 3: 0.586, 4: 0.3352}  # of the best uniform levels, in deviations
_STEP_FACTORS = 0.85, 0.95, 1.05, 1.15


def round_vectors(vectors: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Centred codes [..., width] and scales [..., 1], for vectors that are close to Gaussian.

    The scale keeps a vector's product with itself. The one with the least error would shrink
    every score, which at 2 bits costs more than all of the rounding.
    """
    center = (2**bits - 1) / 2

    def levels(step: Tensor) -> Tensor:
        return (vectors / step + center).round().clamp(0, 2 * center) - center

    if bits == COPY_BITS:
        step = vectors.abs().amax(-1, keepdim=True).clamp_min(1e-30) / center
        return levels(step), step
    energy = vectors.square().sum(-1, keepdim=True) + 1e-30
    usual = _GAUSSIAN_STEPS[bits] * (energy / vectors.shape[-1]).sqrt()
    tries = torch.stack([levels(usual * factor) for factor in _STEP_FACTORS])
    products = (tries * vectors).sum(-1, keepdim=True)
    best = (products.square() / tries.square().sum(-1, keepdim=True)).argmax(0, keepdim=True)
    scales = energy / (products.take_along_dim(best, 0)[0] + 1e-15)
    return tries.take_along_dim(best, 0)[0], scales


def round_trip(vectors: Tensor, mapping: Map, bits: int) -> Tensor:
    """Keys or values [heads, tokens, head size], as a row of that many bits gives them back."""
    mapped, anchor = mapping.apply(vectors), mapping.anchor[:, None]
    anchors = anchor * ((2 * mapped - anchor) * anchor).sum(-1, keepdim=True).gt(0)
    levels, scales = round_vectors(mapped - anchors, bits)
    return mapping.undo(levels * scales.clamp_max(_LARGEST_SCALE).half() + anchors)
