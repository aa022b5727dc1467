"""Launch settings for attention, by rule from the heads and the GPU."""

import math
from functools import cache, lru_cache
from typing import NamedTuple

from quantdock.cache.layout import RowLayout
from quantdock.kernels.cuda.runtime.driver import Gpu

TILE_TOKENS = 16
_WARP_CHOICES = 2, 6
_BLOCKS_FOR_AN_ITEM = 8
_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block


class Schedule(NamedTuple):
    rows: int  # queries that share a pass over the pages
    stages: int  # of each warp's ring
    warps: int  # that share an item
    blocks: int  # on a multiprocessor

    def shared_bytes(self, layout: RowLayout) -> int:
        ring = self.stages * TILE_TOKENS * layout.row_bytes
        return self.warps * max(ring, 4 * self.rows * (layout.width + 7))


def row_choices(layout: RowLayout) -> list[int]:
    """The sums of more would not fit a warp's registers."""
    return [rows for rows in (8, 16, 32) if rows * layout.width <= 2048]


@cache
def schedules_for(layout: RowLayout, gpu: Gpu) -> list[Schedule]:
    """All that a step can get. Only decoding has enough steps to repay a choice of warps."""
    fewest, *more = row_choices(layout)
    shapes = [(fewest, warps) for warps in _WARP_CHOICES] + [(rows, 4) for rows in more]
    return [_fitted(layout, rows, warps, gpu) for rows, warps in shapes]


@lru_cache(maxsize=4096)
def choose_schedule(layout: RowLayout, gpu: Gpu, queries: int, items: int) -> Schedule:
    """``queries`` is the most that one request has for a cached head, and ``items`` the requests
    times the cached heads.

    Every warp of a block pays for starting an item, and every block that shares an item leaves a
    result to merge. So many items want small blocks, and few want large ones.
    """
    schedules = schedules_for(layout, gpu)
    rows = next((each.rows for each in schedules if each.rows >= queries), schedules[-1].rows)
    wanted = 12 * gpu.multiprocessors / max(items, 1) / _BLOCKS_FOR_AN_ITEM
    fitting = (each for each in schedules if each.rows == rows)
    return min(fitting, key=lambda each: abs(math.log(each.warps / wanted)))


def _fitted(layout: RowLayout, rows: int, warps: int, gpu: Gpu) -> Schedule:
    by_registers = 12 if rows * layout.width <= 1024 else 8  # warps on a multiprocessor
    stage_choices = (3, 2) if gpu.capability >= 80 else (2,)  # Turing copies synchronously
    tries = (
        Schedule(rows, stages, min(warps, resident), max(1, resident // warps))
        for resident in range(by_registers, 0, -1)
        for stages in stage_choices
    )
    return next(
        each
        for each in tries
        if each.blocks * (each.shared_bytes(layout) + _RESERVED_SHARED_BYTES) <= gpu.shared_bytes
    )
