"""What converting a checkpoint needs to know of its model."""

from pathlib import Path
from typing import Any

import torch

from quantdock.checkpoint.read.layouts.plans import fitted
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.read.skeleton import empty_model
from quantdock.checkpoint.write.convert import DenseExperts, convert
from quantdock.errors import QuantdockError
from quantdock.hosting.plan.facts import OVERFLOWING_FAMILIES, Model
from quantdock.modeling.placement import dense_stacks


def convert_model(source: Checkpoint, target: str, output: str | Path, **options: Any) -> None:
    """``options`` are those of ``convert``."""
    if target == "dense":
        if any(".experts." in name for name in source.layers):
            source, options["stacks"] = _with_stacks(source)
        # Packers label every model float16, in which these give NaN wherever there is no guard.
        if Model.from_config(source.config).family in OVERFLOWING_FAMILIES:
            options["instead_of_float16"] = torch.bfloat16
    convert(source, target, output, **options)


def _with_stacks(checkpoint: Checkpoint) -> tuple[Checkpoint, list[DenseExperts]]:
    """Only the model's class knows whether Transformers reads its dense experts one by one."""
    try:
        model = empty_model(checkpoint.folder)
    except QuantdockError:  # one that Transformers does not know keeps the names that it has
        return checkpoint, []
    checkpoint = fitted(checkpoint, model)
    return checkpoint, dense_stacks(model, checkpoint)
