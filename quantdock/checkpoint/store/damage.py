"""Signs of damage in bytes of any format: NaN, and the zeros that a stopped download leaves."""

import math
import os
from pathlib import Path

import torch
from torch import Tensor

from quantdock.errors import DamagedFile

WAY_OUT = "the file is damaged; download or copy it again"

_BLOCK, _PAGE = 256, 4096  # bytes
_PROBES = 128
_EVIDENCE = 8  # so many zeros in a row of dense numbers are no chance
_SAMPLED_ROWS = 64
_CHUNK = 1 << 16
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_finite(name: str, tensor: Tensor, *, may_be_infinite: bool = False) -> None:
    if not tensor.is_floating_point():
        return
    if tensor.itemsize == 1:  # torch cannot sum these
        tensor = tensor.float() if tensor.dtype != torch.float8_e4m3fn else _e4m3_peak(tensor)
    if math.isfinite(tensor.sum()):
        return
    if tensor.isnan().any() or (not may_be_infinite and tensor.isinf().any()):
        raise DamagedFile(
            f"{name} holds NaN or infinity: the file is damaged, or whatever made it diverged"
        )


def check_scales(name: str, scales: Tensor, *, may_be_dead: bool) -> None:
    """Packers give even a matrix of zeros some scale, but people switch an expert off this way."""
    if scales.itemsize > 1 and 0 < abs(float(scales.sum())) < math.inf:
        return
    check_finite(name, scales)
    if not may_be_dead and is_zero(scales):
        raise DamagedFile(f"{name} is all zeros: {WAY_OUT}")


def _e4m3_peak(tensor: Tensor) -> Tensor:
    """The largest magnitude, which is NaN if any is."""
    return (tensor.view(torch.uint8) & 0x7F).amax().view(tensor.dtype).float()


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def is_zero(tensor: Tensor) -> bool:
    return not as_bytes(tensor).amax()


def zero_blocks(tensor: Tensor) -> Tensor | None:
    """Which of ``blocks`` are all zeros; None if none is.

    Most tensors need only a few numbers to be read: one a block if small, and one a page if large.
    """
    step = min(_PAGE, max(_BLOCK, tensor.nbytes // _PROBES)) // tensor.itemsize
    probes = tensor.view(_INTEGERS[tensor.itemsize]).reshape(-1)[::step]
    if probes.count_nonzero().item() == len(probes) or tensor.nbytes < _BLOCK:
        return None
    is_zero = blocks(tensor).amax(1) == 0
    return is_zero if is_zero.any() else None


def blocks(tensor: Tensor) -> Tensor:
    """A view of a contiguous tensor's bytes, without the last few."""
    data = as_bytes(tensor)
    return data[: len(data) // _BLOCK * _BLOCK].view(-1, _BLOCK)


def check_zero_rows(name: str, tensor: Tensor) -> None:
    """Pruning zeroes whole rows or columns. Lost bytes begin and end in the middle of a row."""
    rows = as_bytes(tensor).view(-1, tensor.shape[-1], tensor.itemsize)
    is_live = rows.flatten(1).amax(1) > 0
    live = is_live.nonzero()[:, 0]
    sample = rows[live[:: len(live) // _SAMPLED_ROWS + 1]].amax(2) == 0
    before = rows[:-1][is_live[:-1] & ~is_live[1:]].amax(2) == 0
    after = rows[1:][is_live[1:] & ~is_live[:-1]].amax(2) == 0
    if _begins_with_a_hole(after, sample) or _begins_with_a_hole(before.flip(1), sample.flip(1)):
        raise DamagedFile(f"{name} has a range of zeros that cuts through its rows: {WAY_OUT}")


def _begins_with_a_hole(rows: Tensor, others: Tensor) -> bool:
    """Both say which numbers are zero. The rest of the row, and those columns, must be dense."""
    run = rows.cummin(1).values
    length = run.sum(1)
    rest = rows.shape[1] - length
    is_dense = 20 * (rows.sum(1) - length) <= rest
    is_unusual = 4 * (run * others.float().mean(0)).sum(1) < length
    return bool(((length >= _EVIDENCE) & (rest >= _EVIDENCE) & is_dense & is_unusual).any())


def zeros_at_the_end(path: Path) -> int:
    """In bytes."""
    count = 0
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        while count < size:
            file.seek(start := max(0, size - count - _CHUNK))
            chunk = file.read(size - count - start)
            if chunk.count(0) < len(chunk):
                return count + len(chunk) - len(chunk.rstrip(b"\0"))
            count += len(chunk)
    return count
