"""What a run says about its result on the terminal."""

import re
from dataclasses import dataclass

from quantdock.checkpoint.read.overview import Sizes, size_text
from quantdock.modeling.evaluation import Quality
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.survey import Survey
from quantdock.quantize.sizing.allocation import Allocation
from quantdock.quantize.sizing.summary import without_numbers

_KINDS_SHOWN = 8


@dataclass(frozen=True)
class Report:
    layout: str
    source_precision: str
    source_bytes: int
    sizes: Sizes
    by_text: dict[str, Quality]  # on the held-out windows
    output_errors: dict[str, float]  # in their place, for a model that predicts no next token
    dense_layers: list[str]  # in the blocks, whatever the recipe says
    unscaled_layers: list[str]  # for which no fold was proven
    refusals_of_engines_alone: dict[str, str | None]
    left_out: list[str]
    damage: str | None  # why the model counts as destroyed

    @property
    def kl_divergence(self) -> float | None:
        """On all the held-out windows."""
        tokens = sum(each.tokens for each in self.by_text.values())
        total = sum((each.kl_divergence or 0) * each.tokens for each in self.by_text.values())
        return total / tokens if tokens else None

    def lines(self) -> list[str]:
        lines = [
            f"Source: {self.source_precision}",
            f"Format: {self.layout}",
            f"Size: {size_text(self.source_bytes)} before, {size_text(self.sizes.total_bytes)} "
            f"after, {self.sizes.bits_per_weight:.2f} bits per weight in the quantized layers",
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
            for engine, reason in self.refusals_of_engines_alone.items()
        ]


def _kinds(layers: list[str]) -> str:
    kinds = list(dict.fromkeys(map(without_numbers, layers)))
    more = f" and {len(kinds) - _KINDS_SHOWN} more kinds" * (len(kinds) > _KINDS_SHOWN)
    return ", ".join(kinds[:_KINDS_SHOWN]) + more


def dense_parts(model: StreamedModel, survey: Survey, allocation: Allocation) -> list[str]:
    """A tower or a draft is named by its blocks, and not layer by layer."""
    idle = {s.layer for n, s in model.sources.items() if model.block_of(n) not in survey.blocks}
    idle.update(model.copied_layers)
    return [
        re.sub(r"(\.\d+)\..*", r"\1", name) if name in idle else name
        for name in allocation.unpacked
    ]


def unscaled_layers(survey: Survey, allocation: Allocation) -> list[str]:
    unfolded = {path for path, stage in survey.stages().items() if stage.fold is None}
    return [
        m.name for m in allocation.packed() if m.path in unfolded and allocation.recipe.folds_scales
    ]
