"""Trellis codes beside plain integers and cuBLAS, on Llama-3-8B's layer shapes. Needs vLLM.

    python -m benchmarks.gpu.trellis [--exllama]

Times are as in kernels.py, with every rotation included. `--exllama` adds ExLlamaV3's own
kernel, which GPTQModel builds with nvcc.
"""

import argparse
from itertools import product

import torch

from benchmarks.gpu.kernels import (
    DECODE,
    MODELS,
    OURS,
    WIDTHS,
    Contender,
    compile_in_parallel,
    measure,
    report,
    totals,
)
from quantdock.weight import EXL3_MCG, EXL3_MUL1, TRELLIS

SHAPES, LONG = MODELS["8b"], 2048
CODES = {"trellis": TRELLIS, "EXL3 mul1": EXL3_MUL1, "EXL3 mcg": EXL3_MCG}


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--exllama", action="store_true")
    exllama = parser.parse_args().exllama
    ours = [Contender(OURS, b, name, trellis=code) for name, code in CODES.items() for b in WIDTHS]
    ours += [Contender(OURS, 4, f"{n} bf16", torch.bfloat16, trellis=c) for n, c in CODES.items()]
    peers = [Contender("cuBLAS", 16), *(Contender("Humming", bits) for bits in WIDTHS)]
    peers += [Contender(OURS, bits) for bits in WIDTHS]
    peers += [Contender(OURS, bits, "RotorQuant", rotation="butterfly") for bits in WIDTHS]
    print(torch.cuda.get_device_name())
    compile_in_parallel(peers + ours, SHAPES)
    rows = []
    for batches, contender in product((DECODE, (LONG,)), peers + ours):
        rows += [row for shape in SHAPES for row in measure(contender, shape, batches)]
    try:  # for long prompts it expands the weights for cuBLAS
        for bits, shape in product(WIDTHS * exllama, SHAPES):
            rows += measure(Contender("ExLlamaV3", bits, "mul1", trellis=EXL3_MUL1), shape, DECODE)
    except Exception as error:
        print(f"ExLlamaV3 failed: {error!r}")
    for mode in "back to back", "separated":
        report(rows, mode)
        sums = totals(rows, mode)
        print(f"Speed over Humming's, and at {LONG} tokens over cuBLAS's")
        for each in ours:
            peer = sums["Humming", each.bits, ""] | {LONG: sums["cuBLAS", 16, ""].get(LONG)}
            times = sums[OURS, each.bits, each.variant]
            ratios = "".join(f"{peer[m] / time:7.2f}x" for m, time in times.items())
            print(f"{each.bits}-bit {each.variant:<22}{ratios}")


if __name__ == "__main__":
    main()
