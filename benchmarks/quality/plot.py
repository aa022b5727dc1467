"""Draws the table of peers in docs/quality.md, which methods.py's runs fill.

python -m benchmarks.quality.plot
"""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import NullFormatter, ScalarFormatter

DOCS = Path(__file__).parents[2] / "docs"


def main() -> None:
    section = (DOCS / "quality.md").read_text().partition("## Rounding alone")[2]
    table = section.partition("|---")[2].partition("\n\n")[0]
    figure, axes = plt.subplots(figsize=(8, 4.8), layout="constrained")
    axes.set_prop_cycle(color=[*plt.color_sequences["tab10"], "black", "gold"])
    for row in table.replace("*", "").replace("`", "").splitlines()[1:]:
        name, sizes, _, divergences = (cell.strip() for cell in row.split("|")[1:5])
        points = [
            (float(size), float(divergence))
            for size, divergence in zip(sizes.split("/"), divergences.split("/"), strict=True)
            if divergence.strip() != "-"
        ]
        axes.plot(*zip(*points, strict=True), "o-", label=name, markersize=4)
    axes.set(xlabel="Bits a weight", ylabel="KL from the dense model", yscale="log")
    axes.set(ylim=(0.025, 2), yticks=[0.03, 0.05, 0.1, 0.2, 0.5, 1, 2])
    axes.yaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    figure.legend(loc="outside right upper", fontsize="small")
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "quality"}):
        figure.savefig(DOCS / "quality.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
