"""Which parts of a packed layer can take new values in its own file, and their tensors there.

A part is free if one of our writers gives exactly the tensor that the file holds. Nothing else in
the file is touched, so its zero points keep their convention and its maker still reads it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.checkpoint.formats import TARGETS
from quantdock.checkpoint.formats.layer import FLOATS
from quantdock.weight import Weight

CODES, SCALES, INPUT_SCALES = "codes", "scales", "input scales"
_PARTS = {
    **dict.fromkeys(("qweight", "B", "codes", "weight_packed"), CODES),
    **dict.fromkeys(("scales", "s", "weight_scale", "svh"), SCALES),
    **dict.fromkeys(("input_scales", "suh"), INPUT_SCALES),
}
Writer = Callable[[Weight], dict[str, Tensor]]


class Place(NamedTuple):
    name: str  # of the tensor
    dtype: torch.dtype
    write: Writer


def free_parts(weight: Weight, stored: Mapping[str, Tensor]) -> dict[str, Place]:
    """``stored`` holds the layer's tensors by their whole names."""
    names = {name.rpartition(".")[2]: name for name in stored}
    wanted = {suffix: _PARTS[suffix] for suffix in names if suffix in _PARTS}
    found: dict[str, Place] = {}
    for write in _writers(weight):
        for suffix, own in write(weight).items():
            if (part := wanted.get(suffix)) is None or part in found:
                continue
            theirs = stored[names[suffix]]
            # Scales of one byte are too coarse to train, and rows that share one must keep it.
            is_fine = theirs.dtype in FLOATS and own.dtype in FLOATS
            is_own = part != SCALES or theirs.numel() == weight.scales.numel()
            is_free = theirs.dtype == own.dtype if part == CODES else is_fine and is_own
            if is_free and own.to(theirs.dtype).equal(theirs):
                found[part] = Place(names[suffix], theirs.dtype, write)
        if len(found) == len(wanted):
            break
    return found


def tensors_of(weight: Weight, places: Mapping[str, Place]) -> dict[str, Tensor]:
    written = {write: write(weight) for write in {place.write for place in places.values()}}
    return {
        name: written[write][name.rpartition(".")[2]].to(dtype).contiguous()
        for name, dtype, write in places.values()
    }


def _writers(weight: Weight) -> Iterator[Writer]:
    if weight.layout.is_exl3:
        yield _exl3_scales
        return
    if weight.zeros is not None:  # they are not written, so none should stand in the way
        weight = replace(weight, zeros=torch.full_like(weight.zeros, 1 << (weight.bits - 1)))
    yield from (target.write for target in TARGETS.values() if not target.refusals(weight))


def _exl3_scales(weight: Weight) -> dict[str, Tensor]:
    assert weight.rotation is not None
    return {"svh": weight.scales, "suh": weight.rotation.input_scales}
