"""Round to nearest, over each group's whole range: the baseline."""

from quantdock.quantize.grid import affine_grid, group_range, split_groups
from quantdock.quantize.task import Result, Task


def quantize_block(task: Task) -> Result:
    weights, symmetric = {}, task.recipe.symmetric
    for layer, (bits, group_size) in task.schemes.items():
        weight = task.block.weight(layer)
        low, high = group_range(split_groups(weight, group_size), symmetric)
        grid = affine_grid(low, high, bits, group_size, symmetric)
        weights[layer] = grid.to_weight(grid.round(weight))
    return Result(weights)
