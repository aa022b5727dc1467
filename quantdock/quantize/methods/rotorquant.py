"""RotorQuant with calibration: balanced channel scales, error feedback and tuning."""

from quantdock.quantize.observe import observe
from quantdock.quantize.rounding import Rounding, rotated_rounding
from quantdock.quantize.sequential import fit_block
from quantdock.quantize.task import Task
from quantdock.quantize.training import tune
from quantdock.quantize.transform import balanced_scale
from quantdock.weight import Weight


def quantize_block(task: Task) -> dict[str, Weight]:
    """Layers that read one input share its channel scales and rotation, so they can be fused."""
    block = task.block
    reference = observe(block, task.original, traced=True)
    roundings: dict[str, Rounding] = {}
    for stage in block.anatomy.stages:
        if layers := task.layers_of(stage):
            # These scales are stored with the layer, so they need no fold.
            matrices = [block.weight(layer) for layer in stage.layers]
            size = task.schemes[layers[0]].group_size
            scale = balanced_scale(matrices, reference.energies[stage], size, 2)
            roundings |= {n: rotated_rounding(task.schemes[n], task.recipe, scale) for n in layers}
    weights = fit_block(block, task.quantized, reference, roundings)
    return tune(task, weights, [reference.outputs])
