"""OmniQuant: learn each group's clipping (LWC) and an equivalent transformation (LET) by gradient.

The paper trains both through simulated rounding (``epochs``) and then rounds to nearest. By default
we solve for their starting values, round with error feedback, and train them afterwards with the
codes held (``tuning_epochs``), which is both faster and better.
"""

import torch
from torch import Tensor

from quantdock.quantize.methods.sequential import fit_block
from quantdock.quantize.methods.task import Task
from quantdock.quantize.methods.training import train, tune
from quantdock.quantize.model.observe import Reference, observe
from quantdock.quantize.rounding.channel_scales import balanced_scale, centred
from quantdock.quantize.rounding.folds import (
    Fold,
    Tensors,
    fold_query_key,
    fold_scale,
    per_channel,
    per_column,
    per_key_channel,
)
from quantdock.quantize.rounding.grid import (
    affine_grid,
    group_range,
    range_to_grid,
    split_groups,
)
from quantdock.quantize.rounding.hessian import allowing_tf32
from quantdock.quantize.rounding.matrix import CLIPPING_POWER
from quantdock.weight import Weight

_FIRST_LOGIT = 4.0
_PAPER_STAGES = 3  # it leaves out the down projection, which is the fourth


class EquivalentTransform:
    """LET. Scales are trained as logarithms, so none can reach zero or change sign."""

    def __init__(self, task: Task, reference: Reference):
        block, anatomy = task.block, task.block.anatomy
        self.logs: dict[Fold, Tensor] = {}
        self.key_logs: Tensor | None = None
        self.pair = pair = anatomy.query_key
        if not task.recipe.let:
            return
        paper = task.recipe.initialization == "paper"
        for fold, stages in anatomy.folds().items():
            layers, first = task.layers_of(*stages), stages[0]
            if not layers or (paper and first not in anatomy.stages[:_PAPER_STAGES]):
                continue
            if paper:
                peaks = per_channel(reference.peaks[first], fold)
                largest = per_channel(block.weight(first.layers[0]).abs().amax(0), fold)
                scale = centred((peaks / largest).sqrt())
            else:
                bits, size = task.precisions[layers[0]]
                matrices = [block.weight(layer) for stage in stages for layer in stage.layers]
                scale = balanced_scale(
                    matrices, reference.energies[first], size, CLIPPING_POWER[bits], fold
                )
            self.logs[fold] = scale.log()
        if paper and pair and pair.tied_channels:
            channels = len(block.weight(pair.key)) // pair.tied_channels
            self.key_logs = torch.zeros(channels, device=block.device)

    def parameters(self) -> list[Tensor]:
        return [*self.logs.values(), *([] if self.key_logs is None else [self.key_logs])]

    def fold(self, tensors: Tensors) -> Tensors:
        for fold, logs in self.logs.items():
            tensors = fold_scale(tensors, fold, logs.exp())
        if self.key_logs is None or self.pair is None:
            return tensors
        scale = per_key_channel(self.key_logs.exp(), self.pair)
        return fold_query_key(tensors, self.pair, scale)


class Clipping:
    """LWC for one layer: each group keeps a sigmoid's share of its least and greatest value."""

    def __init__(self, weight: Tensor, bits: int, group_size: int, symmetric: bool):
        self.bits, self.group_size, self.symmetric = bits, group_size, symmetric
        groups = -(-weight.shape[1] // group_size)
        self.logits = weight.new_full((2, len(weight), groups), _FIRST_LOGIT)

    def _range(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        low, high = group_range(groups, self.symmetric)
        lower, upper = self.logits.sigmoid()
        return low * lower, high * (lower if self.symmetric else upper)

    def quantize(self, weight: Tensor) -> Weight:
        low, high = self._range(split_groups(weight, self.group_size))
        return affine_grid(low, high, self.bits, self.group_size, self.symmetric).quantize(weight)

    def simulate(self, weight: Tensor) -> Tensor:
        """The rounded weight, with gradients passing straight through the rounding of codes."""
        groups = split_groups(weight, self.group_size)
        scales, zeros = range_to_grid(*self._range(groups), self.bits, self.symmetric)
        scales, zeros = scales[..., None], zeros.detach().round()[..., None]
        values = groups / scales
        rounded = values + (values.round() - values).detach()
        inside = (rounded + zeros).clamp(0, (1 << self.bits) - 1) - zeros
        return (inside * scales).flatten(1)[:, : weight.shape[1]]


def quantize_block(task: Task) -> dict[str, Weight]:
    block, recipe = task.block, task.recipe
    reference = observe(block, task.original, traced=recipe.error_feedback)
    targets = [reference.outputs]
    if recipe.augmented_loss:
        with allowing_tf32():
            targets.append([block(call).to(call.hidden.device) for call in task.quantized])
    let, clippings = _learn(task, reference, targets)
    block.assign(let.fold(block.tensors()))

    if recipe.error_feedback:
        for stage, traces in reference.traces.items():
            if stage.fold in let.logs and not stage.writes:
                scale = per_column(let.logs[stage.fold].exp(), stage.fold)
                reference.traces[stage] = [trace / scale.to(trace.device) for trace in traces]
        # Ranges learned for plain rounding do worse here than searched ones.
        weights = fit_block(task, reference)
    else:
        weights = {n: clipping.quantize(block.weight(n)) for n, clipping in clippings.items()}
    return tune(task, weights, targets)


def _learn(
    task: Task, reference: Reference, targets: list[list[Tensor]]
) -> tuple[EquivalentTransform, dict[str, Clipping]]:
    block, recipe = task.block, task.recipe
    let, tensors = EquivalentTransform(task, reference), block.tensors()
    clippings = {
        layer: Clipping(block.weight(layer), *width, recipe.symmetric)
        for layer, width in task.precisions.items()
    }

    def build() -> Tensors:
        folded = let.fold(tensors)
        return folded | {
            f"{layer}.weight": clipping.simulate(folded[f"{layer}.weight"])
            for layer, clipping in clippings.items()
        }

    parameters = [
        ([clipping.logits for clipping in clippings.values()], recipe.lwc_lr),
        (let.parameters(), recipe.let_lr),
    ]
    train(task, targets, parameters, build, recipe.epochs, recipe.initialization == "paper")
    return let, clippings
