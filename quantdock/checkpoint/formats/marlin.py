"""The legacy Marlin checkpoint: 4 bits, zero point 8, in tensor-core order."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from quantdock.checkpoint.formats.layer import (
    FLOATS,
    WORDS,
    Format,
    Geometry,
    StoredLayer,
    affine_refusals,
    narrowed,
)
from quantdock.checkpoint.store.tensors import Header
from quantdock.errors import QuantdockError
from quantdock.weight import Weight
from quantdock.weight.packing import pack_bits, unpack_bits

ZERO = 8

# A tile of 16 inputs by 64 outputs is stored along the axes
#   k // 16, n // 64, n % 8, k % 8 // 2, n % 64 // 16, k % 2, n % 16 // 8, k % 16 // 8.
_STORED_TILE = (8, 4, 4, 2, 2, 2)
_TO_MATRIX = (1, 4, 6, 2, 0, 7, 3, 5)
_TO_STORED = tuple(_TO_MATRIX.index(axis) for axis in range(8))


def _swap_scale_order(scales: Tensor) -> Tensor:
    """Its own inverse. The order depends on the number of groups, not on the configured size."""
    tile = (4, 4, 2) if len(scales) == 1 else (8, 8)
    return scales.unflatten(1, (-1, *tile)).transpose(2, 3).flatten(1)


def _measure(codes: str, scales: str, layer: StoredLayer) -> Geometry:
    rows, words = layer.matrix(codes)
    if words % 128:
        raise QuantdockError(
            f"{codes} is {words} words wide, which is no whole number of Marlin tiles"
        )
    inputs, outputs = 16 * rows, words // 2
    geometry = Geometry(4, layer.whole_group_size(inputs, layer.matrix(scales)[0]), outputs, inputs)
    layer.expect(codes, (rows, words), WORDS)
    layer.expect(scales, (geometry.groups, outputs), FLOATS)
    return geometry


def _read(codes: str, scales: str, layer: StoredLayer, geometry: Geometry) -> Weight:
    tiles = unpack_bits(layer.load(codes), 4).unflatten(1, (-1, *_STORED_TILE))
    matrix = tiles.permute(_TO_MATRIX).reshape(geometry.out_features, geometry.in_features)
    steps = narrowed(_swap_scale_order(layer.load(scales)).T)
    zeros = torch.full_like(steps, ZERO, dtype=torch.int16)
    return geometry.weight(matrix, steps, zeros=zeros)


def refusals(weight: Weight) -> list[str]:
    if weight.zeros is None:
        return affine_refusals(weight, lowest_zero=0)
    middle = 1 << (weight.bits - 1)
    checks = {
        f"it has {weight.bits} bits, not 4": weight.bits != 4,
        f"its group size is {weight.group_size}, not 128 or -1": weight.group_size
        not in (128, weight.columns),
        f"it is not symmetric (not every zero point is {middle})": (weight.zeros != middle).any(),
        "it uses activation order": weight.gather is not None,
        "its inputs are not a multiple of 128": weight.in_features % 128,
        "its outputs are not a multiple of 256": weight.out_features % 256,
        "its scales do not fit float16 exactly": weight.scales.dtype != torch.float16,
    }
    return [why for why, failed in checks.items() if failed]


def write(weight: Weight) -> dict[str, Tensor]:
    rows = weight.in_features // 16
    tiles = weight.codes.reshape(-1, 4, 2, 8, rows, 2, 4, 2).permute(_TO_STORED)
    return {"B": pack_bits(tiles.reshape(rows, -1), 4), "s": _swap_scale_order(weight.scales.T)}


def _format(title: str, codes: str, scales: str) -> Format:
    measure, read = partial(_measure, codes, scales), partial(_read, codes, scales)
    return Format(title, (codes, scales), measure, read, optional=("workspace",), scales=(scales,))


def _is_legacy(held: Mapping[str, Header]) -> bool:
    return "B" in held and held["B"].dtype == torch.int32 and "s" in held


LEGACY = replace(_format("Marlin", "B", "s"), resembles=_is_legacy)
AUTOAWQ = _format("AWQ Marlin", "qweight", "scales")
