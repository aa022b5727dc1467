"""The launch settings of transform.cu, which gathers, rotates and pads the inputs."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.kernels.cuda.runtime.driver import Gpu
from quantdock.weight import BUTTERFLY, SMALL_BLOCKS, Layout
from quantdock.weight.packing import round_up

CHUNK = 8  # columns of a thread; multiply.cu copies its inputs in chunks of this too
MAX_THREADS = 1024
MAX_SPAN = MAX_THREADS * CHUNK  # one block does a whole butterfly
ONE_BY_ONE, BY_CHUNK, BY_ROW = range(3)
_EXCHANGE_BYTES = 4 * MAX_THREADS  # of shared memory, for wide butterflies
_FEWEST_THREADS = 128


class Transform(NamedTuple):
    """The settings that are compiled in."""

    gather: int
    rotation: int
    span: int
    read: int
    threads: int  # the most in a block
    at_once: int  # rows


class TransformLaunch(NamedTuple):
    transform: Transform
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int


def padded_columns(layout: Layout) -> int:
    return round_up(layout.columns, CHUNK)


def pad_to_chunks(columns: Tensor, value: int) -> Tensor:
    padding = columns.new_full((-len(columns) % CHUNK, *columns.shape[1:]), value)
    return torch.cat([columns, padding])


@lru_cache(maxsize=1 << 14)
def choose_transform(
    gpu: Gpu, layout: Layout, rows: int, aligned: bool, routed: bool
) -> TransformLaunch:
    span = layout.group_size if layout.rotation == BUTTERFLY else 1
    chunks, row_bytes = padded_columns(layout) // CHUNK, 2 * layout.in_features
    read = ONE_BY_ONE
    if aligned and layout.has_gather and row_bytes + _EXCHANGE_BYTES <= gpu.shared_bytes:
        read = BY_ROW
    elif aligned and not layout.has_gather:
        read = BY_CHUNK
    threads = most = max(_FEWEST_THREADS, span // CHUNK)
    if read == BY_ROW:
        # Each block stages a whole row, so a row is shared only where multiprocessors would idle.
        most = 256 if layout.rotation == SMALL_BLOCKS else MAX_THREADS  # its taps fill registers
        parts = max(-(-chunks // most), gpu.multiprocessors // rows)
        threads = round_up(max(threads, -(-chunks // parts)), max(32, span // CHUNK))
    parts = -(-chunks // threads)
    # A block takes several rows once each multiprocessor has this many threads to run, and takes
    # them sooner where its factors are large. Experts' factors differ from row to row.
    load = 2048 if layout.rotation == SMALL_BLOCKS else 8192
    wanted = -(-load * gpu.multiprocessors // (threads * parts))
    at_once = 1
    if layout.rotation == SMALL_BLOCKS and read == BY_CHUNK and not routed:
        at_once = 4 if rows > 16 else 2 if rows > 2 else 1  # its factors weigh as much as ten rows
    return TransformLaunch(
        Transform(layout.has_gather, layout.rotation, span, read, most, at_once),
        (rows if routed else min(-(-rows // at_once), wanted), parts, 1),
        threads,
        row_bytes if read == BY_ROW else 0,
    )
