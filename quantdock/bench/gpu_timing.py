"""Timing by CUDA-graph replay."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

ROTATION_BYTES = 256 << 20  # five times an H100's L2 cache
MILLISECONDS = 40  # of replays for each figure


def graph_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """The median time of a call, in a graph that makes them all in turn."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # torch.cuda.graph would empty the allocator
        calls[0]()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    # Weights that ask to leave L2 first would never push out those that earlier work left there.
    torch.zeros(ROTATION_BYTES, dtype=torch.uint8, device="cuda").max()
    torch.cuda.synchronize()

    def replay(count: int) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for event in events:  # queued back to back, so the host's launch time stays hidden
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(stop) for start, stop in pairwise(events)]

    count = min(50, max(3, int(MILLISECONDS / replay(1)[0])))
    return statistics.median(replay(count)) * 1e3 / len(calls)


def separated_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """The same with a small kernel between calls, as a model's norms are, less its own time."""
    small_kernel = torch.ones(4096, device="cuda").neg_
    mixed = [step for call in calls for step in (call, small_kernel)]
    return 2 * graph_microseconds(mixed) - graph_microseconds([small_kernel] * 32)


def past_the_cache(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Enough copies of a layer that none is still in L2 when its turn comes again."""
    count = max(2, math.ceil(ROTATION_BYTES / sum(tensor.nbytes for tensor in tensors)))
    copies = [[tensor.clone() for tensor in tensors] for _ in range(count)]
    return copies * math.ceil(12 / count)


def relative_error(result: Tensor, expected: Tensor) -> float:
    return float(((result - expected).norm() / expected.norm()).nan_to_num(math.inf))
