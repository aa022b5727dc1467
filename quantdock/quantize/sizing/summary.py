"""An allocation in a few lines for the terminal."""

import math
import re
from collections import defaultdict
from itertools import groupby

from quantdock.checkpoint.config.names import TOKEN_ROWS
from quantdock.memory import size_text
from quantdock.quantize.sizing.allocation import Allocation, Matrix


def allocation_lines(allocation: Allocation, file_bytes: int, estimate: float | None) -> list[str]:
    """A line for each kind of unit, which says the blocks that get each width."""
    packed = allocation.packed()
    counts = [math.prod(matrix.shape) for matrix in packed] or [1]
    bits = sum(n * s.bits for n, s in zip(counts, packed.values(), strict=False)) / sum(counts)
    title = f"Plan: {size_text(file_bytes)}, with {bits:.2f} bits for each code on average"
    units: dict[object, list[Matrix]] = defaultdict(list)
    for matrix in allocation.matrices:
        units[matrix.unit, matrix.choices].append(matrix)
    shows_groups = allocation.recipe.chooses_groups or allocation.recipe.target
    kinds: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for unit in units.values():
        first, setting = unit[0], unit[0].choices[0]
        name, *rest = dict.fromkeys(without_numbers(each.name) for each in unit)
        kind = ", ".join([name.removesuffix(TOKEN_ROWS), *(n.rpartition(".")[2] for n in rest)])
        kind += " and the head" * (first.path == allocation.tied)
        width = f"{setting.bits} bits" if setting else "dense"
        width += f"/{setting.group_size}" if setting and shows_groups else ""
        kinds[kind][width] += map(int, re.findall(r"\.(\d+)\.", first.name)[:1])
    lines = [title + ("" if estimate is None else f", and a measured cost of {estimate:.4f} in KL")]
    for kind, widths in kinds.items():
        shares = [f"{width} in {_ranges(blocks)}" for width, blocks in sorted(widths.items())]
        lines.append(f"  {kind}: {'; '.join(shares if len(widths) > 1 else widths)}")
    return lines


def without_numbers(name: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def _ranges(numbers: list[int]) -> str:
    places = enumerate(sorted(set(numbers)))
    runs = [[n for _, n in run] for _, run in groupby(places, lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
