"""The quantization methods. Each turns one block's ``Task`` into its packed layers."""

from collections.abc import Callable

from quantdock.quantize.methods import awq, omniquant, rotorquant, rtn
from quantdock.quantize.methods.task import Task
from quantdock.weight import Weight

Method = Callable[[Task], dict[str, Weight]]
METHODS: dict[str, Method] = {
    "omniquant": omniquant.quantize_block,
    "rotorquant": rotorquant.quantize_block,
    "awq": awq.quantize_block,
    "rtn": rtn.quantize_block,
}
