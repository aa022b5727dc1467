"""Draw docs/gpu.svg from ``benchmarks.gpu.kernels --json FILE``.

python -m benchmarks.plot_kernels FILE docs/gpu.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.gpu.kernels import DECODE, OURS, WIDTHS, totals

COLOURS = {
    OURS: "#d1495b",
    "Humming": "#30638e",
    "Marlin": "#00798c",
    "Machete": "#8d96a3",
    "Exllama": "#edae49",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("measurements", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    results = json.loads(args.measurements.read_text())
    sums = totals(results["8b"], "back to back")
    dense = sums["cuBLAS", 16, ""]

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "quantdock", "font.size": 9})
    figure, panels = plt.subplots(
        1, len(DECODE), figsize=(10, 3.2), sharey=True, layout="constrained"
    )
    for panel, tokens in zip(panels, DECODE, strict=True):
        for place, bits in enumerate(WIDTHS):
            kernels = [kernel for kernel in COLOURS if (kernel, bits, "") in sums]
            for i, kernel in enumerate(kernels):
                bar = panel.bar(
                    place + 0.19 * (i - (len(kernels) - 1) / 2),
                    dense[tokens] / sums[kernel, bits, ""][tokens],
                    0.18,
                    color=COLOURS[kernel],
                    label=kernel if place == 0 else None,
                )
                panel.bar_label(bar, fmt="%.1f", fontsize=7)
        panel.set_xticks(range(len(WIDTHS)), [f"{bits}-bit" for bits in WIDTHS])
        panel.set_title(f"{tokens} token{'s' * (tokens > 1)}")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("speed, where cuBLAS fp16 is 1")
    panels[-1].legend(frameon=False, ncols=2)
    figure.suptitle(f"Llama-3-8B's four layer shapes, {results['card']}")
    figure.savefig(args.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
