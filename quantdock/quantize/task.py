"""What the driver hands a method for each block, and what it gets back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from quantdock.quantize.model import DecoderBlock
from quantdock.quantize.recipe import Recipe
from quantdock.weight import Weight


class Scheme(NamedTuple):
    bits: int
    group_size: int  # never -1, and at most the layer's inputs


@dataclass(frozen=True)
class Task:
    """A method may change the block's dense tensors in place; the driver saves them."""

    block: DecoderBlock
    recipe: Recipe
    schemes: dict[str, Scheme]  # the layers to quantize, by their names within the block
    original: list[Tensor]  # the block's input in the original model, [1, T, D] a window
    quantized: list[Tensor]  # its input after the blocks quantized so far


@dataclass(frozen=True)
class Result:
    weights: dict[str, Weight]
    original: list[Tensor] = field(default_factory=list)  # the original block's outputs
