"""compressed-tensors' integers: signed codes and zero points, as [N, K] and [N, G].

Packed ones are stored plus ``2 ** (bits - 1)``, which makes them our codes and true zero points.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from quantdock.checkpoint.config.scheme import WHOLE, Scheme
from quantdock.checkpoint.formats import floats, scales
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
from quantdock.errors import DamagedFile, QuantdockError, UnsupportedFormat
from quantdock.weight import Weight
from quantdock.weight.packing import pack_bits, unpack_bits
from quantdock.weight.sharding import COLUMN_BLOCK, in_smaller_groups, sort_into_groups

_ZEROS, _GROUPS = "weight_zero_point", "weight_g_idx"
_INDEXES = (torch.int32, torch.int64)


def word_count(values: int, bits: int, straddles: bool) -> int:
    """Older releases put a whole number of values in each word, and left the other bits unused."""
    return -(-values * bits // 32) if straddles else -(-values // (32 // bits))


def _straddles(layer: StoredLayer, bits: int, inputs: int) -> bool:
    words = layer.matrix("weight_packed")[1]
    fitting = [each for each in (True, False) if word_count(inputs, bits, each) == words]
    if not fitting:
        raise QuantdockError(
            f"weight_packed is {words} words wide, which does not fit {inputs} inputs at the "
            f"{bits} bits that the config says"
        )
    if len(fitting) > 1 and 32 % bits:
        raise QuantdockError(f"{inputs} inputs of {bits} bits fit both the old and the new packing")
    return fitting[0]


def _unpack(words: Tensor, bits: int, count: int, straddles: bool) -> Tensor:
    """Along the last axis."""
    words = words.view(torch.int32)
    if straddles:
        whole_runs = -words.shape[-1] % (bits // math.gcd(bits, 32))
        values = unpack_bits(torch.nn.functional.pad(words, (0, whole_runs)), bits)
    else:
        fields = [(words >> shift).to(torch.uint8) for shift in range(0, 33 - bits, bits)]
        values = torch.stack(fields, -1).flatten(-2) & ((1 << bits) - 1)
    return values[..., :count].contiguous()


def _pack(values: Tensor, bits: int) -> Tensor:
    return pack_bits(values, bits)[..., : word_count(values.shape[-1], bits, straddles=True)]


def _measure_packed(layer: StoredLayer) -> Geometry:
    bits = layer.scheme.bits
    if len(layer.headers["weight_packed"].shape) == 3:
        raise UnsupportedFormat("experts that are packed as one stacked tensor are not supported")
    rows, words = layer.matrix("weight_packed")
    outputs, inputs = rows, words * 32 // bits
    if "weight_shape" in layer.headers:
        layer.expect("weight_shape", (2,), _INDEXES)
        outputs, inputs = layer.load("weight_shape").tolist()
    elif 32 % bits:
        raise QuantdockError("the tensor weight_shape is missing")
    layer.expect("weight_packed", (outputs, words), WORDS)
    return _measure_groups(layer, outputs, inputs, _straddles(layer, bits, inputs))


def _measure_plain(layer: StoredLayer) -> Geometry:
    outputs, inputs = layer.matrix("weight")
    return _measure_groups(layer, outputs, inputs, straddles=True)


def _measure_groups(layer: StoredLayer, outputs: int, inputs: int, straddles: bool) -> Geometry:
    geometry = scales.measure(layer, "weight_scale", FLOATS, outputs, inputs)
    if (zeros := layer.headers.get(_ZEROS)) and zeros.dtype in WORDS:
        words = word_count(outputs, geometry.bits, straddles)
        layer.expect(_ZEROS, (words, geometry.groups), WORDS)
    elif zeros:
        scales.expect_grid(layer, geometry, _ZEROS, (torch.int8,))
    if _GROUPS in layer.headers:
        layer.expect(_GROUPS, (inputs,), _INDEXES)
    return geometry


def check_promises(layer: StoredLayer, _: Geometry) -> None:
    """A tensor that has gone missing must not pass for another group's settings."""
    if layer.scheme.has_zeros and _ZEROS not in layer.headers:
        raise DamagedFile(f"the config says it is not symmetric, but {_ZEROS} is missing")
    if layer.scheme.act_order and _GROUPS not in layer.headers:
        raise DamagedFile(f"the config says actorder is group, but {_GROUPS} is missing")


def group_index(layer: StoredLayer, geometry: Geometry) -> Tensor | None:
    """Each input's group; None where the file has none, or a placeholder of -1."""
    if _GROUPS not in layer.headers or ((index := layer.load(_GROUPS).long()) == -1).all():
        return None
    if (
        int(index.min()) < 0
        or (index.bincount() > geometry.group_size).any()
        or int(index.max()) >= geometry.groups
    ):
        raise QuantdockError(
            f"{_GROUPS} does not make {geometry.groups} groups of {geometry.group_size}"
        )
    return index


