"""Kernels' speeds as bars."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from quantdock.bench.kernels import OURS

_OUR_COLOUR, _COLOURS = "#d1495b", ("#30638e", "#00798c", "#8d96a3", "#edae49")

Times = Mapping[int, float]  # by tokens


def draw(
    times: Mapping[tuple[str, int], Times], dense: tuple[str, Times], title: str, output: Path
) -> None:
    """``times`` is by kernel and width. There is a panel for each batch that ``dense`` has."""
    peers = dict.fromkeys(kernel for kernel, _ in times if kernel != OURS)
    colours = {OURS: _OUR_COLOUR} | dict(zip(peers, _COLOURS, strict=False))
    widths, batches = sorted({bits for _, bits in times}, reverse=True), dense[1]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "quantdock", "font.size": 9}):
        figure = Figure(figsize=(10, 3.2), layout="constrained")
        panels = figure.subplots(1, len(batches), sharey=True, squeeze=False)[0]
        for panel, tokens in zip(panels, batches, strict=True):
            for place, bits in enumerate(widths):
                kernels = [kernel for kernel in colours if (kernel, bits) in times]
                for i, kernel in enumerate(kernels):
                    bar = panel.bar(
                        place + 0.19 * (i - (len(kernels) - 1) / 2),
                        batches[tokens] / times[kernel, bits][tokens],
                        0.18,
                        color=colours[kernel],
                        label=kernel if place == 0 else None,
                    )
                    panel.bar_label(bar, fmt="%.1f", fontsize=7)
            panel.set_xticks(range(len(widths)), [f"{bits}-bit" for bits in widths])
            panel.set_title(f"{tokens} tokens" if tokens > 1 else "1 token")
            panel.spines[["top", "right"]].set_visible(False)
        panels[0].set_ylabel(f"speed, where {dense[0]} is 1")
        panels[-1].legend(frameon=False, ncols=2 if len(widths) > 1 else 1)
        figure.suptitle(title, parse_math=False)
        figure.savefig(output, metadata={"Date": None} if output.suffix == ".svg" else None)
