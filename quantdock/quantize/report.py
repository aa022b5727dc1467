"""What a finished run says about itself, on the terminal, in its config and in the model card."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from quantdock import __version__
from quantdock.modeling.evaluation import Quality
from quantdock.quantize.recipe import Recipe

_NAMES = {
    "omniquant": "OmniQuant",
    "rotorquant": "RotorQuant",
    "awq": "AWQ",
    "rtn": "round-to-nearest",
}
_LAYOUTS = {
    "gptq": "GPTQ (v1 zero points)",
    "gptq_v2": "GPTQ (v2 zero points)",
    "awq": "AWQ GEMM",
    "rotorquant": "RotorQuant version 1",
}


@dataclass(frozen=True)
class Report:
    source: str
    recipe: Recipe
    replayed: bool
    calibration: str | None
    target: str
    size_bytes: int
    bits_per_weight: float  # of the quantized layers, with everything that they store
    quality: Quality | None  # on the held-out windows
    left_out: list[str]

    def lines(self) -> list[str]:
        lines = [
            f"Format: {_LAYOUTS[self.target]}",
            f"Size: {self.size_bytes / (1 << 20):,.1f} MiB, "
            f"{self.bits_per_weight:.2f} bits per weight in the quantized layers",
        ]
        if quality := self.quality:
            lines.append(
                f"KL divergence from the original: {quality.kl_divergence:.4f} on "
                f"{quality.tokens:,} held-out tokens (perplexity "
                f"{quality.baseline_perplexity:.2f} before, {quality.perplexity:.2f} after)"
            )
        return lines

    def _settings(self) -> dict[str, Any]:
        settings = self.recipe.in_effect()
        if self.replayed:
            return {
                key: settings[key]
                for key in ("method", "bits", "group_size", "symmetric", "layers")
            }
        return settings

    def _local_source(self) -> Path | None:
        path = Path(self.source).expanduser()
        return path.resolve() if path.exists() else None

    def provenance(self) -> dict[str, Any]:
        """What the quantization config says besides the layout."""
        recipe = self.recipe
        meta = {
            "quantizer": [f"quantdock:{__version__}"],
            "method": recipe.method,
            "calibration": self.calibration,
            "recipe": self._settings(),
        }
        if recipe.method == "rotorquant":
            model_id = str(self._local_source() or self.source)
            return {"rotation": recipe.rotation, "model_id": model_id, "meta": meta}
        # Upstream's symmetric zero point is one less than the one that GPTQ's `sym` promises.
        return {"sym": recipe.symmetric and not self.replayed, "meta": meta}

    def model_card(self) -> str:
        recipe = self.recipe
        header: dict[str, object] = {"tags": ["quantdock", recipe.method, f"{recipe.bits}-bit"]}
        local = self._local_source()
        if not local:
            header = {"base_model": self.source, "base_model_relation": "quantized"} | header
        name = local.name if local else self.source
        calibration = [f"Calibration: {self.calibration}"] if self.calibration else []
        facts = "\n".join(f"- {line}" for line in self.lines() + calibration)
        return (
            f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n"
            f"# {name}, {recipe.bits}-bit {_NAMES[recipe.method]}\n\n"
            f"Quantized by quantdock {__version__}. The original model's licence applies.\n\n"
            f"{facts}\n\n"
            "## Use\n\nWith quantdock installed:\n\n```sh\nvllm serve THIS_MODEL\n```\n\n"
            "## Recipe\n\nSave this as a file and pass it to `quantdock quantize --recipe`.\n\n"
            f"```yaml\n{yaml.safe_dump(self._settings(), sort_keys=False)}```\n"
        )
