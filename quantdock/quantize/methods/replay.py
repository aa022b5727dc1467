"""Apply the clipping and transformations that upstream OmniQuant saved in omni_parameters.pth.

Every step is done in float16 and in upstream's order, which reproduces its weights bit for bit.
"""

import re
from pathlib import Path

import torch
from torch import Tensor

from quantdock.errors import QuantdockError, refuse_lfs_pointer, warn
from quantdock.quantize.methods.task import Task
from quantdock.quantize.model.block import Block
from quantdock.quantize.model.survey import Survey
from quantdock.quantize.rounding.folds import (
    Tensors,
    fold_query_key,
    fold_scale,
    fold_shift,
)
from quantdock.quantize.rounding.grid import Grid, Precision, split_groups
from quantdock.weight import Weight

_SMALLEST_SCALE = 0.01
_STAGES = ("qkv", "out", "fc1", "fc2")
_FACTORS = ("weight_quantizer.lowbound_factor", "weight_quantizer.upbound_factor")


class Replay:
    def __init__(self, path: Path, survey: Survey):
        self.path = path
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
        try:
            self.blocks = torch.load(path, "cpu", weights_only=True)
        except Exception as error:  # unpickling damaged bytes can raise anything
            raise QuantdockError(
                f"{path} is damaged, or holds pickled code, which is never run"
            ) from error
        if not isinstance(self.blocks, dict) or not all(
            isinstance(block, dict) and all(isinstance(t, Tensor) for t in block.values())
            for block in self.blocks.values()
        ):
            raise QuantdockError(f"{path} is not OmniQuant's omni_parameters.pth")
        if set(self.blocks) != set(range(len(survey.blocks))):
            raise QuantdockError(
                f"{path} has {len(self.blocks)} blocks and the model {len(survey.blocks)}: "
                "its training was cut short, or it belongs to another model"
            )
        first = next(iter(survey.blocks.values()))
        self._shapes = {_saved_name(first, n): first.weight(n).shape for n in first.anatomy.layers}

    def group_size(self) -> int | None:
        """The file does not state it, but its shapes do. None if it has no clipping."""
        counts = {
            (columns, factor.numel() // rows)
            for layer, (rows, columns) in self._shapes.items()
            if (factor := self.blocks[0].get(f"{layer}.{_FACTORS[0]}")) is not None
        }
        if not counts:
            return None
        if all(groups == 1 for _, groups in counts):
            return -1
        for size in (1 << power for power in range(5, 15)):
            if all(-(-columns // size) == groups for columns, groups in counts):
                return size
        raise QuantdockError(f"{self.path} fits this model at no group size: give its base model")

    def quantize_block(self, task: Task) -> dict[str, Weight]:
        block = task.block
        saved = {name: t.to(block.device).half() for name, t in self.blocks[block.index].items()}
        if not all(tensor.isfinite().all() for tensor in saved.values()):
            raise QuantdockError(
                f"{self.path}: block {block.index} holds NaN; its training diverged"
            )
        tensors = self._fold(block, {n: t.half() for n, t in block.tensors().items()}, saved)
        block.assign(tensors)
        weights = {}
        for layer, precision in task.precisions.items():
            weight = tensors[f"{layer}.weight"]
            count = len(weight) * -(-weight.shape[1] // precision.group_size)
            owner = _saved_name(block, layer)
            factors = [self._take(saved, f"{owner}.{name}", count) for name in _FACTORS]
            weights[layer] = _round(weight, factors, precision, task.recipe.symmetric, layer)
        if left := [name for name in saved if name.rsplit(".", 2)[0] not in self._shapes]:
            raise QuantdockError(f"{self.path}: the model has no place for {left[0]}")
        return weights

    def _take(self, saved: Tensors, name: str, count: int) -> Tensor | None:
        tensor = saved.pop(name, None)
        if tensor is not None and tensor.numel() != count:
            raise QuantdockError(
                f"{self.path}: {name} has {tensor.numel()} values where {count} are needed; "
                "check the base model and leave out --group-size"
            )
        return None if tensor is None else tensor.flatten()

    def _fold(self, block: Block, tensors: Tensors, saved: Tensors) -> Tensors:
        for name, stage in zip(_STAGES, block.anatomy.stages, strict=False):
            if (fold := stage.fold) is None:
                continue
            shift = self._take(saved, f"{name}_smooth_shift", fold.channels)
            if shift is not None and shift.any():
                tensors = fold_shift(tensors, fold, shift)
            if (scale := self._take(saved, f"{name}_smooth_scale", fold.channels)) is not None:
                tensors = fold_scale(tensors, fold, _away_from_zero(scale))
        if pair := block.anatomy.query_key:
            keys = len(tensors[f"{pair.key}.weight"])
            if (scale := self._take(saved, "qkt_smooth_scale", keys)) is not None:
                tensors = fold_query_key(tensors, pair, _away_from_zero(scale))
        return tensors


def _saved_name(block: Block, layer: str) -> str:
    return re.split(r"\.\d+\.", block.source(f"{layer}.weight").layer, maxsplit=1)[-1]


def _away_from_zero(scale: Tensor) -> Tensor:
    return scale.abs().clamp(min=_SMALLEST_SCALE).copysign(scale)


def _round(
    weight: Tensor, factors: list[Tensor | None], precision: Precision, symmetric: bool, layer: str
) -> Weight:
    groups, top = split_groups(weight, precision.group_size), (1 << precision.bits) - 1
    low, high = (
        bound if factor is None else factor.sigmoid().view_as(bound) * bound
        for bound, factor in zip((groups.amin(-1), groups.amax(-1)), factors, strict=True)
    )
    if symmetric:
        scales = (torch.maximum(high.abs(), low.abs()) / (top // 2)).clamp(1e-5, 1e4)
        zeros = torch.full_like(scales, top // 2)
    else:
        scales = ((high - low) / top).clamp(1e-5, 1e4)
        zeros = (-low / scales).clamp(-1e4, 1e4).round()
    if (outside := (zeros < 0) | (zeros > top)).any():
        # Upstream's packer corrupts the neighbouring zero points here.
        warn(
            f"{layer}: {int(outside.sum())} groups lie all on one side of zero, which no GPTQ "
            "file can store; their ranges were widened to reach zero"
        )
        widened = ((high.clamp(min=0) - low.clamp(max=0)) / top).clamp(1e-5, 1e4)
        scales, zeros = torch.where(outside, widened, scales), zeros.clamp(0, top)
    levels = Grid(*precision, scales, zeros).round(weight)
    return Grid(*precision, scales.float(), zeros.float()).to_weight(levels.float())
