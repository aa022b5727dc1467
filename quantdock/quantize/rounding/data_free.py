"""RotorQuant without calibration, as engines run it at load: rotate each group, then round."""

import torch
from torch import Tensor

from quantdock.checkpoint.formats.rotor import LARGEST_GROUP, SMALLEST_GROUP
from quantdock.errors import QuantdockError
from quantdock.quantize.rounding.grid import search_codebook
from quantdock.weight import Weight
from quantdock.weight.rotation import ROTATION_KINDS, Rotation, RotationKind
from quantdock.weight.sharding import join_outputs

WIDTHS = (2, 3, 4)
_SCRATCH_ELEMENTS = 1 << 23


def fitting_group_size(group_size: int, in_features: int) -> int:
    """The largest power of two that divides the inputs and is at most the size asked for."""
    if not SMALLEST_GROUP <= group_size <= LARGEST_GROUP or group_size & (group_size - 1):
        raise QuantdockError(
            f"RotorQuant cannot use group size {group_size}: choose a power of two from "
            f"{SMALLEST_GROUP} to {LARGEST_GROUP}"
        )
    if in_features % SMALLEST_GROUP:
        raise QuantdockError(
            f"RotorQuant cannot rotate {in_features} inputs, which is no multiple of "
            f"{SMALLEST_GROUP}: leave this layer dense"
        )
    return min(group_size, in_features & -in_features)


def draw_rotation(kind: RotationKind, group_size: int, input_scales: Tensor, seed: int) -> Rotation:
    """The matrices depend on the seed and the input count alone, so fused layers share them."""
    size = fitting_group_size(group_size, len(input_scales))
    return Rotation.random(kind, size, input_scales, torch.Generator("cpu").manual_seed(seed))


@torch.no_grad()
def quantize_uncalibrated(
    weight: Tensor, bits: int, group_size: int, rotation: RotationKind = "butterfly", seed: int = 0
) -> Weight:
    """Quantize one [N, K] matrix with no data, on its own device, a few rows at a time."""
    if bits not in WIDTHS:
        raise QuantdockError(f"RotorQuant has no {bits}-bit codebook: choose 2, 3 or 4 bits")
    if rotation not in ROTATION_KINDS:
        raise QuantdockError(f"unknown rotation {rotation!r}: choose from {ROTATION_KINDS}")
    ones = torch.ones(weight.shape[1], dtype=torch.float32, device=weight.device)
    transform = draw_rotation(rotation, group_size, ones, seed)
    parts = []
    for rows in weight.split(max(1, _SCRATCH_ELEMENTS // weight.shape[1])):
        rotated = transform.to_rotated_basis(rows)
        if not rotated.isfinite().all():
            raise QuantdockError("the weight holds NaN or infinity: fetch the model again")
        grid = search_codebook(rotated, None, bits, transform.group_size)
        parts.append(grid.quantize(rotated, transform))
    return join_outputs(parts)[0]
