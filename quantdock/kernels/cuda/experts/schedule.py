"""Launch settings for experts, by rule from the shape, the batch and the GPU."""

import math
from functools import lru_cache
from typing import NamedTuple

from quantdock.kernels.base import DENSE_BITS
from quantdock.kernels.cuda.large.rounding import UNROUNDED
from quantdock.kernels.cuda.large.schedule import PersistentBlock, blocks
from quantdock.kernels.cuda.linear.schedule import (
    HOPPER,
    ThreadBlock,
    fitted,
    rounded_tokens,
    streaming_block,
)
from quantdock.kernels.cuda.linear.tiles import TILE_ROWS, Encoding, tile_counts
from quantdock.kernels.cuda.runtime.driver import Gpu
from quantdock.weight import Layout
from quantdock.weight.packing import round_up

_MOST_STAGES = 16
_FEWEST_ROUNDED = 96  # rows for each expert
_ROOM = 1.25  # for so many times its fair share of them


class GroupedBlock(NamedTuple):
    """The settings that are compiled into grouped.cu, which explains the terms."""

    tokens: int
    step: int
    wgmma: int
    band: int = 1
    stages: int = _MOST_STAGES
    tiles: int = 2
    warps: int = 8

    @property
    def threads(self) -> int:
        return 32 * (self.warps + 4)

    def shared_bytes(self, encoding: Encoding) -> int:
        weights = self.warps * self.tiles * (encoding.code_bytes + encoding.group_bytes)
        return self.stages * (256 * self.tokens + round_up(weights, 128) + 16) + 512 * self.warps


class ExpertSchedule(NamedTuple):
    """``batch`` is the most rows in a batch of route.cu, or 0 if each pair is its own batch."""

    batch: int
    step: int
    blocks: tuple[ThreadBlock | GroupedBlock | PersistentBlock, ...]  # one for each projection


@lru_cache(maxsize=1 << 14)
def schedule_experts(
    gpu: Gpu,
    projections: tuple[tuple[Layout, Encoding], ...],
    count: int,
    tokens: int,
    top_k: int,
    roundings: tuple[int, ...] = (UNROUNDED,),
) -> ExpertSchedule:
    """For ``tokens`` that each choose ``top_k`` of ``count`` experts."""
    tokens = rounded_tokens(tokens)
    pairs = tokens * top_k
    if (tokens - 1) * top_k * 8 <= count:  # so few share an expert that sorting would cost more
        blocks = tuple(_unsorted(gpu, *each, pairs) for each in projections)
        return ExpertSchedule(0, 1, blocks)
    # Routing is uneven, so a batch has room for half as many again as an expert's fair share.
    busy = min(pairs, count)
    load = min(tokens, -(-3 * pairs // (2 * busy)) + 2)
    if gpu.capability == HOPPER and all(_suits_grouped(gpu, *p, busy, load) for p in projections):
        if all(roundings) and pairs >= _FEWEST_ROUNDED * busy:
            return _rounded(gpu, projections, roundings, pairs / busy)
        grouped = tuple(_grouped(gpu, encoding, load) for _, encoding in projections)
        if all(block.stages >= 2 for block in grouped):
            return ExpertSchedule(grouped[0].tokens, grouped[0].step, grouped)
    blocks = tuple(_streaming(gpu, *each, busy, load) for each in projections)
    return ExpertSchedule(blocks[0].tokens, blocks[0].tokens, blocks)


def _suits_grouped(gpu: Gpu, layout: Layout, encoding: Encoding, busy: int, load: int) -> bool:
    if layout.out_features % (TILE_ROWS // 2) or encoding.bits == DENSE_BITS:
        return False
    # With few tokens, multiply.cu's many small blocks are better at filling the card with a small
    # product, and at hiding the decoding of narrow codes or a trellis.
    tiles, fewest = busy * tile_counts(layout)[0], 14 if encoding.has_groups else 48
    return load > 8 or (encoding.bits >= 4 and tiles >= fewest * gpu.multiprocessors)


def _rounded(
    gpu: Gpu,
    projections: tuple[tuple[Layout, Encoding], ...],
    roundings: tuple[int, ...],
    fair: float,
) -> ExpertSchedule:
    """A batch costs the same however full it is. An expert has about ``fair`` rows."""
    options = (
        blocks(gpu, encoding, rounding)
        for (_, encoding), rounding in zip(projections, roundings, strict=True)
    )
    best = min(
        zip(*options, strict=False),
        key=lambda each: math.ceil(_ROOM * fair / each[0].tokens) * each[0].cycles(16),
    )
    return ExpertSchedule(best[0].tokens, 16, best)


def _unsorted(gpu: Gpu, layout: Layout, encoding: Encoding, pairs: int) -> ThreadBlock:
    units = tile_counts(layout)[1]
    if units <= 8:  # the ring holds all of the weights, which arrive before the inputs are ready
        return fitted(ThreadBlock(2, 1, 1, -(-units // 2), 3), gpu, encoding)
    return _streaming(gpu, layout, encoding, pairs, 1)


def _streaming(gpu: Gpu, layout: Layout, encoding: Encoding, busy: int, load: int) -> ThreadBlock:
    row_tiles, units = tile_counts(layout)
    return fitted(streaming_block(gpu, row_tiles * busy, units, load, routed=True), gpu, encoding)


def _grouped(gpu: Gpu, encoding: Encoding, load: int) -> GroupedBlock:
    if load <= 16:  # wgmma takes as long for 8 tokens as for 64
        # Where memory is the limit, a short ring is 2% faster.
        block = GroupedBlock(16, 8, wgmma=0, stages=4 if encoding.bits >= 4 else _MOST_STAGES)
    elif load <= 64:
        block = GroupedBlock(64, 16, wgmma=1)
    else:  # as many as the registers hold sums for
        block = GroupedBlock(160, 16, wgmma=1, band=4)
    while block.shared_bytes(encoding) > gpu.shared_bytes:
        block = block._replace(stages=block.stages - 1)
    return block
