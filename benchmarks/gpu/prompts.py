"""Large batches: ``cuda-8bit`` and ``cuda`` beside vLLM's FP8 kernels. Needs vLLM.

    python -m benchmarks.gpu.prompts [--model qwen3-14b ...] [--tokens 128 256 ...]

A time is in microseconds, summed over a block's four layers in bf16, with a small kernel between
launches and the rounding of inputs counted on both sides. Packed weights have 4 bits in groups of
128. The contenders take turns, because these products drive the card to its power limit.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.peers import vllm_fp8
from quantdock.bench.gpu_timing import past_the_cache, relative_error, separated_microseconds
from quantdock.kernels.base import Kernel
from quantdock.kernels.cuda import EIGHT_BIT, KERNEL
from quantdock.weight import Weight
from quantdock.weight.synthetic import random_weight, with_trellis

MODELS = {
    "qwen3-14b": [(7168, 5120), (5120, 5120), (34816, 5120), (5120, 17408)],
    "yi-34b": [(9216, 7168), (7168, 7168), (40960, 7168), (7168, 20480)],  # no rule was tuned on it
}
TOKENS, ROUNDS, DTYPE = (128, 256, 512, 2048, 8192), 3, torch.bfloat16
PEERS = {"FP8, CUTLASS": vllm_fp8.cutlass, "FP8, cuBLAS": vllm_fp8.cublas}
CHECKED = 64  # tokens

Contender = tuple[Callable[[Tensor, Sequence[Tensor]], Tensor], list[list[Tensor]], Tensor]


def ours(kernel: Kernel, weight: Weight) -> Contender:
    run = partial(kernel.multiply, layout=weight.layout, bias=None)
    return run, past_the_cache(kernel.pack(weight, DTYPE)), weight.dequantize()


def contenders(shape: tuple[int, int]) -> dict[str, Contender]:
    plain = random_weight(*shape, symmetric=True, device="cuda")
    rotated = random_weight(*shape, rotation="butterfly", device="cuda")
    found = {
        "cuda-8bit": ours(EIGHT_BIT, plain),
        "cuda-8bit, RotorQuant": ours(EIGHT_BIT, rotated),
        "cuda-8bit, trellis": ours(EIGHT_BIT, with_trellis(rotated)),
        "cuda": ours(KERNEL, plain),
    }
    for name, prepare in PEERS.items():
        run, tensors = prepare(dense := found["cuda"][2])
        found[name] = run, past_the_cache(tensors), dense
    return found


def compare(model: str, batches: Sequence[int]) -> None:
    times: dict[str, Tensor] = defaultdict(lambda: torch.zeros(len(batches)))
    errors: dict[str, float] = defaultdict(float)
    for shape in MODELS[model]:
        entered = contenders(shape)
        for column, tokens in enumerate(batches):
            x, rounds = torch.randn(tokens, shape[1], device="cuda").to(DTYPE), defaultdict(list)
            for name, (run, copies, _) in [*entered.items()] * ROUNDS:
                calls = [partial(run, x, copy) for copy in copies[: 3 if tokens > 512 else None]]
                rounds[name].append(separated_microseconds(calls))
            for name, (run, copies, dense) in entered.items():
                times[name][column] += statistics.median(rounds[name])
                error = relative_error(run(x, copies[0])[-CHECKED:], x[-CHECKED:].float() @ dense.T)
                errors[name] = max(errors[name], error)
    best = torch.stack([times[name] for name in PEERS]).amin(0)
    print(f"\n{model:22}", *(f"{n:13}" for n in batches), "   error")
    for name, own in times.items():
        cells = (f"{time:6.0f} ({peer / time:4.2f})" for time, peer in zip(own, best, strict=True))
        print(f"{name:22}", *cells, f"{errors[name]:8.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    args = parser.parse_args()
    print(torch.cuda.get_device_name(), "- in brackets, the speed against the best FP8")
    for model in args.model:
        compare(model, args.tokens)


if __name__ == "__main__":
    main()
