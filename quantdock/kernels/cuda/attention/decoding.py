"""Attention for a few new tokens on a 16-bit paged cache: one launch, which also stores them."""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.cache.reference import Scoring
from quantdock.kernels.cuda.attention.launches import Batch, NewRows, is_readable
from quantdock.kernels.cuda.attention.schedule import TILE_TOKENS
from quantdock.kernels.cuda.runtime.driver import Gpu, dry_run, float_argument, function_of

MOST_TOKENS = 32  # a lane for each
HEAD_SIZES = 64, 96, 128, 256
_ROWS = 8, 16  # of queries that share a pass over the cache
_SOURCE = "decoding/attend.cu"
_NO_WINDOW = 1 << 30
_CHUNK = 8  # numbers in a uint4


class Plan(NamedTuple):
    warps: int
    stages: int
    shares: int  # for each head


def choose_plan(gpu: Gpu, head_size: int, heads: int, requests: int, rows: int) -> Plan:
    """One block for each multiprocessor, or two small ones if the requests alone fill the card."""
    warps, shares = min(8, 1024 // head_size), max(1, gpu.multiprocessors // heads)
    if requests >= shares and rows == _ROWS[0]:  # more rows take too many registers for two
        return Plan(warps, 1, 2 * shares)
    return Plan(warps, 2, shares)


def takes(
    pages: Tensor, batch: Batch, scoring: Scoring, new: NewRows, queries: Tensor, output: Tensor
) -> bool:
    """A CUDA graph of such a call is right for any other batch of as many tokens and requests."""
    if pages.ndim != 4 or pages.dtype not in (torch.float16, torch.bfloat16):
        return False
    (_, heads, page_tokens, width), (*strides, last) = pages.shape, pages.stride()
    vectors, lists = (queries, new.keys, new.values, output), batch[:3]
    return (
        0 < len(batch.lengths) <= MOST_TOKENS
        and 0 < len(new.slots) <= len(new.keys) == len(queries) <= MOST_TOKENS
        and 0 < batch.longest_query * queries.shape[1] <= _ROWS[-1] * heads
        and batch.causal is True
        and batch.ends is scoring.slopes is None
        and (scoring.sinks is None or scoring.sinks.dtype == pages.dtype)
        and width / 2 in HEAD_SIZES
        and (last, page_tokens % TILE_TOKENS, pages.data_ptr() % 16) == (1, 0, 0)
        and not any(stride % _CHUNK for stride in strides)
        and all((v.dtype, 2 * v.shape[2]) == (pages.dtype, width) for v in vectors)
        and all(map(is_readable, vectors))
        and all((each.dtype, each.stride(-1)) == (torch.int32, 1) for each in lists)
        and (new.slots.dtype, new.slots.stride()) == (torch.int64, (1,))
    )


class Decoding:
    """One layer's. ``pages`` are [pages, heads, tokens of a page, a key and a value]."""

    def __init__(self, gpu: Gpu, pages: Tensor) -> None:
        (_, heads, _, width), self.gpu = pages.shape, gpu
        self._arrivals = pages.new_zeros(MOST_TOKENS, heads, dtype=torch.int32)
        with dry_run():  # so that no request waits for the compiler
            for requests, rows in product((1, MOST_TOKENS), _ROWS):
                plan = choose_plan(gpu, width // 2, heads, requests, rows)
                function = function_of(gpu, _SOURCE, pages.dtype, width // 2, rows, *plan[:2])
                function.launch((1, 1, 1), 1, (), ())

    def attend(
        self,
        pages: Tensor,
        batch: Batch,
        scoring: Scoring,
        new: NewRows,
        queries: Tensor,
        output: Tensor,
    ) -> None:
        """What it ``takes``. The pages and the batch must be older than the previous kernel."""
        (tokens, query_heads, size), (_, heads, page_tokens, _) = queries.shape, pages.shape
        group, requests = query_heads // heads, len(batch.lengths)
        rows = next(rows for rows in _ROWS if rows >= batch.longest_query * group)
        warps, stages, shares = choose_plan(self.gpu, size, heads, requests, rows)
        items = shares + tokens - 1
        partials = queries.new_empty(heads * items * rows, size + 4, dtype=torch.float32)
        vectors = queries, new.keys, new.values, output
        strides = *(each.stride(0) for each in vectors), *pages.stride()[:3]
        function_of(self.gpu, _SOURCE, pages.dtype, size, rows, warps, stages).launch(
            (heads, items, 1),
            32 * warps,
            (*vectors, pages, new.slots, *batch[:3], scoring.sinks, partials, self._arrivals),
            (
                *(stride // _CHUNK for stride in strides),
                *(page_tokens, batch.table.stride(0), len(new.slots), requests, group),
                *(shares, min(scoring.window or _NO_WINDOW, _NO_WINDOW)),
                *map(float_argument, (scoring.scale, scoring.soft_cap)),
            ),
            shared_bytes=warps * stages * TILE_TOKENS * (4 * size + 16),
        )
