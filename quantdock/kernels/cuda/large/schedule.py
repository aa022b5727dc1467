"""Launch settings for large batches. persistent.cu and pieces.cuh explain the terms."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from quantdock.kernels.cuda.linear.schedule import rounded_tokens
from quantdock.kernels.cuda.linear.tiles import TILE_ROWS, Encoding
from quantdock.kernels.cuda.runtime.driver import Gpu
from quantdock.weight.packing import round_up

WARPS = 8
_ROWS = WARPS * TILE_ROWS
_WIDTHS = 96, 128, 160, 192, 208, 256


class PersistentBlock(NamedTuple):
    """The settings that are compiled in."""

    tokens: int
    stages: int
    staged: int
    rounding: int

    def shared_bytes(self, encoding: Encoding) -> int:
        inputs = (128 if self.rounding else 256) * self.tokens
        weights = WARPS * (encoding.code_bytes + encoding.group_bytes)
        return self.stages * (inputs + weights + 16) + 2 * _ROWS * self.staged

    def cycles(self, units: int) -> int:
        """Of one item. In 8 bits, decoding takes longer than multiplying."""
        turn = 680 + 2 * self.tokens if self.rounding else 200 + 8 * self.tokens
        return units * turn + 1500 + 8 * self.tokens


class Sharing(NamedTuple):
    units: int
    split_items: int = 0
    span: int = 1
    share: int = 1


def blocks(gpu: Gpu, encoding: Encoding, rounding: int) -> Iterator[PersistentBlock]:
    """For each width that fits, the longest ring."""
    for tokens in _WIDTHS:
        rings = (
            PersistentBlock(tokens, stages, staged, rounding)
            for stages in (8, 7, 6, 5, 4, 3)
            for staged in (64, 32)
        )
        if block := next((b for b in rings if b.shared_bytes(encoding) <= gpu.shared_bytes), None):
            yield block


def sharings(
    gpu: Gpu, block: PersistentBlock, tokens: int, outputs: int, units: int
) -> Iterator[tuple[int, Sharing]]:
    """Each with an estimate of its cycles, good enough to rank them.

    All items go whole, or those of the last wave in equal parts, or all clusters are equally busy.
    """
    items = -(-tokens // block.tokens) * -(-outputs // (2 * _ROWS))
    clusters = gpu.multiprocessors // 2
    whole, left = block.cycles(units), items % clusters
    yield -(-items // clusters) * whole, Sharing(units)
    if not left:
        return
    shares = {-(-units // parts) for parts in range(2, min(clusters // left, 8) + 1)}
    plans = [(left, round_up(units, share), share) for share in sorted(shares)]
    split = min(items, left + clusters)
    handing = block.tokens * (7 if block.rounding else 12)
    for split_items, span, share in [*plans, (split, units, -(-split * units // clusters))]:
        helpers = -(-units // share) - (span % share == 0)
        own = block.cycles(share) + 2000 + handing * (helpers + (span % share > 0))
        rest = (items - split_items) // clusters * whole
        yield own + rest, Sharing(units, split_items, span, share)


@lru_cache(maxsize=1 << 14)
def choose(
    gpu: Gpu, encoding: Encoding, rounding: int, tokens: int, outputs: int, units: int
) -> tuple[PersistentBlock, Sharing]:
    if tokens == rounded_tokens(tokens):
        options = blocks(gpu, encoding, rounding)
        block = min(options, key=lambda each: min(sharings(gpu, each, tokens, outputs, units)))
    else:
        block, _ = choose(gpu, encoding, rounding, rounded_tokens(tokens), outputs, units)
    return block, min(sharings(gpu, block, tokens, outputs, units))[1]
