"""What a finished run says about itself, on the terminal and in its config."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from quantdock import __version__
from quantdock.checkpoint.overview import size_text
from quantdock.modeling.evaluation import Quality
from quantdock.quantize.recipe import Recipe

_LAYOUTS = {
    "gptq": "GPTQ (v1 zero points)",
    "gptq_v2": "GPTQ (v2 zero points)",
    "awq": "AWQ GEMM",
    "rotorquant": "RotorQuant version 1",
}
_REPLAYED = ("method", "bits", "group_size", "symmetric", "layers")


@dataclass(frozen=True)
class Report:
    target: str
    source_bytes: int
    size_bytes: int
    bits_per_weight: float  # of the quantized layers, with everything that they store
    quality: Quality | None  # on all the held-out windows
    by_text: dict[str, Quality]
    stock_refusals: dict[str, str | None]
    left_out: list[str]

    def lines(self) -> list[str]:
        lines = [
            f"Format: {_LAYOUTS[self.target]}",
            f"Size: {size_text(self.source_bytes)} before, {size_text(self.size_bytes)} after, "
            f"{self.bits_per_weight:.2f} bits per weight in the quantized layers",
        ]
        lines += [
            f"KL divergence from the original: {quality.kl_divergence:.4f} on "
            f"{quality.tokens:,} held-out tokens of {text} (perplexity "
            f"{quality.baseline_perplexity:.2f} before, {quality.perplexity:.2f} after)"
            for text, quality in self.by_text.items()
        ]
        return lines + [
            f"Loads in {engine}: "
            + (f"with quantdock only, as {reason}" if reason else "with or without quantdock")
            for engine, reason in self.stock_refusals.items()
        ]


def provenance(
    source: str | Path,
    recipe: Recipe,
    replayed: bool,
    calibration: str | None,
    by_text: dict[str, Quality],
) -> dict[str, Any]:
    """What the quantization config says besides the layout."""
    settings = recipe.in_effect()
    meta = {
        "quantizer": [f"quantdock:{__version__}"],
        "method": recipe.method,
        "calibration": calibration,
        "recipe": {key: settings[key] for key in _REPLAYED} if replayed else settings,
        "quality": {
            text: {key: round(value, 5) for key, value in asdict(quality).items()}
            for text, quality in by_text.items()
        },
    }
    if recipe.method == "rotorquant":
        path = Path(source).expanduser()
        model_id = str(path.resolve() if path.exists() else source)
        return {"rotation": recipe.rotation, "model_id": model_id, "meta": meta}
    # Upstream's symmetric zero point is one less than the one that GPTQ's `sym` promises.
    return {"sym": recipe.symmetric and not replayed, "meta": meta}
