"""OmniQuant: learn each group's clipping (LWC) and an equivalent transformation (LET) by gradient.

The paper trains both through simulated rounding (``epochs``) and then rounds to nearest. By default
we solve for their starting values, round with error feedback, and train them afterwards with the
codes held (``tuning_epochs``), which is both faster and better.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from quantdock.quantize import transform
from quantdock.quantize.architectures import Stage
from quantdock.quantize.grid import (
    Grid,
    affine_grid,
    group_range,
    range_to_grid,
    search_affine,
    split_groups,
)
from quantdock.quantize.observe import Reference, fast_products, observe
from quantdock.quantize.sequential import Rounding, fit_block
from quantdock.quantize.task import Result, Task
from quantdock.quantize.training import Objective, train, tune
from quantdock.quantize.transform import Tensors

_FIRST_LOGIT = 4.0
# Which norm of a group its best clipping follows: the fewer the bits, the more is clipped.
_POWER = {2: 4.0, 3: 6.0, 4: 8.0, 8: 8.0}


class EquivalentTransform:
    """LET. Scales are trained as logarithms, so none can reach zero or change sign."""

    def __init__(self, task: Task, reference: Reference):
        self.architecture = architecture = task.block.architecture
        self.logs: dict[Stage, Tensor] = {}
        self.key_logs: Tensor | None = None
        if not task.recipe.let:
            return
        tensors, paper = task.block.tensors(), task.recipe.initialization == "paper"
        for stage in architecture.stages:
            wanted = task.schemes.keys() & stage.layers and not (paper and stage.name == "fc2")
            if not wanted or stage.producer is None:
                continue
            shared = partial(
                transform.per_value_head, repeats=stage.repeats, head_dim=architecture.head_dim
            )
            if paper:
                largest = tensors[f"{stage.layers[0]}.weight"].abs().amax(0)
                scale = transform.centred((shared(reference.peaks[stage]) / shared(largest)).sqrt())
            else:
                bits, size = next(task.schemes[n] for n in stage.layers if n in task.schemes)
                scale = transform.balanced_scale(
                    tensors,
                    stage,
                    reference.energies[stage],
                    size,
                    _POWER[bits],
                    architecture.head_dim,
                )
            self.logs[stage] = scale.log()
        if paper and not architecture.normed_keys:
            keys = len(task.block.weight(architecture.stages[0].layers[1]))
            self.key_logs = torch.zeros(keys // (1 + architecture.rotary), device=task.block.device)

    def parameters(self) -> list[Tensor]:
        return [*self.logs.values(), *([] if self.key_logs is None else [self.key_logs])]

    def fold(self, tensors: Tensors) -> Tensors:
        for stage, logs in self.logs.items():
            tensors = transform.fold_scale(tensors, self.architecture, stage, logs.exp())
        if self.key_logs is None:
            return tensors
        scale = self.key_logs.exp()
        if self.architecture.rotary:
            scale = transform.per_rotary_pair(scale, self.architecture.head_dim)
        return transform.fold_query_key(tensors, self.architecture, scale)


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

    def grid(self, weight: Tensor) -> Grid:
        low, high = self._range(split_groups(weight, self.group_size))
        return affine_grid(low, high, self.bits, self.group_size, self.symmetric)

    def simulate(self, weight: Tensor) -> Tensor:
        """The rounded weight, with gradients passing straight through the rounding of codes."""
        groups = split_groups(weight, self.group_size)
        scales, zeros = range_to_grid(*self._range(groups), self.bits, self.symmetric)
        scales, zeros = scales[..., None], zeros.detach().round()[..., None]
        values = groups / scales
        rounded = values + (values.round() - values).detach()
        inside = (rounded + zeros).clamp(0, (1 << self.bits) - 1) - zeros
        return (inside * scales).flatten(1)[:, : weight.shape[1]]


def quantize_block(task: Task) -> Result:
    block, recipe = task.block, task.recipe
    reference = observe(block, task.original, traced=recipe.error_feedback)
    targets = [reference.outputs]
    if recipe.augmented_loss:
        with fast_products():
            targets.append([block(hidden).to(hidden.device) for hidden in task.quantized])
    let, clippings = _learn(task, reference, targets)
    block.assign(let.fold(block.tensors()))

    if recipe.error_feedback:
        for stage, logs in let.logs.items():
            if not (stage.writes or stage.routed):
                scale = logs.exp().to(reference.outputs[0].device)
                reference.traces[stage] = [trace / scale for trace in reference.traces[stage]]
        roundings = {}  # ranges learned for plain rounding do worse here than searched ones
        for layer, (bits, size) in task.schemes.items():
            search = partial(search_affine, bits=bits, group_size=size, symmetric=recipe.symmetric)
            roundings[layer] = Rounding(bits, size, search)
        weights = fit_block(block, task.quantized, reference, roundings)
    else:
        weights = {}
        for layer, clipping in clippings.items():
            grid = clipping.grid(block.weight(layer))
            weights[layer] = grid.to_weight(grid.round(block.weight(layer)))
    return Result(tune(task, weights, targets), reference.outputs)


def _learn(
    task: Task, reference: Reference, targets: list[list[Tensor]]
) -> tuple[EquivalentTransform, dict[str, Clipping]]:
    block, recipe = task.block, task.recipe
    paper = recipe.initialization == "paper"
    let, tensors = EquivalentTransform(task, reference), block.tensors()
    clippings = {
        layer: Clipping(block.weight(layer), *width, recipe.symmetric)
        for layer, width in task.schemes.items()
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
    objective = Objective(block, task.quantized, targets, relative=not paper)
    train(objective, parameters, build, recipe.epochs, decay=not paper)
    return let, clippings
