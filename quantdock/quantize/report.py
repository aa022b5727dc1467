"""What a run says about its result, on the terminal and in the config."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from quantdock.checkpoint.read.overview import Sizes
from quantdock.memory import size_text
from quantdock.modeling.evaluation import Quality
from quantdock.quantize.damage import damage_in
from quantdock.quantize.data.mixture import OWN_TEXT, names_of
from quantdock.quantize.data.text import TextSource
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.survey import Survey
from quantdock.quantize.sizing.allocation import Allocation
from quantdock.quantize.sizing.summary import without_numbers

_KINDS_SHOWN = 8


@dataclass(frozen=True)
class Distilled:
    tokens: int
    sources: Sequence[TextSource]
    parts: list[str]  # that were trained; none if that made the model no better
    before: dict[str, Quality]
    after: dict[str, Quality]

    def line(self) -> str:
        extent = f"{self.tokens:,} tokens of {text_seen(self.sources)}"
        if not self.parts:
            return f"Distilling on {extent} made it no better, so the weights are as they were"
        return f"Distilled ({', '.join(self.parts)}) on {extent}"


def text_seen(sources: Sequence[TextSource], has_own: bool = True, public: bool = False) -> str:
    given = ", ".join(names_of(sources, public))
    return ", and ".join(filter(None, [given, OWN_TEXT if has_own else ""]))


def quality_lines(by_text: Mapping[str, Quality], distilled: Distilled | None) -> list[str]:
    before = distilled.before if distilled and distilled.parts else {}
    return [
        f"KL divergence from the original: {quality.kl_divergence:.4f} on {quality.tokens:,} "
        f"held-out tokens of {text} (perplexity {quality.baseline_perplexity:.2f} before, "
        f"{quality.perplexity:.2f} after)"
        + (f"; {before[text].kl_divergence:.4f} without distilling" if before else "")
        for text, quality in by_text.items()
    ]


def with_distillation(meta: Mapping[str, Any], distilled: Distilled) -> dict[str, Any]:
    """The metadata once a model has been distilled. It names no local file."""
    sources, damage = distilled.sources, damage_in(distilled.after, {})
    public = dict(zip(names_of(sources), names_of(sources, public=True), strict=True))
    quality = {
        public.get(text, text): {key: round(value, 5) for key, value in asdict(each).items()}
        for text, each in distilled.after.items()
    }
    done = {"tokens": distilled.tokens, "text": text_seen(sources, public=True)}
    return (
        {key: value for key, value in meta.items() if key != "damage"}
        | {"quality": quality}
        | ({"distillation": done | {"trained": distilled.parts}} if distilled.parts else {})
        | ({"damage": damage} if damage else {})
    )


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
    calibration: str | None  # the text that it saw
    distilled: Distilled | None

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
        lines += [f"Calibrated on: {self.calibration}"] if self.calibration else []
        lines += [self.distilled.line()] if self.distilled else []
        lines += quality_lines(self.by_text, self.distilled)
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
    more = f" and {len(kinds) - _KINDS_SHOWN} more kinds" if len(kinds) > _KINDS_SHOWN else ""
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
