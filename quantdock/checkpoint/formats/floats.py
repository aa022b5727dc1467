"""Layers of FP8, NVFP4 and MXFP4, under the names that their writers give the tensors."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from quantdock.checkpoint.config.scheme import WHOLE, Scheme
from quantdock.checkpoint.formats import scales
from quantdock.checkpoint.formats.layer import (
    FLOATS,
    Format,
    Geometry,
    StoredLayer,
    narrowed,
)
from quantdock.checkpoint.store import damage
from quantdock.checkpoint.store.tensors import Header
from quantdock.errors import QuantdockError
from quantdock.weight import FP8, MXFP4, NVFP4, Weight, floats
from quantdock.weight.packing import unpack_bits

_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
# Despite its name, weight_scale_inv multiplies, like the others.
_FP8_SCALES = ("weight_scale", "weight_scale_inv", "scale", "qscale_weight")
_DIVISOR, _FACTOR = "weight_global_scale", "weight_scale_2"  # of NVFP4; the second is ModelOpt's
_ZEROS = "weight_zero_point"  # some releases saved one of zeros


def _check_no_zero_points(layer: StoredLayer) -> None:
    if _ZEROS in layer.headers and layer.load(_ZEROS).float().any():
        raise QuantdockError(f"{_ZEROS} is not zero, but floats have no zero points")


def _measure_fp8(layer: StoredLayer) -> Geometry:
    scheme = scales.expect_floats(layer, 8)
    dtypes = (*FLOATS, *(_EXPONENTS if scheme.has_exponents else _EXPONENTS[1:]))
    outputs, inputs = layer.matrix("weight")
    return scales.measure(layer, layer.one_of(_FP8_SCALES), dtypes, outputs, inputs)


def _read_fp8(layer: StoredLayer, geometry: Geometry) -> Weight:
    _check_no_zero_points(layer)
    damage.check_finite("its weight", layer.load("weight"))
    codes = layer.load("weight").view(torch.uint8)
    stored = layer.load(suffix := layer.one_of(_FP8_SCALES))
    if stored.dtype in _EXPONENTS:
        damage.check_finite(suffix, stored := floats.mxfp4_scales(stored))
    by_row = scales.by_row(narrowed(stored).float(), layer, geometry).contiguous()
    return geometry.weight(codes, by_row, codebook=floats.float_codebook(8, codes.device))


def _fp4_codes(headers: Mapping[str, Header]) -> str:
    return "weight_packed" if "weight_packed" in headers else "weight"


def _measure_fp4(layer: StoredLayer, size: int, dtypes: tuple[torch.dtype, ...]) -> Geometry:
    if (scheme := scales.expect_floats(layer, 4)).group_size != size:
        raise QuantdockError(
            f"its weight_scale is for groups of {size}, but the config says {scheme}"
        )
    outputs, pairs = layer.matrix(_fp4_codes(layer.headers))
    return scales.measure(layer, "weight_scale", dtypes, outputs, 2 * pairs)


def _fp4(layer: StoredLayer, geometry: Geometry, by_row: Tensor, divisors: Tensor | None) -> Weight:
    _check_no_zero_points(layer)
    damage.check_finite("weight_scale", by_row)
    codes = unpack_bits(layer.load(_fp4_codes(layer.headers)), 4)
    codebook = floats.float_codebook(4, codes.device)
    return geometry.weight(codes, by_row, codebook=codebook, divisors=divisors)


def _measure_nvfp4(layer: StoredLayer) -> Geometry:
    name = _DIVISOR if _DIVISOR in layer.headers else _FACTOR
    layer.expect(name, (1,) * len(layer.headers[name].shape), FLOATS)
    return _measure_fp4(layer, floats.NVFP4_GROUP, (floats.E4M3,))


def _read_nvfp4(layer: StoredLayer, geometry: Geometry) -> Weight:
    stored = scales.by_row(layer.load("weight_scale").view(torch.uint8), layer, geometry)
    name = _DIVISOR if _DIVISOR in layer.headers else _FACTOR
    divisor = layer.load(name).float().reshape(1)
    divisor = divisor if name == _DIVISOR else 1 / divisor
    if not 0 < float(divisor) < torch.inf:
        raise QuantdockError(f"its {name} is not positive")
    divisors = divisor.repeat(geometry.out_features)
    return _fp4(layer, geometry, floats.nvfp4_scales(stored, divisors), divisors)


def _measure_mxfp4(layer: StoredLayer) -> Geometry:
    return _measure_fp4(layer, floats.MXFP4_GROUP, _EXPONENTS)


def _read_mxfp4(layer: StoredLayer, geometry: Geometry) -> Weight:
    stored = floats.mxfp4_scales(layer.load("weight_scale"))
    return _fp4(layer, geometry, scales.by_row(stored, layer, geometry), None)


def _is_fp8(headers: Mapping[str, Header]) -> bool:
    codes = headers.get("weight")
    return codes is not None and codes.dtype == floats.E4M3 and len(codes.shape) == 2


def _is_fp4(headers: Mapping[str, Header], codes: str = "weight_packed") -> bool:
    return codes in headers and headers[codes].dtype == torch.uint8


def _is_nvfp4(headers: Mapping[str, Header], codes: str = "weight_packed") -> bool:
    scale = headers.get("weight_scale")
    return _is_fp4(headers, codes) and scale is not None and scale.dtype == floats.E4M3


def scheme_of(weight: Weight) -> Scheme:
    """The coarsest form of its scales that stock engines have a kernel for."""
    size = weight.group_size
    if weight.decoding != FP8:
        return Scheme(
            4, floats.NVFP4_GROUP if weight.decoding == NVFP4 else floats.MXFP4_GROUP, True
        )
    if size == weight.in_features:
        return Scheme(8, WHOLE, is_float=True)
    first_rows = weight.scales[::size].repeat_interleave(size, 0)[: weight.out_features]
    return Scheme(8, size, True, rows=size if torch.equal(first_rows, weight.scales) else 1)


def refusals(weight: Weight) -> list[str]:
    scheme, reasons = scheme_of(weight), []
    if weight.gather is not None:
        reasons.append("its floats are reordered")
    if weight.divisors is not None and (weight.divisors != weight.divisors[0]).any():
        reasons.append("its rows have different global scales")
    if scheme.rows == 1 and weight.in_features % max(scheme.group_size, 1):
        reasons.append(f"its group size {scheme.group_size} does not divide its inputs")
    exponents = floats.mxfp4_scale_bytes(weight.scales)
    if scheme.has_exponents and (floats.mxfp4_scales(exponents) != weight.scales).any():
        reasons.append("its scales, in groups of 32, are not powers of two")
    return reasons


def write(weight: Weight) -> dict[str, Tensor]:
    scheme = scheme_of(weight)
    if weight.decoding == FP8:
        tensors = {"weight": weight.codes.view(floats.E4M3)}
    else:
        tensors = {"weight_packed": weight.codes[:, ::2] | weight.codes[:, 1::2] << 4}
    if weight.divisors is not None:
        stored = floats.nvfp4_scale_bytes(weight.scales, weight.divisors).view(floats.E4M3)
        return tensors | {"weight_scale": stored, "weight_global_scale": weight.divisors[:1]}
    if scheme.has_exponents:
        return tensors | {"weight_scale": floats.mxfp4_scale_bytes(weight.scales)}
    return tensors | {"weight_scale": weight.scales[:: scheme.rows]}


_FP4 = ("weight_packed", "weight_scale")
_format = partial(
    Format,
    optional=(_ZEROS,),
    scales=_FP8_SCALES,
    keeps_token_rows=True,
    describes_zero_points=False,
)
FP8_FORMAT = _format(
    "FP8",
    ("weight",),
    _measure_fp8,
    _read_fp8,
    optional=(*_FP8_SCALES, _ZEROS),
    recognises=_is_fp8,
    decoding=FP8,
)
NVFP4_FORMAT = _format(
    "NVFP4",
    (*_FP4, _DIVISOR),
    _measure_nvfp4,
    _read_nvfp4,
    recognises=_is_nvfp4,
    decoding=NVFP4,
)
MXFP4_FORMAT = _format(
    "MXFP4", _FP4, _measure_mxfp4, _read_mxfp4, recognises=_is_fp4, decoding=MXFP4
)
OF_MODELOPT = tuple(
    replace(
        each, required=("weight", "weight_scale", *more), recognises=partial(test, codes="weight")
    )
    for each, test, more in ((NVFP4_FORMAT, _is_nvfp4, [_FACTOR]), (MXFP4_FORMAT, _is_fp4, []))
)
