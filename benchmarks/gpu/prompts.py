"""``cuda-8bit`` beside ``cuda`` and cuBLAS on long prompts, and what it does to a real model.

    python -m benchmarks.gpu.prompts [--model FOLDER --text FILE]

A time is in microseconds, summed over the four layers of a Qwen3-14B block at 4 bits in groups of
128, with a small kernel between launches. Ours include rounding the inputs; FP8 cuBLAS's do not.
The contenders take turns, because these products drive the card to its power limit.
"""

import argparse
import os
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu.timing import past_the_cache, relative_error, separated_microseconds
from quantdock.kernels import KERNEL_VARIABLE, kernel_named
from quantdock.modeling import evaluation, load_model
from quantdock.weight import Weight
from quantdock.weight.synthetic import random_weight

SHAPES = (7168, 5120), (5120, 5120), (34816, 5120), (5120, 17408)
KERNELS, TOKENS, ROUNDS = ("cuda", "cuda-8bit"), (512, 2048, 8192), 3

Calls = list[Callable[[], torch.Tensor]]


def contenders(weight: Weight, x: torch.Tensor) -> dict[str, Calls]:
    found: dict[str, Calls] = {}
    for kernel in map(kernel_named, KERNELS):
        copies = past_the_cache(kernel.pack(weight, x.dtype))[:4]
        found[kernel.name] = [partial(kernel.multiply, x, c, weight.layout, None) for c in copies]
    dense, one = weight.dequantize(x.dtype), x.new_ones((), dtype=torch.float32)
    found["cuBLAS fp16"] = [partial(torch.mm, x, dense.clone().T) for _ in range(4)]
    narrow = [each.to(torch.float8_e4m3fn) for each in (x, *[dense * 64] * 4)]
    scaled = partial(torch._scaled_mm, narrow[0], scale_a=one, scale_b=one / 64, out_dtype=x.dtype)
    found["cuBLAS FP8"] = [partial(scaled, each.T) for each in narrow[1:]]
    return found


def time_kernels() -> None:
    times: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    errors: dict[str, float] = defaultdict(float)
    for shape in SHAPES:
        weight = random_weight(*shape, symmetric=True, device="cuda")
        for tokens in TOKENS:
            x = torch.randn(tokens, shape[1], device="cuda").half()
            entered, expected = contenders(weight, x), x[:256].float() @ weight.dequantize().T
            rounds = [list(map(separated_microseconds, entered.values())) for _ in range(ROUNDS)]
            for (name, calls), own in zip(entered.items(), zip(*rounds, strict=True), strict=True):
                times[name][tokens] += statistics.median(own)
                errors[name] = max(errors[name], relative_error(calls[0]()[:256], expected))
    print(f"{torch.cuda.get_device_name():24}", *(f"{n:8}" for n in TOKENS), "   error")
    for name, own in times.items():
        print(f"{name:24}", *(f"{own[n]:8.0f}" for n in TOKENS), f"{errors[name]:8.1e}")


def score(folder: Path, text: Path) -> None:
    tokenizer = evaluation.load_tokenizer(folder)
    windows, models = evaluation.text_windows(tokenizer, text.read_text(), 512, 32, text), []
    for kernel in KERNELS[::-1]:
        os.environ[KERNEL_VARIABLE] = kernel
        models.append(evaluation.logits_of(load_model(folder, dtype="float16", device_map="cuda")))
    quality = evaluation.measure(windows, *models)
    print(
        f"Perplexity {quality.baseline_perplexity:.3f} on cuda and {quality.perplexity:.3f} on "
        f"cuda-8bit, with a KL divergence of {quality.kl_divergence:.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--model", type=Path, help="a packed one, to score on --text")
    parser.add_argument("--text", type=Path)
    args = parser.parse_args()
    time_kernels()
    if args.model:
        score(args.model, args.text)


if __name__ == "__main__":
    main()
