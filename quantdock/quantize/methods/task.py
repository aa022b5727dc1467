"""What the driver hands a method for each block."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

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
    output_moments: Mapping[str, list[Tensor]] = field(default_factory=dict)  # by whole names

    def output_moments_of(self, layers: Iterable[str]) -> list[Tensor]:
        """For their rows together, if each has them."""
        found = [self.output_moments.get(f"{self.block.name}.{layer}", []) for layer in layers]
        return [block for blocks in found for block in blocks] if all(found) else []

    def layers_of(self, *stages: Stage) -> list[str]:
        return [layer for stage in stages for layer in stage.layers if layer in self.precisions]
