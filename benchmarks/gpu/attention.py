"""A layer's attention, with the writing of its new rows, beside FlashAttention 3's.

    python -m benchmarks.gpu.attention [--loads 64x4096 ...] [--heads 32 8 128] [--queries 1]

A load is users x cached tokens. Every result is checked against exact attention.
"""

import argparse
import math
from collections.abc import Callable

import torch
from torch import Tensor

from quantdock.bench.gpu_timing import ROTATION_BYTES, relative_error, separated_microseconds
from quantdock.cache import reference
from quantdock.cache.calibration import Observations
from quantdock.cache.layout import RowLayout
from quantdock.cache.state import CacheState
from quantdock.kernels.cuda.attention.launches import Batch, CudaCache, NewRows
from quantdock.kernels.cuda.runtime.driver import gpu_at

# Gaussian keys and values are the worst case: nothing is gained from a map.
TOLERANCES = {"bf16": 0.02, "fp8": 0.1, 4: 0.2, 3: 0.35, 2: 0.65}
Calls = list[Callable[[], object]]


class Step:
    """Users with their pages scattered over the cache, and the last ``queries`` tokens of each."""

    def __init__(self, users: int, length: int, queries: int, heads: list[int], block: int) -> None:
        self.users, self.length, self.block = users, length, block
        query_heads, self.heads, self.size = heads
        self.scoring = reference.Scoring(self.size**-0.5)
        with torch.device("cuda"):
            self.keys, self.values = torch.randn(
                2, users, length, self.heads, self.size, dtype=torch.bfloat16
            )
            self.queries = torch.randn(users * queries, query_heads, self.size).bfloat16()
            self.blocks = users * math.ceil(length / block)
            table, at = torch.randperm(self.blocks).view(users, -1), torch.arange(length)
            self.slots = table[:, at // block] * block + at % block
            starts, lengths = torch.arange(users + 1) * queries, torch.full((users,), length)
        self.batch = Batch(starts.int(), lengths.int(), table.int(), queries)
        self.output = torch.empty_like(self.queries)
        self.all, self.new = (self._rows(count) for count in (length, queries))

    def _rows(self, count: int) -> NewRows:
        parts = self.keys, self.values, self.slots
        return NewRows(*(part[:, -count:].flatten(0, 1).contiguous() for part in parts))

    def layers(self, pages: Tensor) -> list[Tensor]:
        """Enough that none is still in L2 when its turn comes again, as in a model."""
        return [pages.clone() for _ in range(min(32, max(4, ROTATION_BYTES // pages.nbytes)))]

    def error(self) -> float:
        count = self.batch.longest_query
        cached = self.keys[-1].transpose(0, 1), self.values[-1].transpose(0, 1)
        exact = reference.attend(self.queries[-count:].transpose(0, 1), cached, self.scoring)
        return relative_error(self.output[-count:].float(), exact.transpose(0, 1))


def ours(step: Step, bits: int) -> Calls:
    layout, seen = RowLayout.of(bits, step.size), Observations(step.heads, step.size)
    sample = torch.randn(3, step.heads, 2048, step.size)
    seen.add_rows(sample[0], sample[1], opens_text=True)
    seen.add_queries(sample[2])
    maps = seen.fit(layout.width, "the benchmark")
    shape = step.blocks, step.heads, step.block, layout.row_bytes

    def call(pages: Tensor) -> Callable[[], None]:
        state = CacheState(layout, step.heads, step.size, pages.device)
        state.load(maps)
        state.keep_copies(1024 * step.users)  # so that no replay pushes out the recent tokens
        cache, output = CudaCache(state, gpu_at(0)), step.output
        whole = step.batch._replace(
            starts=step.batch.starts // step.batch.longest_query * step.length
        )
        cache.attend(pages, whole, step.scoring, step.all, step.queries[:0], output, 0)
        return lambda: cache.attend(pages, step.batch, step.scoring, step.new, step.queries, output)

    return [
        call(pages) for pages in step.layers(torch.empty(shape, dtype=torch.uint8, device="cuda"))
    ]


def flash_attention(step: Step, kind: str) -> Calls:
    """As vLLM calls it in a CUDA graph. Its plan, and the rounding of queries, are not timed."""
    from vllm import _custom_ops as ops
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    dtype, batch = torch.float8_e4m3fn if kind == "fp8" else torch.bfloat16, step.batch
    one, queries = torch.ones((), device="cuda"), step.queries.to(dtype)
    scales = dict.fromkeys(
        ("q_descale", "k_descale", "v_descale"), one.expand(step.users, step.heads)
    )
    shared = {"cu_seqlens_q": batch.starts, "causal": True, "num_splits": 32}
    shared |= {"max_seqlen_q": batch.longest_query, "max_seqlen_k": step.length}
    plan = get_scheduler_metadata(
        batch_size=step.users,
        num_heads_q=queries.shape[1],
        num_heads_kv=step.heads,
        headdim=step.size,
        cache_seqlens=batch.lengths,
        qkv_dtype=dtype,
        page_size=step.block,
        **shared,
    )
    shared |= {"seqused_k": batch.lengths, "block_table": batch.table, "scheduler_metadata": plan}

    def write(pages: Tensor, rows: NewRows) -> tuple[Tensor, ...]:
        sides = pages.transpose(1, 2).chunk(2, 3)
        name = "fp8" if kind == "fp8" else "auto"
        ops.reshape_and_cache_flash(rows.keys, rows.values, *sides, rows.slots, name, one, one)
        return sides

    def attend(pages: Tensor) -> None:
        sides = write(pages, step.new)
        flash_attn_varlen_func(queries, *sides, out=step.output, fa_version=3, **shared, **scales)

    pages = queries.new_empty(step.blocks, step.heads, step.block, 2 * step.size)
    write(pages, step.all)
    return [lambda layer=layer: attend(layer) for layer in step.layers(pages)]


def microseconds(step: Step, kind: str | int) -> float:
    calls = flash_attention(step, kind) if isinstance(kind, str) else ours(step, kind)
    step.output.fill_(math.nan)
    calls[0]()
    time = separated_microseconds(calls)
    if not step.error() < TOLERANCES[kind]:
        raise SystemExit(f"{kind} is wrong by {step.error():.3f}")
    return time


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--loads", nargs="+", default=["1x128", "1x32768", "64x4096", "256x1024"])
    parser.add_argument("--heads", nargs=3, type=int, default=[32, 8, 128], help="query, KV, size")
    parser.add_argument("--queries", type=int, default=1, help="for each user, as in a verify step")
    parser.add_argument("--block-size", type=int, default=16)
    parser.add_argument("--peers", nargs="*", default=["bf16", "fp8"])
    args = parser.parse_args()
    kinds = [*args.peers, 4, 3, 2]
    print(f"{torch.cuda.get_device_name()}, microseconds a layer, and the best peer's over ours")
    print(f"{'':10}", *(f"{kind:>13}" for kind in kinds))
    for load in args.loads:
        users, length = map(int, load.split("x"))
        step = Step(users, length, args.queries, args.heads, args.block_size)
        times = [microseconds(step, kind) for kind in kinds]
        best = min(times[: len(args.peers)], default=math.nan)
        print(f"{load:10}", *(f"{time:7.1f} {best / time:4.2f}x" for time in times), flush=True)


if __name__ == "__main__":
    main()
