"""AWQ: scale up the input channels that carry large activations, clip, and round to nearest.

Output errors are computed from each input's second moment, so no candidate needs a forward pass.
"""

from __future__ import annotations

import torch
from torch import Tensor

from quantdock.quantize.architectures import Stage
from quantdock.quantize.grid import Grid, group_range, split_groups, storable
from quantdock.quantize.observe import SecondMoment, fast_products, observe, watching
from quantdock.quantize.task import Result, Scheme, Task
from quantdock.quantize.transform import (
    centred,
    fold_scale,
    per_query_head,
    per_value_head,
)

_EXPONENTS = [step / 20 for step in range(20)]
_CLIPPINGS = [1 - step / 20 for step in range(10)]
_SEARCH_ROWS = 512  # the exponent is one number, which a sample of the rows settles


def quantize_block(task: Task) -> Result:
    block = task.block
    stages = [stage for stage in block.architecture.stages if task.schemes.keys() & stage.layers]
    moments = {s: SecondMoment(block.weight(s.layers[0]).shape[1], block.device) for s in stages}
    with watching(block, [(stage.readers[0], moments[stage].add) for stage in stages]):
        reference = observe(block, task.original, traced=False)

    hessians = {stage: moments.pop(stage).total() for stage in stages}
    for stage in stages:
        if stage.producer is not None:
            scale = _search_scale(task, stage, reference.magnitudes[stage], hessians[stage])
            block.assign(fold_scale(block.tensors(), block.architecture, stage, scale))
            columns = per_query_head(scale, stage.repeats, block.architecture.head_dim)
            hessians[stage] /= columns * columns[:, None]

    weights = {}
    for stage in stages:
        for layer in (layer for layer in stage.layers if layer in task.schemes):
            weight, scheme = block.weight(layer), task.schemes[layer]
            # An error in a query or key is magnified by the softmax, which the search cannot see.
            spared = layer in block.architecture.stages[0].layers[:2]
            grid = _min_max(weight, scheme) if spared else _clip(weight, scheme, hessians[stage])
            weights[layer] = grid.to_weight(grid.round(weight))
    return Result(weights, reference.outputs)


def _min_max(weight: Tensor, scheme: Scheme) -> Grid:
    low, high = group_range(split_groups(weight, scheme.group_size))
    return _grid(low, high, scheme)


def _grid(low: Tensor, high: Tensor, scheme: Scheme) -> Grid:
    """Unlike GPTQ's layout, AWQ's can store a zero point of 0."""
    top = (1 << scheme.bits) - 1
    scales = storable((high - low) / top)
    return Grid(*scheme, scales, (-low / scales).round().clamp(0, top))


def _search_scale(task: Task, stage: Stage, magnitudes: Tensor, hessian: Tensor) -> Tensor:
    layers = [layer for layer in stage.layers if layer in task.schemes]
    scheme, heads = task.schemes[layers[0]], (stage.repeats, task.block.architecture.head_dim)
    stride = max(1, sum(len(task.block.weight(layer)) for layer in layers) // _SEARCH_ROWS)
    rows = torch.cat([task.block.weight(layer)[::stride] for layer in layers])
    sizes = split_groups(rows.abs(), scheme.group_size)
    shares = (sizes / sizes.amax(-1, keepdim=True).clamp(min=1e-20)).flatten(1).mean(0)
    magnitudes, shares = per_value_head(magnitudes, *heads), per_value_head(shares, *heads)

    def error_of(scale: Tensor) -> float:
        columns = per_query_head(scale, *heads)
        scaled = rows * columns
        grid = _min_max(scaled, scheme)
        missed = grid.values(grid.round(scaled)) / columns - rows
        with fast_products():
            return float((missed @ hessian * missed).sum())

    return min((centred(magnitudes**r / shares ** (1 - r)) for r in _EXPONENTS), key=error_of)


def _clip(weight: Tensor, scheme: Scheme, hessian: Tensor) -> Grid:
    """For each group, the limit on magnitude that least changes the group's part of the output."""
    size = scheme.group_size
    spans = [slice(start, start + size) for start in range(0, len(hessian), size)]
    diagonal_blocks = torch.stack([hessian[span, span] for span in spans])
    low, high = group_range(split_groups(weight, size))
    largest = torch.maximum(high, -low)
    errors = []
    for clipping in _CLIPPINGS:
        limit = largest * clipping
        grid = _grid(low.maximum(-limit), high.minimum(limit), scheme)
        missed = split_groups(grid.values(grid.round(weight)) - weight, size).transpose(0, 1)
        errors.append((missed @ diagonal_blocks * missed).sum(-1).T)
    limit = largest * largest.new_tensor(_CLIPPINGS)[torch.stack(errors).argmin(0)]
    return _grid(low.maximum(-limit), high.minimum(limit), scheme)
