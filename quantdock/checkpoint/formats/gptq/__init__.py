"""The GPTQ layout, which OmniQuant shares: codes packed along K, zero points along N."""

import math
from dataclasses import replace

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
from quantdock.checkpoint.store.damage import WAY_OUT
from quantdock.errors import DamagedFile, QuantdockError
from quantdock.weight import Weight
from quantdock.weight.packing import pack_bits, unpack_bits
from quantdock.weight.sharding import sort_into_groups

_WORDS = (*WORDS, torch.int16, torch.int8, torch.int64)  # GPTQModel's pack_dtype
_WIDTHS = (8, 4, 3, 2)
_LOST_INDEXES = 32  # groups may be uneven, but not by so many inputs


def measure(layer: StoredLayer) -> Geometry:
    groups, outputs = layer.matrix("scales")
    rows, zero_words = layer.matrix("qweight")[0], layer.matrix("qzeros")[1]
    dtype = layer.headers["qweight"].dtype
    layer.expect("qweight", (rows, outputs), _WORDS)
    word = 8 * dtype.itemsize
    known = (*_WIDTHS, layer.scheme.bits)  # AutoRound has 5 to 7
    widths = [bits for bits in known if -(-outputs * bits // word) == zero_words]
    if not widths:
        raise QuantdockError(
            f"qzeros is {zero_words} words wide, which fits {outputs} outputs at no width "
            "of 2, 3, 4 or 8 bits"
        )
    # A router's few outputs fill one word at any width; then g_idx or the config tells.
    listed = math.prod(layer.headers["g_idx"].shape) if has_group_index(layer) else 0
    fitting = [bits for bits in widths if listed * bits == rows * word]
    bits = layer.scheme.bits if layer.scheme.bits in (fitting or widths) else (fitting or widths)[0]
    layer.expect_bits(bits)
    inputs = rows * word // bits
    if 32 % bits and (inputs % 32 or outputs % 32 or word != 32):
        raise QuantdockError(
            f"{bits}-bit codes come 32 to {bits} int32 words, but qweight is {[rows, outputs]} "
            f"{dtype}"
        )
    if listed:
        layer.expect("g_idx", (inputs,), (torch.int32, torch.int64, torch.int16))
    index = group_index(layer, groups) if layer.group_size is None else None
    size = layer.stated_group_size(inputs, groups) if index is None else int(index.bincount().max())
    geometry = Geometry(bits, size, outputs, inputs)
    if index is None:
        layer.expect("scales", (geometry.groups, outputs), FLOATS)
    layer.expect("scales", (groups, outputs), FLOATS)
    layer.expect("qzeros", (groups, zero_words), (dtype,))
    return geometry


def has_group_index(layer: StoredLayer) -> bool:
    return "g_idx" in layer.headers and layer.headers["g_idx"].nbytes > 0


def group_index(layer: StoredLayer, groups: int) -> Tensor | None:
    """Each input's group; None where the file has none, or a placeholder of zeros."""
    if not has_group_index(layer):
        return None
    index = layer.load("g_idx").long()
    low, high = int(index.min()), int(index.max())
    if low < 0 or high >= groups:
        raise QuantdockError(f"g_idx runs from {low} to {high}, but there are {groups} groups")
    return index if high else None


def _check(layer: StoredLayer, geometry: Geometry) -> None:
    if layer.scheme.act_order and geometry.groups > 1 and not has_group_index(layer):
        raise QuantdockError("the config says desc_act, but its tensor g_idx is missing")


def _checked_group_index(layer: StoredLayer, geometry: Geometry) -> Tensor | None:
    index = group_index(layer, layer.headers["scales"].shape[0])
    if index is None and layer.scheme.act_order and geometry.groups > 1:
        raise DamagedFile(f"the config says desc_act, but its g_idx is all zeros: {WAY_OUT}")
    if index is not None and (index == 0).sum() >= geometry.group_size + _LOST_INDEXES:
        raise DamagedFile(f"its g_idx has a range of zeros: {WAY_OUT}")
    return index


def stored_zeros(layer: StoredLayer, geometry: Geometry) -> Tensor:
    """The fields of ``qzeros`` as they are, int16 [G, N]."""
    return unpack_bits(layer.load("qzeros"), geometry.bits)[:, : geometry.out_features].short()


def _true_zeros(layer: StoredLayer, geometry: Geometry) -> Tensor:
    fields, bits = stored_zeros(layer, geometry), geometry.bits
    if layer.variant == "v2":
        return fields
    zeros = fields + 1
    if layer.variant == "v1-borrow" and bits != 3:
        # GPTQModel subtracted its ones from whole words, so a 0 borrowed from the next field.
        per_word = 8 * layer.headers["qzeros"].dtype.itemsize // bits
        for i in range(1, per_word):
            above = zeros[:, i::per_word]
            above += zeros[:, i - 1 :: per_word][:, : above.shape[1]] >> bits
    return zeros % (1 << bits) if layer.variant == "v1-borrow" else zeros


def read(layer: StoredLayer, geometry: Geometry) -> Weight:
    scales = narrowed(layer.load("scales").T)
    codes = unpack_bits(layer.load("qweight").T, geometry.bits)
    weight = geometry.weight(codes, scales, zeros=_true_zeros(layer, geometry).T.contiguous())
    index = _checked_group_index(layer, geometry)
    return weight if index is None else sort_into_groups(weight, index)


def _from_planes(words: Tensor, bits: int) -> Tensor:
    """The usual words, from planes: of 32 codes, the low two bits, and then the third."""
    blocks = words.unflatten(-1, (-1, bits))
    values = unpack_bits(blocks[..., :2], 2) | unpack_bits(blocks[..., 2:], 1) << 2
    return pack_bits(values.flatten(-2), bits)


def _read_planar(layer: StoredLayer, geometry: Geometry) -> Weight:
    """GPTQModel's ``gptq_p``, which is ``gptq_v2`` at every width that divides a word."""

    def load(suffix: str) -> Tensor:
        tensor = layer.load(suffix)
        if 32 % geometry.bits and suffix == "qweight":
            return _from_planes(tensor.T, geometry.bits).T
        if 32 % geometry.bits and suffix == "qzeros":
            return _from_planes(tensor, geometry.bits)
        return tensor

    return read(replace(layer, load=load, variant="v2"), geometry)


def refusals(weight: Weight, *, v2: bool) -> list[str]:
    reasons = affine_refusals(weight, lowest_zero=0 if v2 else 1)
    if weight.bits not in _WIDTHS:
        reasons.append(f"it has {weight.bits} bits, not 2, 3, 4 or 8")
    if weight.in_features * weight.bits % 32 or (weight.bits == 3 and weight.out_features % 32):
        reasons.append(f"its shape does not fill whole words at {weight.bits} bits")
    return reasons


def write(weight: Weight, *, v2: bool) -> dict[str, Tensor]:
    assert weight.zeros is not None
    columns = weight.column_of_input()
    codes = weight.codes if weight.gather is None else weight.codes[:, columns]
    return {
        "qweight": pack_bits(codes, weight.bits).T,
        "qzeros": pack_bits(weight.zeros.T - (0 if v2 else 1), weight.bits),
        "scales": weight.scales.T,
        "g_idx": (columns // weight.group_size).int(),
    }


FORMAT = Format(
    "GPTQ",
    ("qweight", "qzeros", "scales"),
    measure,
    read,
    ("g_idx",),
    resembles=lambda held: "qweight" in held or "qzeros" in held,
    check=_check,
    group_index=_checked_group_index,
)
PLANAR = replace(FORMAT, title="GPTQ planar", read=_read_planar, resembles=lambda _: False)
