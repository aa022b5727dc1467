"""Equivalent transformations: move a scale per channel from a layer's input into its weights.

Every function maps a block's tensors, by name, to others that compute the same thing. They are
differentiable, and work in whatever dtype they are given.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantdock.errors import QuantdockError

Tensors = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Fold:
    """A way to scale the inputs of some layers that leaves the block's output as it is."""

    producer: str  # the norm or layer whose last ``channels`` outputs absorb the inverse
    readers: tuple[str, ...]  # all that read those outputs, dense ones such as routers too
    channels: int
    repeats: int = 1  # how often the readers' inputs hold each head of ``head_dim`` channels
    head_dim: int = 1
    offset: float = 0.0  # Gemma's norms multiply by 1 + weight


@dataclass(frozen=True)
class QueryKey:
    query: str
    key: str
    head_dim: int
    tied_channels: int | None = None  # that must share a scale: 2 if rotary, None if it cannot fold


def per_column(scale: Tensor, fold: Fold | None) -> Tensor:
    """From a value for each of the producer's channels to one for each input of the readers."""
    return scale if fold is None else _repeat_heads(scale, fold.repeats, fold.head_dim)


def per_channel(values: Tensor, fold: Fold | None) -> Tensor:
    """Average over the readers' inputs that come from one channel."""
    if fold is None or fold.repeats == 1:
        return values
    return values.view(-1, fold.repeats, fold.head_dim).mean(1).flatten()


def _repeat_heads(scale: Tensor, repeats: int, head_dim: int) -> Tensor:
    if repeats == 1:
        return scale
    return scale.view(-1, 1, head_dim).expand(-1, repeats, -1).flatten()


def _divide_outputs(tensors: Tensors, name: str, scale: Tensor, offset: float = 0.0) -> Tensors:
    """The last ones, as a fused layer has its values, or its up projection, there."""
    weight = tensors[f"{name}.weight"]
    scale = torch.nn.functional.pad(scale, (len(weight) - len(scale), 0), value=1.0)
    weight = weight / scale[:, None] if weight.ndim == 2 else (weight + offset) / scale - offset
    changed = {f"{name}.weight": weight}
    if (bias := tensors.get(f"{name}.bias")) is not None:
        changed[f"{name}.bias"] = bias / scale
    return changed


def fold_scale(tensors: Tensors, fold: Fold, scale: Tensor) -> Tensors:
    """Divide the readers' input by a scale, which has one entry for each channel."""
    columns = per_column(scale, fold)
    readers = {f"{name}.weight": tensors[f"{name}.weight"] * columns for name in fold.readers}
    return tensors | _divide_outputs(tensors, fold.producer, scale, fold.offset) | readers


def fold_shift(tensors: Tensors, fold: Fold, shift: Tensor) -> Tensors:
    """Subtract a shift from the readers' input and add its effect to their biases."""
    for name in (fold.producer, *fold.readers):
        if f"{name}.bias" not in tensors:
            raise QuantdockError(
                f"a learned shift needs a bias in {name}, and this model has none; "
                "use parameters that were trained for weights only"
            )
    columns = per_column(shift, fold)
    changed = {f"{fold.producer}.bias": tensors[f"{fold.producer}.bias"] - shift}
    for name in fold.readers:
        changed[f"{name}.bias"] = tensors[f"{name}.bias"] + tensors[f"{name}.weight"] @ columns
    return tensors | changed


def fold_query_key(tensors: Tensors, pair: QueryKey, scale: Tensor) -> Tensors:
    """Multiply the keys by a scale and divide the queries that meet them."""
    repeats = len(tensors[f"{pair.query}.weight"]) // len(scale)
    changed = _divide_outputs(tensors, pair.query, _repeat_heads(scale, repeats, pair.head_dim))
    changed[f"{pair.key}.weight"] = tensors[f"{pair.key}.weight"] * scale[:, None]
    if (bias := tensors.get(f"{pair.key}.bias")) is not None:
        changed[f"{pair.key}.bias"] = bias * scale
    return tensors | changed


def per_key_channel(scale: Tensor, pair: QueryKey) -> Tensor:
    """Give one value to channels i and i + head_dim / 2, where rotary embeddings mix them."""
    assert pair.tied_channels is not None
    return _repeat_heads(scale, pair.tied_channels, pair.head_dim // pair.tied_channels)
