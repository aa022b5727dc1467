"""Scales stored as [N, G] or coarser: one for a tensor, a channel, a group or a block."""

import math

import torch
from torch import Tensor

from quantdock.checkpoint.config.scheme import WHOLE, Scheme
from quantdock.checkpoint.formats.layer import Geometry, StoredLayer
from quantdock.errors import QuantdockError


def expect_floats(layer: StoredLayer, bits: int) -> Scheme:
    if layer.scheme.bits != bits:
        raise QuantdockError(f"its tensors hold FP{bits}, but the config says {layer.scheme}")
    return layer.scheme


def measure(
    layer: StoredLayer, suffix: str, dtypes: tuple[torch.dtype, ...], outputs: int, inputs: int
) -> Geometry:
    size = inputs if layer.scheme.group_size == WHOLE else min(layer.scheme.group_size, inputs)
    geometry = Geometry(layer.scheme.bits, size, outputs, inputs)
    expect_grid(layer, geometry, suffix, dtypes)
    return geometry


def expect_grid(
    layer: StoredLayer, geometry: Geometry, suffix: str, dtypes: tuple[torch.dtype, ...]
) -> None:
    shape, found = _grid(layer, geometry), layer.headers[suffix].shape
    is_flat = len(found) < 2 and math.prod(found) == math.prod(shape)
    is_spaced = found == (shape[0], 1, shape[1], 1)  # ModelOpt's blocks
    layer.expect(suffix, found if is_flat or is_spaced else shape, dtypes)


def by_row(stored: Tensor, layer: StoredLayer, geometry: Geometry) -> Tensor:
    """As [N, G]."""
    rows, grid = _rows(layer, geometry), stored.reshape(_grid(layer, geometry))
    return grid if rows == 1 else grid.repeat_interleave(rows, 0)[: geometry.out_features]


def _rows(layer: StoredLayer, geometry: Geometry) -> int:
    rows, outputs = layer.scheme.rows, geometry.out_features
    return outputs if rows == WHOLE else min(rows, outputs)


def _grid(layer: StoredLayer, geometry: Geometry) -> tuple[int, int]:
    return -(-geometry.out_features // _rows(layer, geometry)), geometry.groups
