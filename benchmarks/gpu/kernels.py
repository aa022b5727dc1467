"""Our GPU kernel beside cuBLAS, Marlin, Machete, Humming and Exllama. Needs vLLM.

    python -m benchmarks.gpu.kernels [--model 8b 70b-tp8 ...] [--json FILE]

A time is in microseconds, summed over a block's four layers, with group 128, zero points and fp16
unless the name says otherwise. Every result is checked against a float32 product. "Back to back"
launches only the kernel under test. "Separated" puts a small ordinary kernel between launches, as
a model's norms do, and takes that kernel's own time off: launches cannot overlap each other there.
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantdock.bench.kernels import (
    DECODE,
    OURS,
    PREFILL,
    Prepare,
    Row,
    Run,
    compile_on_gpu,
    gpu_contenders,
    measure_on_gpu,
)
from quantdock.weight import EXL3_AND_A_HALF, EXL3_HASHES, EXL3_MUL1, TRELLIS, Weight
from quantdock.weight.rotation import RotationKind
from quantdock.weight.synthetic import random_exl3_weight, random_weight, with_trellis

MODELS = {  # (outputs, inputs) of qkv, o, gate and up, down
    "8b": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "70b-tp8": [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)],
    # The launch rules were not tuned on these.
    "qwen2.5-7b": [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)],
    "gemma-2-2b": [(4096, 2304), (2304, 2048), (18432, 2304), (2304, 9216)],
}
WIDTHS = (4, 3, 2)


@dataclass(frozen=True)
class Contender:
    kernel: str
    bits: int
    variant: str = ""
    dtype: torch.dtype = torch.float16
    group_size: int = 128
    act_order: bool = False
    rotation: RotationKind | None = None
    trellis: int | None = None  # its decoding


PEERS = [
    Contender("cuBLAS", 16),
    Contender("Marlin", 4),
    Contender("Machete", 4),
    *(Contender(kernel, bits) for kernel in ("Humming", "Exllama") for bits in WIDTHS),
]
VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    "bf16": {"dtype": torch.bfloat16},
    "group 64": {"group_size": 64},
    "act-order": {"act_order": True},
    "RotorQuant": {"rotation": "butterfly"},
    "with rotors": {"rotation": "rotor"},
}


def exllama_v3(weight: Weight, dtype: torch.dtype) -> tuple[Run, list[Tensor]]:
    from gptqmodel.exllamav3.ext import exllamav3_ext

    assert weight.rotation is not None and weight.decoding == EXL3_MUL1
    streams = weight.codes.transpose(0, 1).contiguous().view(torch.int16)

    def run(x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        y, scratch = x.new_empty(len(x), weight.out_features), torch.empty_like(x)
        exllamav3_ext.BC_LinearEXL3(*tensors, weight.bits, None, False, True, scratch).run(x, y)
        return y

    return run, [streams, weight.rotation.input_scales.half(), weight.scales]


def preparer(contender: Contender) -> Prepare:
    return (gpu_contenders() | {"ExLlamaV3": exllama_v3})[contender.kernel]


def weight_for(contender: Contender, shape: tuple[int, int]) -> Weight:
    if contender.trellis in EXL3_HASHES:
        width = contender.bits + (contender.trellis == EXL3_AND_A_HALF) / 2
        return random_exl3_weight(*shape, width, contender.trellis, device="cuda")
    if contender.trellis == TRELLIS:
        plain = random_weight(*shape, contender.bits, rotation="butterfly", device="cuda")
        return with_trellis(plain)
    return random_weight(
        *shape,
        min(contender.bits, 4),
        contender.group_size,
        act_order=contender.act_order,
        rotation=contender.rotation,
        device="cuda",
    )


def fill_caches(contender: Contender, shapes: list[tuple[int, int]]) -> None:
    for shape in shapes:
        compile_on_gpu(preparer(contender), weight_for(contender, shape), contender.dtype)


def compile_in_parallel(contenders: list[Contender], shapes: list[tuple[int, int]]) -> None:
    jobs = [(c, [shape]) for c in contenders if c.kernel == "Humming" for shape in shapes]
    jobs = [(c, shapes[:1]) for c in contenders if c.kernel == "Marlin"] + jobs
    jobs += [(c, shapes) for c in contenders if c.kernel == OURS]
    workers = min(12, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for job in jobs:
            pool.submit(fill_caches, *job)  # a failure shows again when it is timed


def measure(contender: Contender, shape: tuple[int, int], batches: Sequence[int]) -> list[Row]:
    weight = weight_for(contender, shape)
    rows = measure_on_gpu(preparer(contender), weight, contender.dtype, batches)
    name = {"kernel": contender.kernel, "bits": contender.bits, "variant": contender.variant}
    return [{**name, "shape": shape, **row} for row in rows]


def totals(rows: list[Row], mode: str) -> dict[tuple[str, int, str], dict[int, float]]:
    """Microseconds by (kernel, bits, variant), then by tokens."""
    sums: dict[tuple[str, int, str], dict[int, float]] = {}
    for row in rows:
        if mode in row:
            times = sums.setdefault((row["kernel"], row["bits"], row["variant"]), {})
            times[row["tokens"]] = times.get(row["tokens"], 0) + row[mode]
    return sums


def report(rows: list[Row], mode: str) -> None:
    sums = totals(rows, mode)
    batches = sorted({tokens for times in sums.values() for tokens in times})
    print(
        f"\n{mode:<28}" + "".join(f"{tokens:>8}" for tokens in batches) + "  error   MB  same bits"
    )
    for key, times in sums.items():
        own = [row for row in rows if (row["kernel"], row["bits"], row["variant"]) == key]
        megabytes = sum(row["bytes"] for row in own if row["tokens"] == 1) / 1e6
        print(
            f"{'{} {}-bit {}'.format(*key):<28}"
            + "".join(f"{times.get(tokens, torch.nan):8.1f}" for tokens in batches)
            + f"  {max(row['error'] for row in own):.0e} {megabytes:4.0f}"
            + f"  {'yes' if all(row['repeats'] for row in own) else 'no'}"
        )
    for bits in WIDTHS:
        ours = sums.get((OURS, bits, ""))
        peers = [times for key, times in sums.items() if key[0] != OURS and key[1] == bits]
        if ours and peers:
            ratios = [min(peer.get(m, torch.inf) for peer in peers) / ours[m] for m in ours]
            print(
                f"{f'{bits}-bit against the best peer':<28}" + "".join(f"{r:7.2f}x" for r in ratios)
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--json", type=Path, help="write every measurement here")
    args = parser.parse_args()
    ours = [
        Contender(OURS, bits, name, **kind) for name, kind in VARIANTS.items() for bits in WIDTHS
    ]
    contenders = {
        model: PEERS + (ours if model == "8b" else ours[: len(WIDTHS)]) for model in args.model
    }
    results: dict[str, Any] = {"card": torch.cuda.get_device_name()}
    for model in args.model:
        compile_in_parallel(contenders[model], MODELS[model])
        rows = results[model] = []
        # Large products drive the card to its power limit, which would slow the next small one.
        for batches, contender in product((DECODE, PREFILL), contenders[model]):
            try:
                rows += [
                    row for shape in MODELS[model] for row in measure(contender, shape, batches)
                ]
            except Exception as error:
                if contender.kernel == OURS:
                    raise
                print(f"{contender.kernel} {contender.bits}-bit failed: {error!r}")
            torch.cuda.empty_cache()
        print(f"\n{model} on {results['card']}")
        report(rows, "back to back")
        report(rows, "separated")
        if args.json:
            args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
