"""A thread that computes missing experts on the CPU, and the mailbox by which a GPU asks it."""

import threading
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.kernels.cpu.fields import array, rows
from quantdock.kernels.cpu.gpu_experts import GpuLayer
from quantdock.kernels.cpu.library import library
from quantdock.offload.records import host_bytes

MOST_TOKENS, MOST_CHOICES = 64, 1024
STATE, REQUEST, COMPUTED, STOPS = 0, slice(1, 4), 4, 5  # in gpu_experts.c's Header
POSTED = 1


class Mailbox(NamedTuple):
    header: Tensor
    experts: Tensor
    weights: Tensor
    x: Tensor
    result: Tensor

    @classmethod
    def empty(cls, width: int, dtype: torch.dtype, device: torch.device) -> "Mailbox":
        def part(kind: torch.dtype, *shape: int) -> Tensor:
            size = torch.Size(shape).numel() * kind.itemsize
            return host_bytes(size, device).zero_().view(kind).view(shape)

        choices = (part(kind, MOST_CHOICES) for kind in (torch.int32, torch.float32))
        tokens = (part(kind, MOST_TOKENS, width) for kind in (dtype, torch.float32))
        return cls(part(torch.int64, STOPS + 1), *choices, *tokens)

    def post(self, layer: int, x: Tensor, experts: Tensor, weights: Tensor) -> None:
        """As share.cu does."""
        self.x[: len(x)] = x
        self.experts[: experts.numel()] = experts.flatten()
        self.weights[: experts.numel()] = weights.flatten()
        self.header[REQUEST] = self.header.new_tensor([layer, *experts.shape])
        self.header[STATE] = POSTED

    def serve(self, layers: Sequence[GpuLayer], threads: int) -> None:
        """Until the header says stop."""
        table = self.header.new_tensor([layer.fields for layer in layers])
        settings = table.data_ptr(), len(layers), threads, self.header.data_ptr()
        choices = *array(self.experts, torch.int32), *array(self.weights, torch.float32)
        tokens = *array(self.result, torch.float32), *rows(self.x)
        library().call("serve_gpu", *settings, *choices, *tokens)


class CpuWorker:
    """It serves until it is closed or dropped."""

    def __init__(
        self, layers: Sequence[GpuLayer], mailbox: Mailbox, threads: int, device: torch.device
    ) -> None:
        self.mailbox = mailbox
        mailbox.header[STATE] = mailbox.header[STOPS] = 0
        self._thread = threading.Thread(target=mailbox.serve, args=(layers, threads), daemon=True)
        self._thread.start()
        self.close = weakref.finalize(self, _stop, self._thread, mailbox, device)
        self.wake()  # from then on it needs no GIL, which a thread that waits for the GPU may hold

    def wake(self) -> None:
        self.seconds_for(0, torch.full((1, 1), -1, dtype=torch.int32, device="cpu"))

    def seconds_for(self, layer: int, experts: Tensor) -> float:
        """From this thread, while the GPU asks nothing."""
        x = torch.randn(len(experts), self.mailbox.x.shape[1], device="cpu")
        state = self.mailbox.header.numpy()
        self.mailbox.post(layer, x, experts, torch.ones_like(experts))
        start = time.perf_counter()
        while state[STATE] == POSTED:
            if not self._thread.is_alive():
                raise QuantdockError("the thread that computes experts on the CPU has stopped")
            time.sleep(0)
        return time.perf_counter() - start


def _stop(thread: threading.Thread, mailbox: Mailbox, device: torch.device) -> None:
    try:
        if device.type == "cuda":  # which may still be waiting for answers
            torch.cuda.synchronize(device)
    finally:
        mailbox.header[STOPS] = 1
        thread.join()
