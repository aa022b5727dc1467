"""Which expert lies in which slot, and the policy. place.cu does the same inside CUDA graphs.

An expert's score is the share of tokens that chose it, summed over its layer's steps with a decay.
A missing expert takes the slot of the lowest score. Scores change only at their own layer's turn,
so a step that reads more than the cache holds churns its worst slots and keeps the rest, where
"least recently used" would lose every expert just before its next use.
"""

from typing import NamedTuple

import torch
from torch import Tensor

DECAY = 0.95
ABSENT = -1
REPORTED = 3  # of the counts, that the table keeps
_RANKS = 1024


class Counts(NamedTuple):
    hits: int  # an expert counts once in a step, however many tokens chose it
    misses: int
    fetched_bytes: int
    computed: int = 0  # those of the misses that the CPU computed


class CacheTable(NamedTuple):
    """On the device that computes. The experts of all layers are numbered through."""

    slots: Tensor  # of each expert
    scores: Tensor
    owners: Tensor  # the expert in each slot
    sources: Tensor  # the address of each expert's record
    chunks: Tensor  # its size, in units of 16 bytes
    transfers: Tensor  # see table.cuh for this and the next
    status: Tensor

    @classmethod
    def empty(cls, records: list[Tensor], slots: int, widest: int) -> "CacheTable":
        """On the CPU. ``widest`` is the most experts of one layer."""
        with torch.device("cpu"):
            return cls(
                torch.full((len(records),), ABSENT, dtype=torch.int32),
                torch.zeros(len(records), dtype=torch.float32),
                torch.full((slots,), ABSENT, dtype=torch.int32),
                torch.tensor([record.data_ptr() for record in records]),
                torch.tensor([len(record) // 16 for record in records], dtype=torch.int32),
                torch.zeros(widest, 2, dtype=torch.int64),
                torch.zeros(REPORTED + 2, dtype=torch.int64),
            )

    def ranks(self) -> Tensor:
        """Of the slots: scores to three percent, which one pass can sort. Empty ones have 0."""
        bits = self.scores[self.owners].view(torch.int32)
        return ((bits >> 18) - (103 << 5)).clamp(1, _RANKS - 1).where(self.owners >= 0, 0)

    def place(self, layer: range, experts: Tensor | None, kept: range, counts_hits: bool) -> Tensor:
        """Gives a slot to each of ``experts``, or to the whole layer. Returns those to fetch.

        ``experts`` is [tokens, top_k], in the layer's own numbers. The ``kept`` are not evicted.
        """
        wanted = torch.tensor(layer, device="cpu")
        if experts is not None:
            uses = experts[(experts >= 0) & (experts < len(layer))].bincount(minlength=len(layer))
            self.scores[wanted] = self.scores[wanted] * DECAY + uses / len(experts)
            wanted = wanted[uses > 0]
        missing = wanted[self.slots[wanted] < 0]
        is_kept = (self.owners >= kept.start) & (self.owners < kept.stop)
        ranks = self.ranks().masked_fill(is_kept | torch.isin(self.owners, wanted), _RANKS)
        victims = ranks.argsort(stable=True)[: len(missing)]
        evicted = self.owners[victims]
        self.slots[evicted[evicted >= 0]] = ABSENT
        self.slots[missing], self.owners[victims] = victims.int(), missing.int()
        self.status[0] += counts_hits * (len(wanted) - len(missing))
        self.status[1] += counts_hits * len(missing)
        self.status[2] += 16 * self.chunks[missing].sum()
        return missing