def _weight(layer: StoredLayer, geometry: Geometry, codes: Tensor, straddles: bool) -> Weight:
    bits, outputs = geometry.bits, geometry.out_features
    middle = 1 << (bits - 1)
    by_row = scales.by_row(narrowed(layer.load("weight_scale")), layer, geometry)
    if _ZEROS not in layer.headers:
        zeros = torch.full_like(by_row, middle, dtype=torch.int16)
    elif layer.headers[_ZEROS].dtype in WORDS:
        zeros = _unpack(layer.load(_ZEROS).T.contiguous(), bits, outputs, straddles).T.short()
    else:
        zeros = _unsigned(scales.by_row(layer.load(_ZEROS), layer, geometry), bits, _ZEROS)
    weight = geometry.weight(codes, by_row.contiguous(), zeros=zeros.short().contiguous())
    index = group_index(layer, geometry)
    return weight if index is None else sort_into_groups(weight, index)


def _unsigned(signed: Tensor, bits: int, suffix: str) -> Tensor:
    middle = 1 << (bits - 1)
    if int(signed.min()) < -middle or int(signed.max()) >= middle:
        raise QuantdockError(f"{suffix} holds numbers beyond the {bits} bits that the config says")
    return signed.view(torch.uint8) + middle


def _read_packed(layer: StoredLayer, geometry: Geometry) -> Weight:
    bits, inputs = geometry.bits, geometry.in_features
    straddles = _straddles(layer, bits, inputs)
    codes = _unpack(layer.load("weight_packed"), bits, inputs, straddles)
    return _weight(layer, geometry, codes, straddles)


def _read_plain(layer: StoredLayer, geometry: Geometry) -> Weight:
    codes = _unsigned(layer.load("weight"), geometry.bits, "weight")
    return _weight(layer, geometry, codes, straddles=True)


def _is_plain(headers: Mapping[str, Header]) -> bool:
    return "weight" in headers and headers["weight"].dtype == torch.int8


def _in_whole_groups(weight: Weight) -> Weight:
    """The library has no short last group, but smaller groups can repeat the same scales."""
    size = math.gcd(weight.group_size, weight.in_features)
    if size == weight.group_size or size % COLUMN_BLOCK or weight.zeros is None:
        return weight
    return in_smaller_groups(weight, size)


def scheme_of(weight: Weight) -> Scheme:
    """As ``write`` stores it."""
    if weight.layout.has_floats:
        return floats.scheme_of(weight)
    weight = _in_whole_groups(weight)
    size = WHOLE if weight.group_size == weight.in_features else weight.group_size
    return Scheme(
        weight.bits, size, has_zeros=not weight.is_symmetric, act_order=weight.gather is not None
    )


def refusals(weight: Weight) -> list[str]:
    if weight.layout.has_floats:
        return floats.refusals(weight)
    reasons = affine_refusals(weight, lowest_zero=0)
    if weight.gather is not None:
        reasons.append("it uses activation order, which compressed-tensors no longer reads")
    elif weight.columns % _in_whole_groups(weight).group_size:
        reasons.append(f"its group size {weight.group_size} does not divide its inputs")
    return reasons


def packed_zeros(weight: Weight) -> Tensor:
    assert weight.zeros is not None
    return _pack(weight.zeros.T.contiguous(), weight.bits).T


def write(weight: Weight) -> dict[str, Tensor]:
    if weight.layout.has_floats:
        return floats.write(weight)
    weight = _in_whole_groups(weight)
    columns = weight.column_of_input()
    codes = weight.codes if weight.gather is None else weight.codes[:, columns]
    tensors = {
        "weight_packed": _pack(codes, weight.bits),
        "weight_scale": weight.scales,
        "weight_shape": torch.tensor([weight.out_features, weight.in_features], device="cpu"),
    }
    if not weight.is_symmetric:
        tensors[_ZEROS] = packed_zeros(weight)
    if weight.gather is not None:
        tensors[_GROUPS] = (columns // weight.group_size).int()
    return tensors


PACKED = Format(
    "compressed-tensors",
    ("weight_packed", "weight_scale"),
    _measure_packed,
    _read_packed,
    ("weight_shape", _ZEROS, _GROUPS),
    scales=("weight_scale",),
    check=check_promises,
    group_index=group_index,
    keeps_token_rows=True,
    describes_zero_points=False,
)
PLAIN = replace(
    PACKED,
    required=("weight", "weight_scale"),
    measure=_measure_plain,
    read=_read_plain,
    optional=(_ZEROS, _GROUPS),
    recognises=_is_plain,
)
