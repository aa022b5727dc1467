"""FP8 tensors that cannot stay packed, such as stacked experts and E5M2, with their scales."""

from collections.abc import Mapping

import torch
from torch import Tensor

from quantdock.checkpoint.formats.layer import FLOATS, checked_scales
from quantdock.checkpoint.store.tensors import Header
from quantdock.errors import QuantdockError

TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_USUAL_BLOCK = 128


def scale_names(name: str, headers: Mapping[str, Header]) -> list[str]:
    """Despite its name, ``weight_scale_inv`` multiplies, like the others."""
    names = [f"{name}_scale_inv", f"{name}_scale"]
    if name.endswith(".weight"):
        names.append(name.removesuffix("weight") + "scale")
    return [each for each in names if each in headers]


def blocks(codes: Header, scales: Header, stated: tuple[int, ...] | None) -> tuple[int, ...]:
    """How many codes share a scale along each axis: a tensor, a channel or a block."""
    if scales.dtype not in FLOATS:
        raise QuantdockError(f"it is {scales.dtype}; expected {FLOATS[0]}")
    counts = (*scales.shape, *[1] * (len(codes.shape) - len(scales.shape)))
    misfit = QuantdockError(
        f"its shape {list(scales.shape)} fits no blocks of a {list(codes.shape)} tensor"
    )
    if len(counts) != len(codes.shape) or 0 in counts:
        raise misfit
    usual = (*[1] * len(counts), *(stated or (_USUAL_BLOCK, _USUAL_BLOCK)))[-len(counts) :]
    sizes = []
    for length, count, size in zip(codes.shape, counts, usual, strict=False):
        if -(-length // size) != count:
            # A block of another size is believed only if the config states it.
            if count not in (1, length) or (stated and len(scales.shape) > 1):
                raise misfit
            size = length // count
        sizes.append(size)
    return tuple(sizes)


def dequantize(codes: Tensor, scales: Tensor, sizes: tuple[int, ...]) -> Tensor:
    scales = checked_scales(scales).float()
    scales = scales.view((*scales.shape, *[1] * (codes.ndim - scales.ndim)))
    for axis, size in enumerate(sizes):
        if scales.shape[axis] > 1:
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, codes.shape[axis])
    return codes.float().mul_(scales)
