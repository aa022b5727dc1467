"""RotorQuant with calibration: balanced channel scales, error feedback and tuning."""

from quantdock.quantize.methods.sequential import fit_block
from quantdock.quantize.methods.task import Task
from quantdock.quantize.methods.training import tune
from quantdock.quantize.model.observe import observe
from quantdock.quantize.rounding.matrix import Rounding, rotated_rounding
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
            precisions = {task.precisions[layer] for layer in layers}
            alike = {
                each: rotated_rounding(each, task.recipe, matrices, reference.energies[stage])
                for each in precisions
            }
            roundings |= {layer: alike[task.precisions[layer]] for layer in layers}
    weights = fit_block(block, task.quantized, reference, roundings)
    return tune(task, weights, [reference.outputs])
