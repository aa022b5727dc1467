"""The launches of a cache of experts. quantdock/offload explains their arguments."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from quantdock.kernels.cuda.experts.launches import BACKGROUND_BLOCKS
from quantdock.kernels.cuda.linear.schedule import HOPPER
from quantdock.kernels.cuda.linear.transform import MAX_THREADS
from quantdock.kernels.cuda.runtime import driver
from quantdock.kernels.cuda.runtime.driver import function_of

CHUNK_BYTES = 16
_BLOCKS, _THREADS = 32, 256  # of a fetch that the step waits for


@cache
def _background(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index, priority=-1)  # type: ignore[no-untyped-call]


def bring(
    table: Sequence[Tensor],
    pool: Tensor,
    layer: range,
    experts: Tensor | None,
    kept: range,
    decay: float,
    counts_hits: bool,
    report: Tensor | None,
) -> None:
    """Without ``experts``, the whole layer comes on another stream, and the next call waits."""
    gpu, is_ahead = driver.gpu_at(pool.get_device()), experts is None
    routing = (0, 0) if experts is None else (experts.numel(), len(experts))
    places = layer.start, len(layer), kept.start, kept.stop, len(pool)
    settings = (
        BACKGROUND_BLOCKS * is_ahead,
        counts_hits,
        driver.float_argument(decay),
    )
    function_of(gpu, "experts/place.cu").launch(
        (1, 1, 1),
        MAX_THREADS,
        (experts, *table, report),
        (*routing, *places, *settings),
        shared_bytes=12 * len(layer),
    )
    fetch, arguments = function_of(gpu, "experts/fetch.cu"), (*table[-2:], pool)
    sizes = pool.shape[1] // CHUNK_BYTES, is_ahead
    if not is_ahead:
        return fetch.launch((_BLOCKS, 1, 1), _THREADS, arguments, sizes)
    stream = _background(gpu.ordinal)
    stream.wait_stream(torch.cuda.current_stream(gpu.ordinal))
    pair = 2 if gpu.capability == HOPPER else 1  # so that persistent.cu's pairs find the rest
    with torch.cuda.stream(stream):
        grid = BACKGROUND_BLOCKS, 1, 1
        return fetch.launch(grid, MAX_THREADS, arguments, sizes, cluster=pair, overlap=False)


def share(
    routed: tuple[Tensor, Tensor, Tensor],
    tables: Sequence[Tensor],
    balance: Tensor,
    mailbox: Sequence[Tensor],
    layer: int,
    fewest: int,
    decay: float,
) -> Tensor:
    """``routed`` is the experts, their weights and the inputs. Returns the GPU's experts."""
    (experts, _, x), count = routed, len(tables[0])
    remaining, sizes = torch.empty_like(experts), (count, x.nbytes // CHUNK_BYTES, layer, fewest)
    function_of(driver.gpu_at(x.get_device()), "experts/share.cu").launch(
        (1, 1, 1),
        _THREADS if len(x) == 1 else MAX_THREADS,
        (*routed, *tables, remaining, balance, *mailbox[:4]),
        (*experts.shape, *sizes, driver.float_argument(decay)),
        shared_bytes=12 * count,
    )
    return remaining


def collect(y: Tensor, balance: Tensor, header: Tensor, result: Tensor) -> None:
    quads = y.numel() // 4
    function_of(driver.gpu_at(y.get_device()), "experts/collect.cu", y.dtype).launch(
        (min(_BLOCKS, -(-quads // _THREADS)), 1, 1),
        _THREADS,
        (y, balance, header, result),
        (quads,),
    )
