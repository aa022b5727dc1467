"""Launch settings, by rule from the shape and the GPU. multiply.cu explains the terms."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from quantdock.kernels.cuda.linear.tiles import TILE_ROWS, Encoding
from quantdock.kernels.cuda.runtime.driver import Gpu
from quantdock.weight import AFFINE, EXL3_HASHES, OFFSETS, exl3

HOPPER = 90
_MOST_FUSED_TOKENS = 128  # without wgmma
_MOST_MMA_TOKENS = 16  # with it
_MOST_STREAMED_TOKENS = 64


class ThreadBlock(NamedTuple):
    """The settings that are compiled in."""

    tokens: int
    tiles: int
    warps: int
    teams: int
    stages: int
    tma: int = 0
    wgmma: int = 0
    streamed: int = 0  # no block reads its weights much later, so they may leave L2 first

    @property
    def rows(self) -> int:
        return TILE_ROWS * self.tiles * self.warps

    @property
    def threads(self) -> int:
        return 32 * self.warps * self.teams

    @property
    def mixes_exl3(self) -> bool:
        """Whether it holds whole transforms of EXL3's outputs. Otherwise mix.cu must follow."""
        return self.rows % exl3.MIXED == 0

    def shared_bytes(self, encoding: Encoding) -> int:
        """As ring.cuh lays them out."""
        weights = self.warps * self.tiles * (encoding.code_bytes + encoding.group_bytes)
        ring = self.stages * (256 * self.tokens + _blocks(weights, 128) * 128)
        sums = 4 * self.tokens * (self.rows + 4)
        return self.teams * (max(ring, sums) + 16 * self.stages * self.tma)


class Schedule(NamedTuple):
    block: ThreadBlock
    split: int = 1  # blocks in a cluster


def rounded_tokens(tokens: int) -> int:
    """No rule tells batches apart that round to the same size, so few need a dry run."""
    return tokens if tokens <= 32 else 32 * _blocks(tokens, 32)


def expands(gpu: Gpu, tokens: int) -> bool:
    """Whether decoding to a dense matrix for cuBLAS beats the fused kernel."""
    return gpu.capability != HOPPER and tokens > _MOST_FUSED_TOKENS


@lru_cache(maxsize=1 << 14)
def choose_schedule(
    gpu: Gpu, encoding: Encoding, row_tiles: int, units: int, tokens: int, gated: bool = False
) -> Schedule:
    """For ``tokens`` rows of inputs to a matrix of so many tiles, in pairs if ``gated``."""
    streamed = int(gpu.capability == HOPPER and tokens <= _MOST_STREAMED_TOKENS)
    if gpu.capability == HOPPER and tokens > _MOST_MMA_TOKENS and encoding.bits <= 8:
        # Of mix.cu's pass over the outputs.
        pass_cycles = row_tiles * tokens // 24 * (encoding.decoding in EXL3_HASHES)
        block, split = min(
            _wgmma_schedules(gpu, encoding, units),
            key=lambda schedule: (
                _cycles(gpu, schedule, row_tiles, units, tokens)
                + pass_cycles * (not schedule.block.mixes_exl3)
            ),
        )
        return Schedule(block._replace(streamed=streamed), split)
    block = streaming_block(
        gpu, row_tiles, units, tokens, routed=encoding.bits > 8, fewest_tiles=2 if gated else 1
    )
    is_quick = encoding.bits == 4 and encoding.decoding in (AFFINE, OFFSETS)
    if is_quick and (block.tokens, block.teams) == (2, 2):  # a wide gate: half the warps keep up,
        block = ThreadBlock(2, 2, 1, 2, 3)  # and leave room for the next product to start
    return Schedule(fitted(block, gpu, encoding)._replace(streamed=streamed))


def _blocks(count: int, size: int) -> int:
    return -(-count // size)


def streaming_block(
    gpu: Gpu, row_tiles: int, units: int, tokens: int, routed: bool, fewest_tiles: int = 1
) -> ThreadBlock:
    """Few tokens: keep every multiprocessor reading weights, and the inputs' share of L2 low."""
    width = next((size for size in (2, 8, 16, 32) if tokens <= size), 64)
    share = _blocks(row_tiles * _blocks(tokens, width), gpu.multiprocessors)  # tiles for each
    share = fewest_tiles * _blocks(share, fewest_tiles)
    if width == 2:  # inputs cost nothing, so small blocks give the best balance
        if share <= 2 and units >= (64 if routed else 32):
            return ThreadBlock(width, share, 1, 16, 3)
        teams = 8 if share == fewest_tiles else 2 if share > 8 and fewest_tiles > 1 else 4
        return ThreadBlock(width, 1, fewest_tiles, teams, 4)
    if share > (4 if routed else 16):  # several at once, so that one's start hides another's end
        return (
            ThreadBlock(width, 2, 4, 1, 4)
            if share > 32 or width > 16
            else ThreadBlock(width, 2, 2, 2, 4)
        )
    # One block for each multiprocessor, with up to 16 warps.
    fewest_warps = max(1, width // 16)
    tiles = 2 if share > 8 or (share % 2 == 0 and share > fewest_warps) else 1
    warps = max(fewest_warps, _blocks(share, tiles))
    teams = 8 if warps == 1 else 4 if warps <= 4 else 2
    tma = gpu.capability == HOPPER and warps >= 4 and not routed
    return ThreadBlock(width, tiles, warps, teams // 2 if width > 16 else teams, 4, int(tma))


def fitted(block: ThreadBlock, gpu: Gpu, encoding: Encoding) -> ThreadBlock:
    if gpu.capability < 80:  # copies are synchronous, so a longer ring would not help
        block = block._replace(stages=2)
    while block.shared_bytes(encoding) > gpu.shared_bytes:
        if block.stages > 3:
            block = block._replace(stages=3)
        elif block.teams > 1:
            block = block._replace(teams=block.teams // 2)
        elif block.tiles > 1:
            block = block._replace(tiles=1)
        else:
            block = block._replace(warps=block.warps // 2)
    return block


@lru_cache(maxsize=256)
def _wgmma_schedules(gpu: Gpu, encoding: Encoding, units: int) -> list[Schedule]:
    schedules = []
    for tokens, warps, teams in product((32, 64, 96, 128, 256), (4, 8, 12, 16), (1, 2, 3, 4)):
        if warps * teams > (8 if tokens > 128 else 16):  # the registers would not hold the sums
            continue
        rings = (
            ThreadBlock(tokens, 1, warps, teams, n, 1, 1)
            for n in ((6, 5, 4, 3) if teams == 1 else (3,))
        )
        if block := next((b for b in rings if b.shared_bytes(encoding) <= gpu.shared_bytes), None):
            schedules += [Schedule(block, n) for n in (1, 2, 4, 8) if n == 1 or n * teams <= units]
    return schedules


def _cycles(gpu: Gpu, schedule: Schedule, row_tiles: int, units: int, tokens: int) -> float:
    """An estimate of the time, good enough to rank schedules."""
    (width, _, warps, teams, *_), split = schedule
    # Clusters stay inside a group of multiprocessors, and large ones leave some of each unused.
    usable = gpu.multiprocessors if split <= 2 else gpu.multiprocessors * 9 // 10
    clusters = _blocks(row_tiles, warps) * _blocks(tokens, width)
    waves = _blocks(clusters, max(1, usable // split))
    # Decoding a tile costs as much as 48 tokens, and more warps hide more of the waiting.
    turn = (warps * teams + 1) * (width + 48)
    finish = 2000 + width * warps * teams * (1.5 if split > 1 else 0.5)
    return waves * (_blocks(units, split * teams) * turn + finish)
