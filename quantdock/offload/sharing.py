"""Sharing a step's missing experts between the link and the CPU."""

import math
import statistics
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from quantdock.kernels.cpu.gpu_experts import GpuLayer
from quantdock.kernels.cuda.experts import cache as launches
from quantdock.kernels.cuda.linear.launches import is_aligned
from quantdock.offload.cache import ExpertCache
from quantdock.offload.cpu_worker import COMPUTED, MOST_CHOICES, MOST_TOKENS, CpuWorker, Mailbox
from quantdock.offload.table import DECAY

WORTHWHILE = 0.25  # of the misses, which saves a fifth of a step that mostly fetches
_HIGHEST = 0.85  # the rest keep the cache learning
# Threads that are seldom asked sleep in between, and waking them takes a third of this.
SHORTEST_SHARED = 1e-3  # seconds that a layer's misses would take over the link
_MEASURED, _TRIALS = 16, 9  # experts at once


class Sharing:
    """For the ``layers`` of a cache, by their numbers there, that the CPU can read.

    ``share`` is the part of the misses that the CPU computes in the time that the others take to
    come. It is measured here; from then on, collect.cu follows how the CPU keeps up.
    """

    def __init__(
        self, cache: ExpertCache, layers: Mapping[int, GpuLayer], like: Tensor, threads: int
    ) -> None:
        """``like`` has the width and the dtype of the layers' inputs."""
        self._cache, self._threads, self._device = cache, threads, cache.pool.device
        self._places = {layer: place for place, layer in enumerate(layers)}
        self._mailbox = Mailbox.empty(like.shape[-1], like.dtype, self._device)
        self._worker = CpuWorker(list(layers.values()), self._mailbox, threads, self._device)
        link, cpu = self._seconds_for_an_expert()
        self.share = min(link / (link + cpu), _HIGHEST)
        self._fewest = math.ceil(SHORTEST_SHARED / link)
        self._start = self.share, _HIGHEST, 1e9 * link, 0, 0  # mailbox.cuh's Balance
        self.balance = torch.tensor(self._start, dtype=torch.float32, device=self._device)
        self._mailbox.header[COMPUTED] = 0
        cache.computed = self._mailbox.header[COMPUTED]

    def restart(self, layers: Mapping[int, GpuLayer]) -> None:
        """With new weights. CUDA graphs keep the mailbox's address."""
        self._worker.close()
        self._worker = CpuWorker(list(layers.values()), self._mailbox, self._threads, self._device)
        self.balance.copy_(self.balance.new_tensor(self._start))

    def run(
        self, layer: int, on_gpu: Callable[..., Tensor], x: Tensor, experts: Tensor, weights: Tensor
    ) -> Tensor:
        """``on_gpu`` takes the last three, and gives each token's weighted sum."""
        cache, x = self._cache, x.contiguous()
        fits = len(x) <= MOST_TOKENS and is_aligned(x)
        if not (fits and self._fewest <= experts.numel() <= MOST_CHOICES):
            cache.bring(layer, experts)
            return on_gpu(x, experts, weights)
        own, weights = cache.numbers[layer], weights.float().contiguous()
        tables = [each[own.start : own.stop] for each in (cache.table.slots, cache.table.scores)]
        routed = experts.contiguous(), weights, x
        remaining = launches.share(
            routed, tables, self.balance, self._mailbox, self._places[layer], self._fewest, DECAY
        )
        cache.bring(layer, remaining)
        y = on_gpu(x, remaining, weights)
        launches.collect(y, self.balance, self._mailbox.header, self._mailbox.result)
        return y

    def _seconds_for_an_expert(self) -> tuple[float, float]:
        """Over the link and on the CPU, both at once, since they share the host's memory."""
        cache, layers, link, cpu = self._cache, list(self._places), [], []
        for trial in range(_TRIALS):
            fetched, computed = layers[trial % len(layers)], layers[~trial % len(layers)]
            count = min(_MEASURED, *(len(cache.numbers[each]) for each in (fetched, computed)))
            experts = torch.arange(count, dtype=torch.int32, device="cpu")[None]
            on_card = experts.to(self._device)
            marks = [torch.cuda.Event(True) for _ in range(2)]  # type: ignore[no-untyped-call]
            cache.clear()
            self._worker.wake()
            marks[0].record()
            cache.bring(fetched, on_card)
            marks[1].record()
            cpu.append(self._worker.seconds_for(self._places[computed], experts) / count)
            marks[1].synchronize()
            link.append(marks[0].elapsed_time(marks[1]) / 1e3 / count)
        cache.clear()
        return statistics.median(link), statistics.median(cpu)
