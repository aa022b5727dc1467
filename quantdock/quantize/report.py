"""What a run says about its plan and its result on the terminal."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

from quantdock.checkpoint.config.names import TOKEN_ROWS
from quantdock.checkpoint.read.overview import size_text
from quantdock.modeling.evaluation import Quality
from quantdock.quantize.model.lazy import StreamedModel
from quantdock.quantize.model.survey import Survey
from quantdock.quantize.sizing.schemes import Allocation, Matrix

_LAYOUTS = {"gptq": "GPTQ (v1 zero points)", "gptq_v2": "GPTQ (v2 zero points)", "awq": "AWQ GEMM"}
_KINDS_SHOWN = 8


@dataclass(frozen=True)
class Report:
    target: str
    source_bytes: int
    size_bytes: int
    bits_per_weight: float  # of the quantized layers, with everything that they store
    by_text: dict[str, Quality]  # on the held-out windows
    output_errors: dict[str, float]  # in their place, for a model that predicts no next token
    dense_layers: list[str]  # in the blocks, whatever the recipe says
    unscaled_layers: list[str]  # for which no fold was proven
    stock_refusals: dict[str, str | None]
    left_out: list[str]
    rotor_version: int
    damage: str | None  # why the model counts as destroyed

    @property
    def kl_divergence(self) -> float | None:
        """On all the held-out windows."""
        tokens = sum(each.tokens for each in self.by_text.values())
        total = sum((each.kl_divergence or 0) * each.tokens for each in self.by_text.values())
        return total / tokens if tokens else None

    def lines(self) -> list[str]:
        layout = _LAYOUTS.get(self.target, f"RotorQuant version {self.rotor_version}")
        lines = [
            f"Format: {layout}",
            f"Size: {size_text(self.source_bytes)} before, {size_text(self.size_bytes)} after, "
            f"{self.bits_per_weight:.2f} bits per weight in the quantized layers",
        ]
        lines += [
            f"KL divergence from the original: {quality.kl_divergence:.4f} on "
            f"{quality.tokens:,} held-out tokens of {text} (perplexity "
            f"{quality.baseline_perplexity:.2f} before, {quality.perplexity:.2f} after)"
            for text, quality in self.by_text.items()
        ]
        lines += [
            f"Its output differs from the original's by {error:.1%} on held-out windows of {text}"
            for text, error in self.output_errors.items()
        ]
        if not (self.by_text or self.output_errors):
            lines.append("Its quality was not measured, as no text was held out")
        if self.damage:
            lines.append(self.damage)
        if self.dense_layers:
            reason = "being routers, tiny, or unused on text"
            lines.append(f"Left dense, {reason}: {_kinds(self.dense_layers)}")
        if self.unscaled_layers:
            reason = "as no fold of them kept the block's output"
            lines.append(f"Channel scales were left out, {reason}: {_kinds(self.unscaled_layers)}")
        return lines + [
            f"Loads in {engine}: "
            + (f"with quantdock only, as {reason}" if reason else "with or without quantdock")
            for engine, reason in self.stock_refusals.items()
        ]


def plan_lines(allocation: Allocation, file_bytes: int, estimate: float | None) -> list[str]:
    """A line for each kind of unit, which says the blocks that get each width."""
    packed = allocation.packed()
    counts = [math.prod(matrix.shape) for matrix in packed] or [1]
    bits = sum(n * s.bits for n, s in zip(counts, packed.values(), strict=False)) / sum(counts)
    title = f"Plan: {size_text(file_bytes)}, with {bits:.2f} bits for each code on average"
    units: dict[object, list[Matrix]] = defaultdict(list)
    for matrix in allocation.matrices:
        units[matrix.unit, matrix.choices].append(matrix)
    kinds: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for unit in units.values():
        first, setting = unit[0], unit[0].choices[0]
        name, *rest = dict.fromkeys(_without_numbers(each.name) for each in unit)
        kind = ", ".join([name.removesuffix(TOKEN_ROWS), *(n.rpartition(".")[2] for n in rest)])
        kind += " and the head" * (first.path == allocation.tied)
        width = f"{setting.bits} bits" if setting else "dense"
        width += f"/{setting.group_size}" if setting and allocation.recipe.plans_groups else ""
        kinds[kind][width] += map(int, re.findall(r"\.(\d+)\.", first.name)[:1])
    lines = [title + ("" if estimate is None else f", and a measured cost of {estimate:.4f} in KL")]
    for kind, widths in kinds.items():
        shares = [f"{width} in {_ranges(blocks)}" for width, blocks in sorted(widths.items())]
        lines.append(f"  {kind}: {'; '.join(shares if len(widths) > 1 else widths)}")
    return lines


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def _ranges(numbers: list[int]) -> str:
    places = enumerate(sorted(set(numbers)))
    runs = [[n for _, n in run] for _, run in groupby(places, lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _kinds(layers: list[str]) -> str:
    kinds = list(dict.fromkeys(map(_without_numbers, layers)))
    more = f" and {len(kinds) - _KINDS_SHOWN} more kinds" * (len(kinds) > _KINDS_SHOWN)
    return ", ".join(kinds[:_KINDS_SHOWN]) + more


def dense_parts(model: StreamedModel, survey: Survey, plan: Allocation) -> list[str]:
    """A tower is named by its blocks, and not layer by layer."""
    idle = {s.layer for n, s in model.sources.items() if model.block_of(n) not in survey.blocks}
    return [re.sub(r"(\.\d+)\..*", r"\1", name) if name in idle else name for name in plan.unpacked]


def unscaled_layers(survey: Survey, plan: Allocation) -> list[str]:
    unfolded = {path for path, stage in survey.stages().items() if stage.fold is None}
    return [m.name for m in plan.packed() if m.path in unfolded and plan.recipe.folds_scales]
