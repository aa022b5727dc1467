"""AWQ: scale up the input channels that carry large activations, clip, and round to nearest.

Output errors are computed from each input's second moment, so no candidate needs a forward pass.
"""

import torch
from torch import Tensor

from quantdock.quantize.methods.task import Task
from quantdock.quantize.model.observe import observe, watching
from quantdock.quantize.rounding.channel_scales import centred
from quantdock.quantize.rounding.folds import Fold, fold_scale, per_channel, per_column
from quantdock.quantize.rounding.grid import Grid, Precision, group_range, split_groups, storable
from quantdock.quantize.rounding.hessian import SecondMoment, allowing_tf32, damped
from quantdock.weight import Weight

_EXPONENTS = [step / 20 for step in range(20)]
_CLIPPINGS = [1 - step / 20 for step in range(10)]
_SEARCH_ROWS = 512  # the exponent is one number, which a sample of the rows settles


def quantize_block(task: Task) -> dict[str, Weight]:
    block, anatomy = task.block, task.block.anatomy
    stages = [stage for stage in anatomy.stages if task.layers_of(stage)]
    moments = {s: SecondMoment(block.weight(s.layers[0]).shape[1], block.device) for s in stages}
    with watching(block, [(layer, moments[s].add) for s in stages for layer in s.inputs]):
        reference = observe(block, task.original, traced=False)

    hessians = {stage: damped(moments.pop(stage).total(), 0.0) for stage in stages}
    for fold, readers in anatomy.folds().items():
        if readers := [stage for stage in readers if stage in hessians]:
            magnitudes, hessian = reference.magnitudes[readers[0]], hessians[readers[0]]
            scale = _search_scale(task, task.layers_of(*readers), fold, magnitudes, hessian)
            block.assign(fold_scale(block.tensors(), fold, scale))
            columns = per_column(scale, fold)
            for stage in readers:
                hessians[stage] /= columns * columns[:, None]

    # An error in a query or key is magnified by the softmax, which the search cannot see.
    spared = (anatomy.query_key.query, anatomy.query_key.key) if anatomy.query_key else ()
    weights = {}
    for stage in stages:
        for layer in task.layers_of(stage):
            weight, clippings = block.weight(layer), [1.0] if layer in spared else _CLIPPINGS
            grid = _clip(weight, task.precisions[layer], hessians[stage], clippings)
            weights[layer] = grid.quantize(weight)
    return weights


def _grid(low: Tensor, high: Tensor, precision: Precision) -> Grid:
    """Unlike GPTQ's layout, AWQ's can store a zero point of 0."""
    top = (1 << precision.bits) - 1
    scales = storable((high - low) / top)
    return Grid(*precision, scales, (-low / scales).round().clamp(0, top))


def _search_scale(
    task: Task, layers: list[str], fold: Fold, magnitudes: Tensor, hessian: Tensor
) -> Tensor:
    precision = task.precisions[layers[0]]
    stride = max(1, sum(len(task.block.weight(layer)) for layer in layers) // _SEARCH_ROWS)
    rows = torch.cat([task.block.weight(layer)[::stride] for layer in layers])
    sizes = split_groups(rows.abs(), precision.group_size)
    shares = (sizes / sizes.amax(-1, keepdim=True).clamp(min=1e-20)).flatten(1).mean(0)
    magnitudes, shares = per_channel(magnitudes, fold), per_channel(shares, fold)

    def error_of(scale: Tensor) -> float:
        columns = per_column(scale, fold)
        scaled = rows * columns
        grid = _grid(*group_range(split_groups(scaled, precision.group_size)), precision)
        missed = grid.values(grid.round(scaled)) / columns - rows
        with allowing_tf32():
            return float((missed @ hessian * missed).sum())

    return min((centred(magnitudes**r / shares ** (1 - r)) for r in _EXPONENTS), key=error_of)


def _clip(weight: Tensor, precision: Precision, hessian: Tensor, clippings: list[float]) -> Grid:
    """For each group, the limit on magnitude that least changes the group's part of the output."""
    size = precision.group_size
    spans = [slice(start, start + size) for start in range(0, len(hessian), size)]
    diagonal_blocks = torch.stack([hessian[span, span] for span in spans])
    low, high = group_range(split_groups(weight, size))
    largest = torch.maximum(high, -low)
    errors = []
    for clipping in clippings:
        limit = largest * clipping
        grid = _grid(low.maximum(-limit), high.minimum(limit), precision)
        missed = split_groups(grid.values(grid.round(weight)) - weight, size).transpose(0, 1)
        errors.append((missed @ diagonal_blocks * missed).sum(-1).T)
    limit = largest * largest.new_tensor(clippings)[torch.stack(errors).argmin(0)]
    return _grid(low.maximum(-limit), high.minimum(limit), precision)
