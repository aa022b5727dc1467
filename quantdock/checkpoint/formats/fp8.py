"""FP8 tensors that cannot stay packed, such as stacked experts and E5M2, with their scales."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantdock.checkpoint.config.scheme import USUAL_FP8_BLOCK
from quantdock.checkpoint.formats.layer import FLOATS
from quantdock.checkpoint.store.tensors import Header
from quantdock.errors import QuantdockError

TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)

Block = tuple[int, int] | None  # as the config states it


def scale_of(name: str, headers: Mapping[str, Header]) -> str:
    """Despite its name, ``weight_scale_inv`` multiplies, like the others."""
    names = [f"{name}_scale_inv", f"{name}_scale"]
    if name.endswith(".weight"):
        names.append(name.removesuffix("weight") + "scale")
    found = [each for each in names if each in headers]
    if len(found) > 1:
        raise QuantdockError(f"{name} has two scales, {' and '.join(found)}")
    if not found:
        raise QuantdockError(
            f"{name} is in FP8, but {names[0]} or {names[1]} is missing: restore it from the model "
            "that this one was made from, or store the tensor in bfloat16 if it never had a scale"
        )
    return found[0]


def refuse_interleaved(name: str, config: Mapping[str, Any]) -> None:
    if ".qkv_proj" in name and str(config.get("model_type")).startswith("mimo_v2"):
        raise QuantdockError(
            f"{name}: MiMo-V2 interleaves the rows of this layer only when it is in FP8, so its "
            "decoded form would be misread: serve it with vLLM's own FP8 method"
        )


def blocks(codes: Header | Tensor, scales: Header | Tensor, stated: Block) -> list[int]:
    """How many codes share a scale along each axis: a tensor, a channel or a block."""
    if scales.dtype not in FLOATS:
        raise QuantdockError(f"it is {scales.dtype}; expected {FLOATS[0]}")
    counts = (*scales.shape, *[1] * (len(codes.shape) - len(scales.shape)))
    misfit = QuantdockError(
        f"its shape {list(scales.shape)} fits no blocks of a {list(codes.shape)} tensor"
    )
    if len(counts) != len(codes.shape) or 0 in counts:
        raise misfit
    usual = (*[1] * len(counts), *(stated or USUAL_FP8_BLOCK))[-len(counts) :]
    sizes = []
    for length, count, size in zip(codes.shape, counts, usual, strict=False):
        if -(-length // size) != count:
            # A block of another size is believed only if the config states it.
            if count not in (1, length) or (stated and len(scales.shape) > 1):
                raise misfit
            size = length // count
        sizes.append(size)
    return sizes


def dequantize(codes: Tensor, scales: Tensor, stated: Block) -> Tensor:
    sizes, scales = blocks(codes, scales, stated), scales.float()
    scales = scales.view((*scales.shape, *[1] * (codes.ndim - scales.ndim)))
    for axis, size in enumerate(sizes):
        if scales.shape[axis] > 1:
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, codes.shape[axis])
    return codes.float().mul_(scales)
