"""Round to nearest, over each group's whole range: the baseline."""

from quantdock.quantize.methods.task import Task
from quantdock.quantize.rounding.grid import round_to_nearest
from quantdock.weight import Weight


def quantize_block(task: Task) -> dict[str, Weight]:
    return {
        layer: round_to_nearest(task.block.weight(layer), precision, task.recipe.symmetric)
        for layer, precision in task.precisions.items()
    }
