"""Launch settings, by rule from the shape and the card. multiply.cu explains the terms."""

from typing import NamedTuple

from quantdock.kernels.cuda.driver import Card
from quantdock.kernels.cuda.tiles import TILE_ROWS, Encoding


class Block(NamedTuple):
    """The settings that are compiled in."""

    tokens: int
    tiles: int
    warps: int
    teams: int
    stages: int
    tma: int = 0
    wgmma: int = 0
    early: int = 0
    batch: int = 2
    resident: int = 1

    @property
    def rows(self) -> int:
        return TILE_ROWS * self.tiles * self.warps

    @property
    def threads(self) -> int:
        return 32 * self.warps * self.teams

    def shared_bytes(self, encoding: Encoding) -> int:
        weights = self.warps * self.tiles * (encoding.code_bytes + encoding.group_bytes)
        ring = self.stages * (256 * self.tokens + -(-weights // 128) * 128)
        return self.teams * (
            max(ring, 4 * self.tokens * (self.rows + 4)) + 16 * self.stages * self.tma
        )


class Schedule(NamedTuple):
    block: Block
    split: int = 1
    prefetch: int = 0
    trigger: int = 1


def choose_schedule(
    card: Card, encoding: Encoding, row_tiles: int, units: int, tokens: int, batches: int = 1
) -> Schedule:
    if card.capability == 90 and tokens > 16:
        return Schedule(Block(64, 1, 8, 1, 4, 1, 1), 2)
    if tokens <= 2:
        return Schedule(Block(2, 2, 1, 4, 2))
    return Schedule(Block(8 if tokens <= 8 else 16 if tokens <= 16 else 32, 1, 4, 2, 2))


def expands(card: Card, tokens: int) -> bool:
    return card.capability != 90 and tokens > 128
