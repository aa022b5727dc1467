"""The CPU kernel beside llama.cpp's, on the same blocks of each of GGUF's types.

    python -m benchmarks.cpu.gguf_types --llama-cpp BUILD/bin

They take turns as in ``benchmarks.cpu.kernels``, on a 4096 x 4096 layer. Times are medians.
"""

import argparse
import statistics
from functools import partial
from itertools import cycle
from pathlib import Path

import torch

from benchmarks.cpu.kernels import ours
from benchmarks.peers.ggml import Ggml
from quantdock.bench.cpu_timing import CHECKED_OUTPUTS, ROUNDS, Contender, take_turn
from quantdock.kernels.cpu.library import library
from quantdock.weight.blocks import TYPES, from_blocks

SHAPE = 4096, 4096


def compare(kind: str, ggml: Ggml, arguments: argparse.Namespace) -> list[str]:
    blocks = ggml.quantize(kind, torch.randn(CHECKED_OUTPUTS, SHAPE[1]))
    rows = from_blocks(kind, blocks).dequantize()
    blocks = blocks.repeat(SHAPE[0] // CHECKED_OUTPUTS, 1)
    copies = range(-(-arguments.megabytes * 2**20 // blocks.nbytes))
    makers = (
        partial(ours, from_blocks(kind, blocks), "cpu"),
        partial(ggml.layer, kind, blocks, *SHAPE),
    )
    both = [Contender(cycle([make() for _ in copies]), blocks.nbytes, rows) for make in makers]
    cells = []
    for tokens in arguments.tokens:
        x = torch.randn(tokens, SHAPE[1])
        if max(take_turn(each, x) for _ in range(ROUNDS) for each in both) > 0.02:
            raise SystemExit(f"a contender's results are wrong for {kind}")
        own, theirs = (statistics.median(each.seconds[tokens]) * 1e3 for each in both)
        cells.append(f"{own:8.2f} {theirs:8.2f} {theirs / own:6.2f}x")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a folder with its libraries")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 128])
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--megabytes", type=int, default=96, help="weights to cycle through")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    ggml = Ggml(arguments.llama_cpp, arguments.threads)
    print(f"{library().isa}, {arguments.threads} threads: our ms, llama.cpp's, and their ratio")
    print(f"{'tokens':8}", *(f"{tokens:25}" for tokens in arguments.tokens))
    for kind in arguments.types:
        print(f"{kind:8}", *compare(kind, ggml, arguments), flush=True)


if __name__ == "__main__":
    main()
