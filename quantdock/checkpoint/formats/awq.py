"""AutoAWQ's and llm-awq's 4-bit layouts. Zero points are stored as they are."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from quantdock.checkpoint.config.scheme import WHOLE, Scheme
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
from quantdock.weight.packing import pack_bits, round_up, unpack_bits

_TENSORS = ("qweight", "qzeros", "scales")
_OFFSETS = ("qzeros", "scaled_zeros")  # AutoAWQ's name and llm-awq's, for -scale * zero


def _weight(geometry: Geometry, codes: Tensor, scales: Tensor, zeros: Tensor) -> Weight:
    """From [N, K] codes, and scales and zeros that may be padded beyond G."""
    scales, zeros = narrowed(scales[:, : geometry.groups]), zeros[:, : geometry.groups]
    return geometry.weight(codes.contiguous(), scales, zeros=zeros.short().contiguous())


def _unpack_gemm(words: Tensor) -> Tensor:
    """A word holds its even columns, then its odd ones."""
    return unpack_bits(words, 4).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T


def _pack_gemm(values: Tensor) -> Tensor:
    return pack_bits(values.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)


def _measure_gemm(layer: StoredLayer) -> Geometry:
    layer.expect_bits(4)
    inputs, words = layer.matrix("qweight")
    geometry = Geometry(
        4, layer.whole_group_size(inputs, layer.matrix("scales")[0]), 8 * words, inputs
    )
    layer.expect("qweight", (inputs, words), WORDS)
    layer.expect("scales", (geometry.groups, 8 * words), FLOATS)
    layer.expect("qzeros", (geometry.groups, words), WORDS)
    return geometry


def _read_gemm(layer: StoredLayer, geometry: Geometry) -> Weight:
    codes, zeros = _unpack_gemm(layer.load("qweight")), _unpack_gemm(layer.load("qzeros"))
    return _weight(geometry, codes, layer.load("scales").T, zeros)


def _padded_geometry(layer: StoredLayer, outputs: int, inputs: int) -> tuple[Geometry, int]:
    """The GEMV layouts pad their groups, so only the config knows how many are real."""
    if layer.group_size is None:
        raise QuantdockError("the GEMV layouts need group_size in the config")
    geometry = Geometry(4, layer.whole_group_size(inputs, 1), outputs, inputs)
    multiple = 8 * max(1, 128 // geometry.group_size if layer.group_size != -1 else 1)
    return geometry, round_up(geometry.groups, multiple)


def _check_padding(scales: Tensor, geometry: Geometry) -> Tensor:
    """Padding hides a wrong group size from the shapes, but not from the values."""
    if scales[:, geometry.groups :].any() or not scales[:, geometry.groups - 1].any():
        raise QuantdockError(
            f"its scales do not make {geometry.groups} groups of {geometry.group_size}, as the "
            "config says"
        )
    return scales


def _measure_gemv(layer: StoredLayer) -> Geometry:
    outputs, words = layer.matrix("qweight")
    geometry, padded = _padded_geometry(layer, outputs, 8 * words)
    layer.expect("qweight", (outputs, words), WORDS)
    layer.expect("scales", (outputs, padded), FLOATS)
    layer.expect("qzeros", (outputs, padded // 8), WORDS)
    return geometry


def _read_gemv(layer: StoredLayer, geometry: Geometry) -> Weight:
    codes, zeros = unpack_bits(layer.load("qweight"), 4), unpack_bits(layer.load("qzeros"), 4)
    return _weight(geometry, codes, _check_padding(layer.load("scales"), geometry), zeros)


def _measure_gemv_fast(layer: StoredLayer) -> Geometry:
    rows, inputs = layer.matrix("qweight")
    if layer.group_size is None:  # llm-awq saves no config, but its padding is all zeros
        layer.matrix("scales")
        groups = max(1, int(layer.load("scales").any(1).sum()))
        size = layer.stated_group_size(inputs, groups)
        layer = replace(layer, scheme=Scheme(4, size if groups > 1 or size < 128 else WHOLE))
    geometry, padded = _padded_geometry(layer, 4 * rows, inputs)
    layer.expect("qweight", (rows, round_up(inputs, 64)), (torch.int16,))
    layer.expect("scales", (padded, 4 * rows), FLOATS)
    layer.expect(layer.one_of(_OFFSETS), (padded, 4 * rows), FLOATS)
    return geometry


def _read_gemv_fast(layer: StoredLayer, geometry: Geometry) -> Weight:
    # Axes: n // 4, k // 64, n % 4, k // 32 % 2, k % 8 // 2, k % 2, k % 32 // 8.
    nibbles = unpack_bits(layer.load("qweight"), 4).unflatten(1, (-1, 4, 2, 4, 2, 4))
    codes = nibbles.permute(0, 2, 1, 3, 6, 4, 5).reshape(geometry.out_features, -1)
    scales = narrowed(_check_padding(layer.load("scales").T, geometry))
    offsets = layer.load(name := layer.one_of(_OFFSETS)).T.float()
    exact = torch.where((scales == 0) & (offsets == 0), 0, -offsets / scales.float())
    zeros = exact.round()
    # Rounding the product to bfloat16 moves it by up to 15 / 256 of a step.
    if not ((zeros >= 0) & (zeros <= 15) & ((exact - zeros).abs() < 0.07)).all():
        raise QuantdockError(f"{name} does not hold -scale * zero for zero points from 0 to 15")
    return _weight(geometry, codes, scales, zeros)


def refusals(weight: Weight) -> list[str]:
    checks = {
        f"it has {weight.bits} bits, not 4": weight.bits != 4,
        "it uses activation order": weight.gather is not None,
        f"its group size {weight.group_size} does not divide its inputs": weight.columns
        % weight.group_size,
        "its outputs are not a multiple of 8": weight.out_features % 8,
    }
    return affine_refusals(weight, lowest_zero=0) + [
        why for why, failed in checks.items() if failed
    ]


def write(weight: Weight) -> dict[str, Tensor]:
    """The GEMM layout, which every AWQ reader knows."""
    assert weight.zeros is not None
    return {
        "qweight": _pack_gemm(weight.codes),
        "qzeros": _pack_gemm(weight.zeros),
        "scales": weight.scales.T,
    }


def _is_gemm(held: Mapping[str, Header]) -> bool:
    """GPTQ has the same names, but its codes are as wide as its scales."""
    codes, scales = held.get("qweight"), held.get("scales")
    return bool(codes and scales and tuple(8 * n for n in codes.shape[1:]) == scales.shape[1:])


GEMM = Format("AWQ GEMM", _TENSORS, _measure_gemm, _read_gemm, resembles=_is_gemm)
GEMV = Format("AWQ GEMV", _TENSORS, _measure_gemv, _read_gemv)
GEMV_FAST = Format(
    "AWQ GEMV-fast",
    ("qweight", "scales"),
    _measure_gemv_fast,
    _read_gemv_fast,
    _OFFSETS,
    resembles=lambda held: "scaled_zeros" in held,
)
