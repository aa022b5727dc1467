"""Under torchrun, each process holds the whole student and takes a share of every batch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import Tensor, distributed

_PATIENCE = timedelta(days=1)  # the others wait while the first one measures or saves


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def summed(tensor: Tensor) -> Tensor:
    if count() > 1:
        distributed.all_reduce(tensor := tensor.contiguous())
    return tensor


def least(number: int, device: torch.device) -> int:
    numbers = torch.zeros(count(), dtype=torch.int64, device=device)
    numbers[rank()] = number
    return int(summed(numbers).min())


def wait() -> None:
    if count() > 1:
        distributed.barrier()


def own_device(name: str | None) -> str | None:
    """A GPU for each process, unless another device is named."""
    is_open = name in (None, "cuda") and torch.cuda.is_available()
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if is_open else name


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    if not distributed.is_torchelastic_launched():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield
    finally:
        distributed.destroy_process_group()
