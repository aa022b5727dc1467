"""RotorQuant with calibration: balanced channel scales, error feedback and tuning."""

from dataclasses import replace
from functools import partial

from quantdock.quantize.data_free import draw_rotation
from quantdock.quantize.grid import search_codebook
from quantdock.quantize.observe import observe
from quantdock.quantize.sequential import Rounding, fit_block
from quantdock.quantize.task import Result, Task
from quantdock.quantize.training import tune
from quantdock.quantize.transform import balanced_scale


def quantize_block(task: Task) -> Result:
    """Layers that read one input share its channel scales and rotation, so they can be fused."""
    block, recipe = task.block, task.recipe
    reference = observe(block, task.original, traced=True)
    roundings = {}
    for stage in block.architecture.stages:
        layers = [layer for layer in stage.layers if layer in task.schemes]
        if not layers:
            continue
        # These scales are stored, not folded into the values, so every query head has its own.
        scale = balanced_scale(
            block.tensors(),
            replace(stage, repeats=1),
            reference.energies[stage],
            task.schemes[layers[0]].group_size,
            2,
            block.architecture.head_dim,
        )
        for layer in layers:
            bits, size = task.schemes[layer]
            rotation = draw_rotation(recipe.rotation, size, 1 / scale, recipe.seed)
            search = partial(search_codebook, bits=bits, group_size=size)
            roundings[layer] = Rounding(bits, size, search, rotation)
    weights = fit_block(block, task.quantized, reference, roundings)
    return Result(tune(task, weights, [reference.outputs]), reference.outputs)
