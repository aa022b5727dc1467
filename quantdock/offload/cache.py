"""One pool of slots for the experts of all layers."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.offload.budget import fewest_slots
from quantdock.offload.records import Records, host_bytes
from quantdock.offload.table import DECAY, REPORTED, CacheTable, Counts

# From so many tokens, a step reads nearly every expert and computes long enough to hide copies.
FEWEST_STREAMED = 2048
_NOTHING = range(0)


class ExpertCache:
    """``layers`` are in the order in which they usually run, though any order is right."""

    def __init__(
        self, layers: Sequence[Sequence[Records]], slots: int, device: torch.device
    ) -> None:
        counts = [sum(len(group.rows) for group in layer) for layer in layers]
        if slots < (fewest := fewest_slots(counts)):
            raise QuantdockError(f"a cache of these experts needs {fewest} slots, not {slots}")
        self.numbers = [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]
        self._records = [row for layer in layers for group in layer for row in group.rows]
        size = max(map(len, self._records))
        self.pool = torch.empty(slots, size, dtype=torch.uint8, device=device)
        self._empty = CacheTable.empty(self._records, slots, max(counts))
        self.table = CacheTable(*(tensor.to(device, copy=True) for tensor in self._empty))
        self._report = host_bytes(8 * REPORTED, device).view(torch.int64).zero_()
        self.computed = self._report.new_zeros(())  # by the CPU, which the table never sees

    @property
    def counts(self) -> Counts:
        """As of the latest step that has ended. Any thread may ask, and none waits for the GPU."""
        (hits, fetched, size), computed = self._report.tolist(), int(self.computed)
        return Counts(hits, fetched + computed, size, computed)

    def clear(self) -> None:
        """After the records have changed, or the device's memory was lost. The counts go on."""
        if self.pool.is_cuda:
            torch.cuda.synchronize(self.pool.device)
        self._empty.status[:REPORTED] = self._report
        for tensor, empty in zip(self.table, self._empty, strict=True):
            tensor.copy_(empty)

    def bring(self, layer: int, experts: Tensor) -> None:
        """Until the next call, this stream finds ``experts`` (int32 [M, top_k]) in their slots."""
        if not experts.numel():
            return
        own, is_last = self.numbers[layer], layer + 1 == len(self.numbers)
        is_long = len(experts) >= FEWEST_STREAMED
        self._bring(own, experts.contiguous(), _NOTHING, not is_long, is_last)
        # A graph cannot end while another stream is at work for it.
        is_captured = experts.is_cuda and torch.cuda.is_current_stream_capturing()
        if is_long and not (is_last or is_captured):
            self._bring(self.numbers[layer + 1], None, own, False, False)

    def _bring(
        self, layer: range, experts: Tensor | None, kept: range, counts_hits: bool, reports: bool
    ) -> None:
        table, pool = self.table, self.pool
        if pool.is_cuda:
            from quantdock.kernels.cuda.experts import cache

            report = self._report if reports else None
            return cache.bring(table, pool, layer, experts, kept, DECAY, counts_hits, report)
        for expert in table.place(layer, experts, kept, counts_hits).tolist():
            record = self._records[expert]
            pool[table.slots[expert], : len(record)] = record
        self._report.copy_(table.status[:REPORTED])
        return None
