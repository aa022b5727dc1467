"""Draw docs/gpu.svg from ``benchmarks.gpu.kernels --json FILE``.

python -m benchmarks.plot_kernels FILE docs/gpu.svg
"""

import argparse
import json
from pathlib import Path

from benchmarks.gpu.kernels import totals
from quantdock.bench.kernels import DECODE
from quantdock.bench.plot import draw


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("measurements", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    results = json.loads(args.measurements.read_text())
    sums = totals(results["8b"], "back to back")
    dense = {tokens: sums["cuBLAS", 16, ""][tokens] for tokens in DECODE}
    plain = {key[:2]: times for key, times in sums.items() if key[1] < 16 and not key[2]}
    title = f"Llama-3-8B's four layer shapes, {results['card']}"
    draw(plain, ("cuBLAS fp16", dense), title, args.output)


if __name__ == "__main__":
    main()
