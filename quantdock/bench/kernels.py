"""Our kernel beside the stock ones, on given shapes, with every result checked."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import entry_points
from itertools import cycle, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantdock.bench import cpu_timing, gpu_timing
from quantdock.bench.isolation import Isolated
from quantdock.errors import QuantdockError, first_line
from quantdock.kernels import choose_kernel
from quantdock.weight import Weight
from quantdock.weight.sharding import select_outputs
from quantdock.weight.synthetic import random_weight

OURS = "quantdock"
DECODE, PREFILL = (1, 16, 64), (256, 2048)
CPU_BATCHES = (1, 16, 256)
TOLERANCE = 0.02  # of the relative error; rounding the inputs to 8 bits costs a third of it
_CPU_CACHE_BYTES = 192 << 20
_PATIENCE = 120  # seconds for a contender to compile

Run = Callable[[Tensor, Sequence[Tensor]], Tensor]
Prepare = Callable[[Weight, torch.dtype], tuple[Run, list[Tensor]]]
Row = dict[str, Any]
Shapes = Mapping[tuple[int, int], int]  # how many layers have these outputs and inputs


class Timing(NamedTuple):
    bits: int
    milliseconds: dict[int, float]  # by tokens, for all the layers
    error: float  # the largest


def on_kernel(kernel: Any, weight: Weight, dtype: torch.dtype) -> tuple[Run, list[Tensor]]:
    layout = weight.layout
    return lambda x, tensors: kernel.multiply(x, tensors, layout, None), kernel.pack(weight, dtype)


def ours(weight: Weight, dtype: torch.dtype) -> tuple[Run, list[Tensor]]:
    return on_kernel(choose_kernel(weight.layout, weight.codes.device, dtype), weight, dtype)


def dense(weight: Weight, dtype: torch.dtype) -> tuple[Run, list[Tensor]]:
    return lambda x, tensors: x @ tensors[0].T, [weight.dequantize(dtype)]


def torch_int4(weight: Weight, dtype: torch.dtype) -> tuple[Run, list[Tensor]]:
    """On a CPU. It is fast only in bfloat16, and decodes to ``(code - 8) * scale + offset``."""
    if weight.bits != 4 or weight.zeros is None:
        raise ValueError("it takes only 4 bits")
    codes = torch.ops.aten._convert_weight_to_int4pack_for_cpu(weight.codes.int(), 1)
    groups = torch.stack([weight.scales.T, ((8 - weight.zeros) * weight.scales).T], -1).bfloat16()
    multiply, size = torch.ops.aten._weight_int4pack_mm_for_cpu, weight.group_size
    return lambda x, packed: multiply(x.bfloat16(), packed[0], size, packed[1]), [codes, groups]


def gpu_contenders() -> dict[str, Prepare]:
    """An engine's adapter supplies the engine's own."""
    peers = {peer.name: peer.load() for peer in entry_points(group="quantdock.peers")}
    return {"cuBLAS": dense, OURS: ours} | peers


def measure_on_gpu(
    prepare: Prepare, weight: Weight, dtype: torch.dtype, batches: Sequence[int]
) -> list[Row]:
    """Microseconds. "Separated" has a small kernel between launches, as a model's norms are."""
    run, tensors = prepare(weight, dtype)
    matrix, copies = weight.dequantize(), gpu_timing.past_the_cache(tensors)
    rows = []
    for tokens in batches:
        x = torch.randn(tokens, weight.in_features, dtype=dtype, device="cuda")
        calls = [partial(run, x, copy) for copy in copies]
        result = calls[0]()
        row = {
            "tokens": tokens,
            "error": gpu_timing.relative_error(result, x.float() @ matrix.T),
            "repeats": torch.equal(result, calls[-1]()),
            "bytes": sum(tensor.nbytes for tensor in tensors),
            "back to back": gpu_timing.graph_microseconds(calls),
        }
        if tokens in DECODE:
            row["separated"] = gpu_timing.separated_microseconds(calls)
        rows.append(row)
    return rows


