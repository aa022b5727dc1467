"""RotorQuant's trellis: a weight's level depends on its own code and on the few before it.

Each 64 columns of a row are one circular stream. Two selectors, each an XOR of nearby codes, pick
from two small tables, and the picks add up. docs/rotorquant.md specifies it.
"""

from functools import reduce

import torch
from torch import Tensor

STREAM = 64
RUN = 8  # a stream takes every eighth column, so that kernels find earlier codes in other words
WINDOW_BITS = 12
CODEBOOK_SHAPE = (2, 16)

# For each selector, the delays of the codes that enter as they are, then of those that are shifted.
TAPS = {
    2: (((0,), (2, 5)), ((3, 4), (1,))),
    3: (((0, 3), (2,)), ((1,), ())),
    4: (((0, 2), (2,)), ((1,), (1,))),
}
# Taps and tables were chosen together, by a search for the least error on a Gaussian.
_TABLES = {
    2: ((17, -35, -3, 11, -11, 3, 35, -17), (10, 12, -4, -24, 24, 4, -12, -10)),
    3: ((-3, -17, 9, -33, 33, -9, 17, 3), (12, 2, -6, -22, -2, -12, 22, 6)),
    4: (
        (1, -11, 5, 21, 27, 7, 43, -15, 15, -43, -7, -27, -21, -5, 11, -1),
        (16, 8, 4, 2, -2, -4, -8, -16),
    ),
}
LEVELS_PER_DEVIATION = {2: 23.4, 3: 20.3, 4: 18.8}


def trellis_codebook(bits: int) -> Tensor:
    """A table of eight fills its row twice."""
    rows = [table * (CODEBOOK_SHAPE[1] // len(table)) for table in _TABLES[bits]]
    return torch.tensor(rows, dtype=torch.int8, device="cpu")


def swap_order(values: Tensor) -> Tensor:
    """Between the order of the columns and that of the streams, either way, along the last axis."""
    return values.unflatten(-1, (-1, RUN, RUN)).transpose(-1, -2).flatten(-3)


def _levels(delayed: list[Tensor], codebook: Tensor, bits: int) -> Tensor:
    """``delayed[d]`` holds the codes that stand d places before each weight in its stream."""

    def selector(plain: tuple[int, ...], shifted: tuple[int, ...]) -> Tensor:
        moved = [delayed[d] << 1 if bits == 2 else delayed[d] >> 1 for d in shifted]
        return reduce(torch.bitwise_xor, [delayed[d] for d in plain] + moved)

    first, second = (selector(*taps) for taps in TAPS[bits])
    sums = (codebook[0, :, None] + codebook[1, :8]).flatten().float()
    return sums[(first << 3 | second & 7).int()]


def levels_of_windows(codebook: Tensor, bits: int) -> Tensor:
    """Float32 [4096]. A window has the weight's own code in its top bits, and the oldest last."""
    windows = torch.arange(1 << WINDOW_BITS, device=codebook.device)
    places = range(WINDOW_BITS - bits, -1, -bits)
    return _levels([windows >> at & (1 << bits) - 1 for at in places], codebook, bits)


def levels_of_streams(codes: Tensor, codebook: Tensor, bits: int) -> Tensor:
    """From uint8 codes to float32 levels, both in the order of the streams."""
    streams = codes.unflatten(-1, (-1, STREAM))
    delayed = [streams.roll(delay, -1) for delay in range(WINDOW_BITS // bits)]
    return _levels(delayed, codebook, bits).flatten(-2)


def decode_streams(codes: Tensor, codebook: Tensor, bits: int) -> Tensor:
    """The same, in the order of the columns."""
    return swap_order(levels_of_streams(swap_order(codes), codebook, bits))
