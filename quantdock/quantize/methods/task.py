"""What the driver hands a method for each block."""

from dataclasses import dataclass

from quantdock.quantize.model.anatomy import Stage
from quantdock.quantize.model.block import Block
from quantdock.quantize.model.streams import Call
from quantdock.quantize.recipe import Recipe
from quantdock.quantize.rounding.grid import Precision


@dataclass(frozen=True)
class Task:
    """A method may change the block's dense tensors in place; the driver saves them.

    One that is given windows answers ``original`` before it changes anything, as `observe` does.
    """

    block: Block
    recipe: Recipe
    precisions: dict[str, Precision]  # the layers to quantize, by their names within the block
    original: list[Call]  # the block's input in the original model, for each window
    quantized: list[Call]  # its input after the blocks quantized so far

    def layers_of(self, *stages: Stage) -> list[str]:
        return [layer for stage in stages for layer in stage.layers if layer in self.precisions]
