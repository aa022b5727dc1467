"""A model's figures, with their confidence intervals, as JSON and as rows of a table."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from quantdock.cli.evaluate.intervals import Estimate, estimate
from quantdock.memory import size_text
from quantdock.modeling.evaluation import (
    AGREEMENT,
    BASELINE_LOSS,
    DIVERGENCE,
    LOSS,
    perplexity,
    quality_of,
)
from quantdock.quantize.damage import MOST_KL

# The most KL divergence for each word. They are rules of thumb, which the manual puts to scale.
LOSSES = {"negligible": 0.01, "small": 0.1, "clear": 0.4, "heavy": MOST_KL}


def loss_at(divergence: float) -> str:
    return next((word for word, most in LOSSES.items() if divergence <= most), "ruinous")


@dataclass(frozen=True, eq=False)
class Result:
    name: str
    nbytes: int
    scores: Mapping[str, Sequence[Tensor]]  # by text, each window's `score`

    def of(self, figure: Callable[[Tensor], Tensor]) -> Estimate:
        return estimate([list(map(figure, windows)) for windows in self.scores.values()])

    @cached_property
    def divergence(self) -> Estimate:
        return self.of(lambda score: score[DIVERGENCE])

    def by_text(self) -> list[Result]:
        """Empty where there is only one."""
        parts = [Result(text, self.nbytes, {text: each}) for text, each in self.scores.items()]
        return parts if len(parts) > 1 else []

    def excess_over(self, other: Result, row: int) -> Estimate:
        """Token by token, which cancels how hard each passage is."""
        return estimate(
            [
                [own[row] - theirs[row] for own, theirs in zip(each, other.scores[t], strict=True)]
                for t, each in self.scores.items()
            ]
        )

    @cached_property
    def figures(self) -> dict[str, Any]:
        quality = quality_of([score for windows in self.scores.values() for score in windows])
        figures = asdict(quality)
        figures["perplexity_interval"] = _mapped(perplexity, self.of(lambda score: score[LOSS]))
        if quality.baseline_perplexity is not None:
            rise = self.of(lambda score: score[LOSS] - score[BASELINE_LOSS])
            agreement = self.of(lambda score: score[AGREEMENT])
            figures |= {
                "perplexity_change": perplexity(rise.mean) - 1,
                "perplexity_change_interval": _mapped(lambda loss: perplexity(loss) - 1, rise),
                "kl_divergence_interval": self.divergence.positive_bounds(),
                "top1_agreement_interval": _mapped(lambda x: min(1.0, max(0.0, x)), agreement),
                "verdict": loss_at(self.divergence.mean),
            }
        return {key: value for key, value in figures.items() if value is not None}

    def as_json(self) -> dict[str, Any]:
        texts = {part.name: part.figures for part in self.by_text()}
        by_text = {"by_text": texts} if texts else {}
        return {"model": self.name, "total_bytes": self.nbytes, **self.figures, **by_text}


def _mapped(function: Callable[[float], float], found: Estimate) -> list[float] | None:
    bounds = found.bounds()
    return list(map(function, bounds)) if bounds else None


def table(results: Sequence[Result]) -> list[str]:
    rows = []
    for result in results:
        rows.append({"Model": result.name, "Size": size_text(result.nbytes)} | _cells(result))
        rows += [
            {"Model": f"  {part.name}", "Size": ""} | _cells(part) for part in result.by_text()
        ]
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _cells(result: Result) -> dict[str, str]:
    figures = result.figures

    def ranged(key: str, style: str) -> str:
        bounds = [format(each, style) for each in figures.get(f"{key}_interval", ())]
        return format(figures[key], style) + (f" ({'-'.join(bounds)})" if bounds else "")

    def with_margin(key: str, style: str) -> str:
        margins = [abs(each - figures[key]) for each in figures.get(f"{key}_interval", ())]
        return format(figures[key], style) + (f" ±{max(margins):,.1%}" if margins else "")

    if "kl_divergence" not in figures:
        worst = f"{figures['worst_percent_loss']:.2f} nats"
        return {"Perplexity": ranged("perplexity", ",.2f"), "Loss on the worst 1%": worst}
    divergence = figures["kl_divergence"]
    words = map(loss_at, figures.get("kl_divergence_interval", [divergence]))
    return {
        "Perplexity": f"{figures['perplexity']:,.2f}",
        "Change": with_margin("perplexity_change", "+z,.1%"),
        "KL divergence": ranged("kl_divergence", ".3f" if divergence > 0.01 else "z.4f"),
        "Worst 1%": f"{figures['worst_percent_kl']:z.2f}",
        "Same token": with_margin("top1_agreement", ".1%"),
        "Loss": " to ".join(dict.fromkeys(words)),
    }
