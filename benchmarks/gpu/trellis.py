"""Trellis codes beside plain integers and cuBLAS, on Llama-3-8B's layer shapes. Needs vLLM.

    python -m benchmarks.gpu.trellis [--exllama | --half-bits]

Times are as in kernels.py, with every rotation included. `--exllama` adds ExLlamaV3's own
kernel, which GPTQModel builds with nvcc. `--half-bits` times only EXL3's half-bit widths, each
beside the next whole one.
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
from quantdock.weight import EXL3_AND_A_HALF, EXL3_MCG, EXL3_MUL1, TRELLIS

SHAPES, LONG = MODELS["8b"], 2048
CODES = {"trellis": TRELLIS, "EXL3 mul1": EXL3_MUL1, "EXL3 mcg": EXL3_MCG}


def half_bits() -> None:
    pairs = [
        (
            Contender(OURS, bits, "and a half", trellis=EXL3_AND_A_HALF),
            Contender(OURS, bits + 1, "EXL3 mul1", trellis=EXL3_MUL1),
        )
        for bits in (3, 2, 1)
    ]
    ours = [each for pair in pairs for each in pair]
    compile_in_parallel(ours, SHAPES)
    cases = product((DECODE, (LONG,)), SHAPES, ours)
    rows = [row for batches, shape, each in cases for row in measure(each, shape, batches)]
    for mode in "back to back", "separated":
        report(rows, mode)
        sums = totals(rows, mode)
        for pair in pairs:
            half, whole = (sums[OURS, each.bits, each.variant] for each in pair)
            ratios = "".join(f"{time / whole[m]:7.2f}x" for m, time in half.items())
            print(f"{f'time of {pair[0].bits}.5 bits over {pair[1].bits}':<28}{ratios}")
    if max(row["error"] for row in rows) > 2e-3:
        raise SystemExit("a contender's results are wrong")


def whole_bits(exllama: bool) -> None:
    ours = [Contender(OURS, b, name, trellis=code) for name, code in CODES.items() for b in WIDTHS]
    ours += [Contender(OURS, 4, f"{n} bf16", torch.bfloat16, trellis=c) for n, c in CODES.items()]
    peers = [Contender("cuBLAS", 16), *(Contender("Humming", bits) for bits in WIDTHS)]
    peers += [Contender(OURS, bits) for bits in WIDTHS]
    peers += [Contender(OURS, bits, "RotorQuant", rotation="butterfly") for bits in WIDTHS]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--exllama", action="store_true")
    parser.add_argument("--half-bits", action="store_true")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name())
    if arguments.half_bits:
        half_bits()
    else:
        whole_bits(arguments.exllama)


if __name__ == "__main__":
    main()
