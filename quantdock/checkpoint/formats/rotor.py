"""RotorQuant, format versions 1 and 2, as specified in docs/rotorquant.md."""

import math
from typing import cast

import torch
from torch import Tensor

from quantdock.checkpoint.formats.layer import WORDS, Format, Geometry, StoredLayer, narrowed
from quantdock.errors import QuantdockError
from quantdock.weight import MAX_LEVEL, Weight, check_levels
from quantdock.weight.packing import pack_bits, unpack_bits
from quantdock.weight.rotation import Rotation, RotationKind, parameter_shape
from quantdock.weight.trellis import CODEBOOK_SHAPE, STREAM

SMALLEST_GROUP, LARGEST_GROUP = 32, 1024
_WIDTHS: dict[tuple[int, ...], int] = {(4,): 2, (8,): 3, (16,): 4}  # by the codebook's shape


def _is_group_size(size: int) -> bool:
    return SMALLEST_GROUP <= size <= LARGEST_GROUP and size & (size - 1) == 0


def _codebook_geometry(layer: StoredLayer) -> Geometry:
    if (bits := _WIDTHS.get(layer.headers["codebook"].shape)) is None:
        raise QuantdockError(
            f"codebook has shape {list(layer.headers['codebook'].shape)}; expected 4, 8 or 16 "
            "levels, or a trellis's two tables of 16"
        )
    outputs, groups = layer.matrix("scales")
    size = layer.matrix("codes")[1] * 32 // bits // groups
    if not _is_group_size(size):
        raise QuantdockError(
            f"codes and scales make groups of {size}; expected a power of two from "
            f"{SMALLEST_GROUP} to {LARGEST_GROUP}"
        )
    return Geometry(bits, size, outputs, groups * size)


def _trellis_geometry(layer: StoredLayer) -> Geometry:
    outputs, words = layer.matrix("codes")
    inputs = math.prod(layer.headers["input_scales"].shape) or 1
    size = inputs // max((1, *layer.headers["rotation"].shape[:1]))
    if size < STREAM or not _is_group_size(size) or inputs % size:
        raise QuantdockError(
            f"input_scales and rotation make groups of {size}; a trellis needs a power of two from "
            f"{STREAM} to {LARGEST_GROUP}"
        )
    if (bits := 32 * words / inputs) not in _WIDTHS.values():
        raise QuantdockError(f"codes and input_scales make {bits:g} bits; expected 2, 3 or 4")
    return Geometry(int(bits), size, outputs, inputs)


def measure(layer: StoredLayer) -> Geometry:
    is_trellis = layer.headers["codebook"].shape == CODEBOOK_SHAPE
    geometry = _trellis_geometry(layer) if is_trellis else _codebook_geometry(layer)
    bits, size, outputs, inputs = geometry
    layer.expect_bits(bits)
    groups, kind = geometry.groups, cast(RotationKind, layer.variant)
    layer.expect("codes", (outputs, inputs * bits // 32), WORDS)
    layer.expect("scales", (outputs, 1 if is_trellis else groups), (torch.float16,))
    layer.expect("codebook", CODEBOOK_SHAPE if is_trellis else (1 << bits,), (torch.int8,))
    layer.expect("input_scales", (inputs,), (torch.float32,))
    stored = torch.int8 if kind == "butterfly" else torch.float32
    layer.expect("rotation", (groups, *parameter_shape(kind, size)), (stored,))
    return geometry


def _check_tables(codebook: Tensor) -> None:
    odd, even = codebook.tolist()
    if (
        any(level % 2 == 0 for level in odd)
        or any(level % 2 for level in even)
        or max(map(abs, odd)) + max(map(abs, even)) > MAX_LEVEL
    ):
        raise QuantdockError(
            f"codebook {codebook.tolist()} is not a table of odd levels and one of even levels "
            f"whose sums are within {MAX_LEVEL}"
        )


def _check_rotation(rotation: Rotation) -> None:
    parameters = rotation.parameters
    if rotation.kind == "butterfly":
        valid = parameters.abs() == 1
    elif rotation.kind == "planar":
        valid = parameters.isfinite()
    else:
        valid = (parameters.unflatten(-1, (-1, 4)).norm(dim=-1) - 1).abs() < 1e-4
    if not valid.all():
        raise QuantdockError(
            f"rotation does not hold the parameters of an orthogonal {rotation.kind} rotation"
        )
    if not rotation.input_scales.isfinite().all():
        raise QuantdockError("input_scales holds NaN or infinity")


def read(layer: StoredLayer, geometry: Geometry) -> Weight:
    bits, size = geometry.bits, geometry.group_size
    kind, codebook = cast(RotationKind, layer.variant), layer.load("codebook")
    rotation = Rotation(kind, size, layer.load("input_scales"), layer.load("rotation"))
    (_check_tables if codebook.ndim == 2 else check_levels)(codebook)
    _check_rotation(rotation)
    codes, scales = unpack_bits(layer.load("codes"), bits), narrowed(layer.load("scales"))
    return geometry.weight(codes, scales, codebook=codebook, rotation=rotation)


def refusals(weight: Weight) -> list[str]:
    if weight.codebook is None or weight.rotation is None or weight.gather is not None:
        return ["it is not a whole rotated codebook weight"]
    if weight.bits not in _WIDTHS.values():
        return [f"it has {weight.bits} bits, not 2, 3 or 4"]
    if not _is_group_size(weight.group_size):
        return [
            f"its group size {weight.group_size} is not a power of two from {SMALLEST_GROUP} to "
            f"{LARGEST_GROUP}"
        ]
    return [] if weight.scales.dtype == torch.float16 else ["its scales are not float16"]


def write(weight: Weight) -> dict[str, Tensor]:
    assert weight.codebook is not None and weight.rotation is not None
    return {
        "codes": pack_bits(weight.codes, weight.bits),
        "scales": weight.scales,
        "codebook": weight.codebook,
        "input_scales": weight.rotation.input_scales,
        "rotation": weight.rotation.parameters,
    }


FORMAT = Format(
    "RotorQuant",
    ("codes", "scales", "codebook", "input_scales", "rotation"),
    measure,
    read,
    scales=("scales", "input_scales"),
    resembles=lambda held: "codes" in held and "codebook" in held,
    needs_config=True,
    describes_zero_points=False,
)
