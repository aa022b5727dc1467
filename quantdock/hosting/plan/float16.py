"""Refuses weights that float16 would turn into infinities."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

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


def check_cast_to_float16(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        own = getattr(parameter, "to_local", parameter.detach)()  # under tensor parallelism
        if own.dtype == torch.float16 and own.numel() and not own.is_meta:
            _check(name, own)


def check_packed_fits_float16(name: str, weight: Weight) -> None:
    """Decodes the weight only if its scales leave room for doubt."""
    codebook = weight.codebook
    levels = 1 << weight.bits if codebook is None else _peak(codebook) * codebook.ndim
    offset = 0 if weight.offsets is None else _peak(weight.offsets)
    if _peak(weight.scales) * levels + offset > FLOAT16_MAX:
        _check(name, weight.decode())


def _peak(tensor: Tensor) -> float:
    low, high = torch.aminmax(tensor)
    return max(-float(low), float(high))


def _check(name: str, tensor: Tensor) -> None:
    if (peak := _peak(tensor)) > FLOAT16_MAX:
        raise QuantdockError(
            f"{name} holds {peak:g}, beyond float16's {FLOAT16_MAX:g}: "
            "pass --dtype bfloat16, or --dtype float32 on a GPU below capability 8.0"
        )