def compile_on_gpu(prepare: Prepare, weight: Weight, dtype: torch.dtype) -> None:
    """Humming, Marlin and we all compile on first use, and keep the result on disk."""
    run, tensors = prepare(weight, dtype)
    for tokens in DECODE + PREFILL:
        run(torch.ones(tokens, weight.in_features, dtype=dtype, device="cuda"), tensors)
    torch.cuda.synchronize()


def compare(shapes: Shapes, bits: int, on_gpu: bool) -> dict[str, Timing | str]:
    """For each contender, the dense one first, its times or why it does not run here."""
    return (_compare_on_gpu if on_gpu else _compare_on_cpu)(shapes, bits)


def _weight(shape: tuple[int, int], bits: int, device: str) -> Weight:
    return random_weight(*shape, bits, max(32, math.gcd(128, shape[1])), device=device)


def _compare_on_gpu(shapes: Shapes, bits: int) -> dict[str, Timing | str]:
    """They compile side by side, and are timed in turn."""
    found: dict[str, Timing | str] = {}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(Isolated()) for name in gpu_contenders()}
        for name, worker in workers.items():
            worker.begin(_compile, name, shapes, bits)
        for name, worker in workers.items():
            try:
                found[name] = worker.result(_PATIENCE)
            except QuantdockError as error:
                found[name] = str(error)
                worker.stop()
        for name in [name for name, failure in found.items() if not failure]:
            with workers[name] as worker:
                worker.begin(_time, name, shapes, bits)
                try:
                    found[name] = worker.result(_PATIENCE)
                except QuantdockError as error:
                    found[name] = str(error)
    return found


def _compile(name: str, shapes: Shapes, bits: int) -> None:
    for shape in shapes:
        with suppress(torch.OutOfMemoryError):  # it will have more room when it is timed
            compile_on_gpu(gpu_contenders()[name], _weight(shape, bits, "cuda"), torch.float16)
        torch.cuda.empty_cache()


def _time(name: str, shapes: Shapes, bits: int) -> Timing:
    prepare, times, error = gpu_contenders()[name], dict.fromkeys(DECODE + PREFILL, 0.0), 0.0
    # Large products drive the card to its power limit, which would slow the next small one.
    for batches, (shape, count) in product((DECODE, PREFILL), shapes.items()):
        for row in measure_on_gpu(prepare, _weight(shape, bits, "cuda"), torch.float16, batches):
            mode = "separated" if batches is DECODE else "back to back"
            times[row["tokens"]] += count * row[mode] / 1e3
            error = max(error, row["error"])
    return Timing(16 if prepare is dense else bits, times, error)


def _compare_on_cpu(shapes: Shapes, bits: int) -> dict[str, Timing | str]:
    preparers = {"torch float32": dense, OURS: ours, "torch int4": torch_int4}
    times = {name: dict.fromkeys(CPU_BATCHES, 0.0) for name in preparers}
    errors, failures = dict.fromkeys(preparers, 0.0), {}
    for shape, count in shapes.items():
        weight, entered = _weight(shape, bits, "cpu"), {}
        for name in [name for name in preparers if name not in failures]:
            try:
                entered[name] = _cpu_contender(preparers[name], weight)
            except (RuntimeError, ValueError) as error:
                failures[name] = first_line(error)
        for name, found in cpu_timing.take_turns(entered, shape[1], CPU_BATCHES).items():
            errors[name] = max(errors[name], found)
            for tokens, samples in entered[name].seconds.items():
                times[name][tokens] += count * statistics.median(samples) * 1e3
    return {
        name: failures.get(name) or Timing(32 if make is dense else bits, times[name], errors[name])
        for name, make in preparers.items()
    }


def _cpu_contender(prepare: Prepare, weight: Weight) -> cpu_timing.Contender:
    run, tensors = prepare(weight, torch.float32)
    run(torch.ones(1, weight.in_features), tensors)
    size = sum(tensor.nbytes for tensor in tensors)
    copies = [tensors] + [[t.clone() for t in tensors] for _ in range(_CPU_CACHE_BYTES // size)]
    rows = torch.arange(min(cpu_timing.CHECKED_OUTPUTS, weight.out_features))
    layers = (partial(lambda copy, x: run(x, copy), copy) for copy in copies)
    return cpu_timing.Contender(cycle(layers), size, select_outputs(weight, rows).dequantize())
