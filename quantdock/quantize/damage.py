"""When rounding has destroyed a model. One is written only for a user who asks."""

import math
from collections.abc import Mapping

from quantdock.modeling.evaluation import Quality

MOST_KL = math.log(4)  # perplexity has then grown about fourfold
MOST_OUTPUT_ERROR = 0.5  # relative, for a model that predicts no next token
FEWEST_UNMEASURED_BITS = 4


def damage_in(by_text: Mapping[str, Quality], output_errors: Mapping[str, float]) -> str | None:
    """By the worst of the held-out texts. It names none, since it goes into the config."""
    worst = max(by_text.values(), key=lambda each: each.kl_divergence or 0, default=None)
    if worst and (worst.kl_divergence or 0) > MOST_KL:
        return (
            f"Rounding destroyed this model: its KL divergence from the original is "
            f"{worst.kl_divergence:.2f}, over the limit of {MOST_KL:.2f}, and its perplexity went "
            f"from {worst.baseline_perplexity:,.1f} to {worst.perplexity:,.1f}."
        )
    if not (error := max(output_errors.values(), default=0)) <= MOST_OUTPUT_ERROR:
        return (
            f"Rounding destroyed this model: its output differs from the original's by "
            f"{error:.0%}, over the limit of {MOST_OUTPUT_ERROR:.0%}."
        )
    return None
