"""Launch settings for attention, by rule from the heads and the GPU."""

from functools import cache
from typing import NamedTuple

from quantdock.cache.rows import RowLayout
from quantdock.kernels.cuda.runtime.driver import Gpu

TILE_TOKENS = 16
WARPS = 4
_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block


class Schedule(NamedTuple):
    rows: int  # queries that share a pass over the pages
    stages: int  # of each warp's ring
    blocks: int  # on a multiprocessor

    def shared_bytes(self, layout: RowLayout) -> int:
        ring = self.stages * TILE_TOKENS * layout.row_bytes
        return WARPS * max(ring, 4 * self.rows * (layout.width + 7))


def row_choices(layout: RowLayout) -> list[int]:
    """The sums of more would not fit a warp's registers."""
    return [rows for rows in (8, 16, 32) if rows * layout.width <= 2048]


def rows_for(layout: RowLayout, queries: int) -> int:
    """``queries`` is the most that one request has for a cached head."""
    choices = row_choices(layout)
    return next((rows for rows in choices if rows >= queries), choices[-1])


@cache
def schedule_for(layout: RowLayout, rows: int, gpu: Gpu) -> Schedule:
    by_registers = 3 if rows * layout.width <= 1024 else 2
    stage_choices = (3, 2) if gpu.capability >= 80 else (2,)  # Turing copies synchronously
    tries = (
        Schedule(rows, stages, blocks)
        for blocks in range(by_registers, 0, -1)
        for stages in stage_choices
    )
    return next(
        each
        for each in tries
        if each.blocks * (each.shared_bytes(layout) + _RESERVED_SHARED_BYTES) <= gpu.shared_bytes
    )
