"""One layer's low-bit cache on a GPU. Queries, keys and values are [tokens, heads, head size]."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantdock.cache import RECENT_TOKENS
from quantdock.cache.reference import Scoring
from quantdock.cache.state import CacheState
from quantdock.errors import QuantdockError
from quantdock.kernels.cuda.attention.schedule import (
    TILE_TOKENS,
    Schedule,
    choose_schedule,
    schedules_for,
)
from quantdock.kernels.cuda.runtime.driver import (
    Function,
    Gpu,
    dry_run,
    float_argument,
    function_of,
)

# The fields of arguments.cuh, in order.
_TENSORS = (
    *("queries", "keys", "values", "output", "pages", "slots", "starts", "lengths", "table"),
    *("ends", "matrices", "offsets", "copies", "tickets", "slopes", "sinks", "fresh"),
    *("mapped_queries", "notes", "parts", "partials", "log_totals", "expanded_starts", "expanded"),
)
_INTEGERS = (
    *("tokens", "requests", "read_tokens", "read_requests", "heads", "group", "head_size"),
    *("query_stride", "key_stride", "value_stride", "output_stride"),
    *("block_tiles", "block_stride", "head_stride", "table_width", "table_stride"),
    *("capacity", "recent", "kept", "window", "causal", "wide_sinks", "writers", "item_rows"),
    *("scale", "soft_cap"),
)


class Batch(NamedTuple):
    """Tokens ``starts[r]:starts[r + 1]`` are the last of request r's ``lengths[r]`` positions.

    All is int32 on the GPU. A CUDA graph may be replayed with any other contents.
    """

    starts: Tensor
    lengths: Tensor
    table: Tensor
    longest_query: int  # only chooses among kernels, of which each is right for any batch
    causal: bool = True
    ends: Tensor | None = None  # each token also sees up to this position, as in an image


class NewRows(NamedTuple):
    keys: Tensor
    values: Tensor
    slots: Tensor  # int64: block * block size + position, or negative for padding


class CudaCache:
    def __init__(self, state: CacheState, gpu: Gpu) -> None:
        self.state, self.gpu = state, gpu

    def compile(self, group: int, dtype: torch.dtype) -> None:
        """All that any step can need, so that no request waits for the compiler."""
        kernels = [self._mapper(name, dtype) for name in ("prepare", "finish", "expand")]
        kernels += [
            self._attention(each, group) for each in schedules_for(self.state.layout, self.gpu)
        ]
        with dry_run():
            for kernel in kernels:
                kernel.launch((1, 1, 1), 1, (), ())

    def write(self, pages: Tensor, new: NewRows) -> None:
        """Store rows that no query comes with. They get no copies."""
        nothing = new.slots.new_empty(0, 0, dtype=torch.int32)
        queries = new.keys[:0]
        self.attend(pages, Batch(nothing, nothing, nothing, 0), Scoring(1), new, queries, queries)

    def attend(
        self,
        pages: Tensor,
        batch: Batch,
        scoring: Scoring,
        new: NewRows | None,
        queries: Tensor,
        output: Tensor,
        read_requests: int | None = None,
    ) -> None:
        """Store all of ``new``, then attend for ``queries``, which are the first requests'."""
        layout, heads = self.state.layout, self.state.heads
        tokens, group = len(queries), queries.shape[1] // heads
        requests = len(batch.lengths) if read_requests is None else read_requests
        schedule = choose_schedule(layout, self.gpu, batch.longest_query * group, heads * requests)
        blocks = schedule.blocks * self.gpu.multiprocessors
        partials = (blocks + heads * requests) * schedule.rows + tokens * heads * group
        rows = tokens * heads * group
        sizes = {
            "fresh": tokens * heads * layout.copy_bytes,
            "mapped_queries": rows * layout.width * 2,
            "notes": rows * 16,
            "partials": partials * layout.width * 2,
            "parts": rows * 8,
            "log_totals": partials * 4,
        }
        scratch = pages.new_empty(sum(sizes.values())).split(list(sizes.values()))
        fields = self._fields(pages, batch, new) | dict(zip(sizes, scratch, strict=True))
        written = fields.get("tokens", 0)
        shares = 2 if 0 < written < 4 * tokens else 1  # of prepare's blocks
        writers = self._map_blocks(written, 8, shares)
        mappers = self._map_blocks(tokens * group, 16, shares)
        fields.update(
            queries=queries,
            query_stride=_stride(queries),
            output=output,
            output_stride=_stride(output),
            fresh=fields["fresh"] if new else None,
            read_tokens=tokens,
            read_requests=requests,
            group=group,
            writers=writers,
            item_rows=schedule.rows,
            window=scoring.window,
            slopes=scoring.slopes,
            sinks=scoring.sinks,
            wide_sinks=scoring.sinks is not None and scoring.sinks.dtype == torch.float32,
            scale=float_argument(scoring.scale),
            soft_cap=float_argument(scoring.soft_cap),
        )
        arguments, threads = _in_order(fields), 2 * layout.width
        if writers + mappers:
            prepare = self._mapper("prepare", queries.dtype)
            prepare.launch((writers + mappers, heads, 1), threads, *arguments)
        if tokens:
            self._attention(schedule, group).launch(
                (blocks, 1, 1),
                32 * schedule.warps,
                *arguments,
                shared_bytes=schedule.shared_bytes(layout),
            )
            self._mapper("finish", queries.dtype).launch(
                (self._map_blocks(tokens * group, 16), heads, 1), threads, *arguments
            )

    def expand(
        self,
        pages: Tensor,
        batch: Batch,
        new: NewRows | None,
        starts: Tensor,
        tokens: int,
        expanded: Tensor,
    ) -> None:
        """Fill ``expanded`` [2, room, heads, head size] with ``tokens`` keys and values.

        Request r's last positions go from ``starts[r]`` up to ``starts[r + 1]``.
        """
        fields = self._fields(pages, batch, new)
        fields.update(
            expanded_starts=starts, expanded=expanded, tokens=tokens, read_tokens=expanded.shape[1]
        )
        layout = self.state.layout
        self._mapper("expand", expanded.dtype).launch(
            (self._map_blocks(tokens, 8), self.state.heads, 1), 2 * layout.width, *_in_order(fields)
        )

    def _mapper(self, name: str, dtype: torch.dtype) -> Function:
        bits, width = self.state.layout
        sizes = [width] if name == "finish" else [bits, width]
        return function_of(self.gpu, f"attention/{name}.cu", dtype, *sizes)

    def _attention(self, schedule: Schedule, group: int) -> Function:
        rows, *shape = schedule
        return function_of(self.gpu, "attention/attend.cu", *self.state.layout, rows, group, *shape)

    def _map_blocks(self, vectors: int, at_once: int, shares: int = 1) -> int:
        """For each head. A block keeps its matrices, so no more are used than can run together."""
        resident = self.gpu.multiprocessors * 256 // self.state.layout.width
        return min(-(-vectors // at_once), max(1, resident // self.state.heads // shares))

    def _fields(self, pages: Tensor, batch: Batch, new: NewRows | None) -> dict[str, Any]:
        state, (block_stride, head_stride, *_) = self.state, pages.stride()
        state.check_pages(pages)
        requests = len(batch.lengths)
        fields = batch._asdict() | {
            "pages": pages,
            "requests": requests,
            "matrices": state.matrices,
            "offsets": state.offsets,
            "copies": state.copies,
            "tickets": state.tickets,
            "heads": state.heads,
            "head_size": state.head_size,
            "block_tiles": pages.shape[2] // TILE_TOKENS,
            "block_stride": block_stride // 16,
            "head_stride": head_stride // 16,
            "table_width": batch.table.shape[1],
            "table_stride": batch.table.stride(0),
            "capacity": state.capacity,
            "recent": RECENT_TOKENS,
            "kept": state.kept_for(requests),
        }
        if new:
            fields.update(
                new._asdict(),
                tokens=min(len(new.slots), len(new.keys)),
                key_stride=_stride(new.keys),
                value_stride=_stride(new.values),
            )
        return fields


def is_readable(vectors: Tensor) -> bool:
    """Whether the kernels can take it without a copy."""
    between_tokens, between_heads, between_numbers = vectors.stride()
    is_packed = between_numbers == 1 and (
        between_heads == vectors.shape[2] or vectors.shape[1] == 1
    )
    return is_packed and between_tokens % 8 == 0 and vectors.data_ptr() % 16 == 0


def _stride(vectors: Tensor) -> int:
    if not is_readable(vectors):
        raise QuantdockError(f"attention cannot read a tensor with strides {vectors.stride()}")
    return vectors.stride(0)


def _in_order(fields: dict[str, Any]) -> tuple[tuple[Tensor | None, ...], tuple[int, ...]]:
    return tuple(map(fields.get, _TENSORS)), tuple(fields.get(name, 0) for name in _INTEGERS)
