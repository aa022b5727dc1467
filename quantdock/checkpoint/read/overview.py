"""What a checkpoint weighs, and which engines load it."""

from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Self

from quantdock.checkpoint.read.reader import Checkpoint


@dataclass(frozen=True)
class Sizes:
    packed_bytes: int
    dense_bytes: int  # of the tensors that are not packed
    packed_weights: int

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        layers, headers = checkpoint.layers.values(), checkpoint.files.headers
        return cls(
            sum(layer.nbytes for layer in layers),
            sum(headers[name].nbytes for name in checkpoint.dense_names),
            sum(layer.in_features * layer.out_features for layer in layers),
        )

    @property
    def total_bytes(self) -> int:
        return self.packed_bytes + self.dense_bytes

    @property
    def bits_per_weight(self) -> float:
        """Of the packed layers, with everything that they store."""
        return 8 * self.packed_bytes / self.packed_weights

    @property
    def saving(self) -> float:
        """The share of the size that is gone, against 16 bits for each packed weight."""
        return 1 - self.total_bytes / (self.dense_bytes + 2 * self.packed_weights)


def refusals_of_engines_alone(checkpoint: Checkpoint) -> dict[str, str | None]:
    """For each engine, why it needs quantdock; None if it does not. Its own adapter answers."""
    engines = sorted(entry_points(group="quantdock.engines_alone"), key=lambda e: e.name != "vLLM")
    return {engine.name: engine.load()(checkpoint) for engine in engines}
