"""One layer's low-bit cache on the CPU. The order inside a page is that of ``native/low_bit.h``."""

import torch
from torch import Tensor

from quantdock.cache.state import CacheState
from quantdock.kernels.cpu import fields
from quantdock.kernels.cpu.attention import Batch, Scoring
from quantdock.kernels.cpu.fields import Fields
from quantdock.kernels.cpu.library import library


class CpuCache:
    """Queries, keys, values and outputs are [tokens, heads * head size]."""

    def __init__(self, state: CacheState) -> None:
        self.state = state
        self._described: tuple[int, int] | None = None

    def pages(self, pages: Tensor) -> Fields:
        state = self.state
        if self._described != (key := (pages.data_ptr(), state.copies.data_ptr())):
            state.check_pages(pages)
            maps = state.matrices.data_ptr(), state.offsets.data_ptr()
            copies = state.copies.data_ptr(), state.capacity, state.tickets.data_ptr()
            self._struct = torch.tensor([*state.layout, *maps, *copies], device="cpu")
            sizes = *pages.shape[:3], state.head_size, *pages.stride()[:2]
            self._fields = pages.data_ptr(), -1, *sizes, self._struct.data_ptr()
            self._described = key
        return self._fields

    def attend(
        self,
        pages: Tensor,
        batch: Batch,
        scoring: Scoring,
        new: tuple[Tensor, Tensor, Tensor] | None,
        queries: Tensor,
        output: Tensor,
    ) -> None:
        """``new`` has the queries' own keys, values and slots, unless another layer stored them."""
        keys, values, slots = new or (None, None, None)
        reading = *self.pages(pages), *batch.fields, *scoring.fields
        writing = *fields.array(slots, torch.int64), *fields.rows(keys), *fields.rows(values)
        vectors = *fields.rows(queries), *fields.rows(output)
        library().call("attend_low_bit", *reading, *vectors, *writing)
