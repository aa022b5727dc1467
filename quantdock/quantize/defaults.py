"""The settings that a recipe leaves to the model's size and to the device."""

import logging

from quantdock.quantize.data.mixture import enough_samples
from quantdock.quantize.distillation import room
from quantdock.quantize.distillation import run as distillation
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.whole import fits_whole
from quantdock.quantize.recipe import Recipe
from quantdock.quantize.sizing import sensitivity
from quantdock.quantize.sizing.stock import measures_widths

logger = logging.getLogger("quantdock")

_GPU_TOKENS = 1 << 17  # to calibrate on, where that takes seconds
_GPU_OWN_TEXT = 1.0  # helps the given kind of text too


def with_defaults(recipe: Recipe, model: StreamedModel, trains: bool) -> Recipe:
    length = min(recipe.sequence_length, model.longest_window or recipe.sequence_length)
    has_gpu, enough = model.device.type == "cuda", enough_samples(model, length)
    if "own_text" not in recipe.model_fields_set:
        usual = _GPU_OWN_TEXT if has_gpu else recipe.own_text
        recipe = recipe.model_copy(update={"own_text": usual if fits_whole(model) else 0})
    if has_gpu and model.writes_text and recipe.own_text:
        enough = max(enough, _GPU_TOKENS // length)
    samples: int | None = recipe.samples or enough
    if not trains:
        to_measure = sensitivity.TOKENS // min(length, sensitivity.LONGEST_WINDOW)
        samples = to_measure if measures_widths(recipe) else None
    tuning = recipe.tuning_epochs
    if tuning is None:
        usual = 1.0 if recipe.bits < 3 else 0.5
        tuning = usual if trains and recipe.method == "omniquant" else 0.0
    settings = {"sequence_length": length, "samples": samples, "tuning_epochs": tuning}
    recipe = recipe.model_copy(update=settings)
    return recipe.model_copy(update={"distill": _distilled_tokens(recipe, model, trains)})


def _distilled_tokens(recipe: Recipe, model: StreamedModel, trains: bool) -> int:
    """By default, only where it is quick and has something to gain."""
    tokens = recipe.distill
    if tokens is None:
        can = model.device.type == "cuda" and distillation.can_be_distilled(model)
        usual = distillation.default_tokens(3 if recipe.size else recipe.bits)
        tokens = usual if can and trains and recipe.bits < 8 and fits_whole(model) else 0
    if tokens:
        distillation.check_distillable(model)
        try:
            room.fit(model, tokens, recipe.sequence_length, recipe.bits, recipe.group_size)
        except room.NoRoom as error:
            if recipe.distill:
                raise
            logger.warning("Only rounding, since %s", error)
            return 0
    return tokens
