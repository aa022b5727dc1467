"""Refuses weights that float16 would turn into infinities."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.weight import Weight

FLOAT16_MAX = 65504.0


def fitting_float16(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Pass a checkpoint's tensors on, checking each."""
    for name, tensor in weights:
        # Other tensors, such as attention masks and fp8 scales, are dropped or stay in float32.
        is_cast = name.rpartition(".")[2] in ("weight", "bias", "scales")
        if is_cast and tensor.dtype in (torch.bfloat16, torch.float32) and tensor.numel():
            _check(name, tensor)
        yield name, tensor


def check_packed_fits_float16(name: str, weight: Weight) -> None:
    """Decodes the weight only if its scales leave room for doubt."""
    levels = 1 << weight.bits if weight.codebook is None else float(weight.codebook.amax(-1).sum())
    if _peak(weight.scales) * levels > FLOAT16_MAX:
        _check(name, weight.decode())


def _peak(tensor: Tensor) -> float:
    low, high = torch.aminmax(tensor)
    return max(-float(low), float(high))


def _check(name: str, tensor: Tensor) -> None:
    if (peak := _peak(tensor)) > FLOAT16_MAX:
        raise QuantdockError(
            f"{name} holds {peak:g}, beyond float16's {FLOAT16_MAX:g}: "
            "pass --dtype float32, or bfloat16 on a GPU of capability 8.0 or later"
        )
