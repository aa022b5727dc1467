"""Alike experts in host memory. Each is one record of bytes, so that one copy brings all of it."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from quantdock.weight.packing import round_up

_ALIGNMENT = 128  # bytes of one request over the link


def host_bytes(count: int, device: torch.device) -> Tensor:
    """Memory that kernels on ``device`` can read and write."""
    if device.type != "cuda":
        return torch.empty(count, dtype=torch.uint8, device="cpu")
    from quantdock.kernels.cuda.runtime.driver import pinned_bytes

    return pinned_bytes(device.index, count)


class Records:
    """A copy of ``stacks``, which have an axis of experts in front."""

    def __init__(self, stacks: Sequence[Tensor]) -> None:
        self._parts = [torch.empty_like(stack[0], device="meta") for stack in stacks]
        sizes = (round_up(part.nbytes, _ALIGNMENT) for part in self._parts)
        *self.offsets, self.size = accumulate(sizes, initial=0)
        count = len(stacks[0])
        self.rows = host_bytes(count * self.size, stacks[0].device).view(count, self.size)
        for view, stack in zip(self.views(self.rows), stacks, strict=True):
            for target, source in zip(view, stack, strict=True):  # all at once would need a copy
                target.copy_(source)

    def views(self, rows: Tensor) -> list[Tensor]:
        """The stacks, where each of ``rows`` starts with a record."""
        return [
            rows[:, at : at + part.nbytes].view(part.dtype).view(len(rows), *part.shape)
            for at, part in zip(self.offsets, self._parts, strict=True)
        ]
