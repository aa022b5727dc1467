"""RotorQuant with calibration: balanced channel scales, error feedback and tuning."""

from quantdock.quantize.methods.sequential import fit_block
from quantdock.quantize.methods.task import Task
from quantdock.quantize.methods.training import tune
from quantdock.quantize.model.observe import observe
from quantdock.weight import Weight


def quantize_block(task: Task) -> dict[str, Weight]:
    """The channel scales are stored with each layer, so they need no fold."""
    reference = observe(task.block, task.original, traced=True)
    return tune(task, fit_block(task, reference), [reference.outputs])
