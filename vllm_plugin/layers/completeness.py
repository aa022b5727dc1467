"""What a model took from a checkpoint's packed layers, to notice what it silently left."""

from collections import Counter
from collections.abc import Iterable

from quantdock.checkpoint.read.stream import PackedLayer
from quantdock.errors import QuantdockError
from quantdock.hosting.packed_view import Part


class CompletenessCheck:
    def __init__(self) -> None:
        self.source = "the checkpoint"
        self._rows: Counter[str] = Counter()
        self._layers: dict[str, PackedLayer] = {}

    def record(self, parts: Iterable[Part], *, has_bias: bool) -> None:
        """vLLM drops the bias of a layer that has none, whatever it holds."""
        for part in parts:
            checkpoint, name = part.layer.checkpoint, part.layer.name
            if not has_bias and f"{name}.bias" in checkpoint.files.headers:
                checkpoint.drop_unplaced([f"{name}.bias"])
            self._rows[name] += len(part.rows)
            self._layers[name] = PackedLayer(checkpoint, name, {})

    def close(self, ranks: int) -> None:
        """vLLM cuts what it needs from a layer that is too tall, and says nothing."""
        rows, self._rows = self._rows, Counter()
        for name, taken in rows.items():
            if taken * ranks < self._layers[name].info.out_features:
                raise misfit(self._layers[name], "fewer outputs")

    def missing(self, what: str) -> QuantdockError:
        return QuantdockError(
            f"{self.source}: no tensor gives {what}: the checkpoint is incomplete, or is not the "
            "model in config.json"
        )


def misfit(layer: PackedLayer, expected: str) -> QuantdockError:
    return QuantdockError(
        f"{layer.checkpoint.folder}: layer {layer.name} has {layer.info.out_features} outputs and "
        f"{layer.info.in_features} inputs, but the model in config.json has {expected}"
    )
