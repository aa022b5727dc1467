"""RotorQuant, format version 1, as specified in docs/rotorquant.md."""

from typing import cast

import torch
from torch import Tensor

from quantdock.checkpoint.formats.layer import WORDS, Format, Geometry, StoredLayer, checked_scales
from quantdock.errors import QuantdockError
from quantdock.weight import MAX_LEVEL, Weight
from quantdock.weight.packing import pack_bits, unpack_bits
from quantdock.weight.rotation import Rotation, RotationKind, parameter_shape

SMALLEST_GROUP, LARGEST_GROUP = 32, 1024
_WIDTHS: dict[tuple[int, ...], int] = {(4,): 2, (8,): 3, (16,): 4}  # by the codebook's shape


def _is_group_size(size: int) -> bool:
    return SMALLEST_GROUP <= size <= LARGEST_GROUP and size & (size - 1) == 0


def measure(layer: StoredLayer) -> Geometry:
    if (bits := _WIDTHS.get(layer.headers["codebook"].shape)) is None:
        raise QuantdockError(
            f"codebook has shape {list(layer.headers['codebook'].shape)}; expected 4, 8 or 16 "
            "levels"
        )
    outputs, groups = layer.matrix("scales")
    size = layer.matrix("codes")[1] * 32 // bits // groups
    if not _is_group_size(size):
        raise QuantdockError(
            f"codes and scales make groups of {size}; expected a power of two from "
            f"{SMALLEST_GROUP} to {LARGEST_GROUP}"
        )
    inputs, kind = groups * size, cast(RotationKind, layer.variant)
    layer.expect("codes", (outputs, inputs * bits // 32), WORDS)
    layer.expect("scales", (outputs, groups), (torch.float16,))
    layer.expect("codebook", (1 << bits,), (torch.int8,))
    layer.expect("input_scales", (inputs,), (torch.float32,))
    stored = torch.int8 if kind == "butterfly" else torch.float32
    layer.expect("rotation", (groups, *parameter_shape(kind, size)), (stored,))
    return Geometry(bits, size, outputs, inputs)


def _check_codebook(codebook: Tensor) -> None:
    levels = codebook.tolist()
    odd = all(level % 2 and abs(level) <= MAX_LEVEL for level in levels)
    if not odd or levels != sorted({-level for level in levels}):
        raise QuantdockError(
            f"codebook {levels} is not ascending, symmetric, odd and within {MAX_LEVEL}"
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
    bits, size, _, inputs = geometry
    kind, codebook = cast(RotationKind, layer.variant), layer.load("codebook")
    rotation = Rotation(kind, size, layer.load("input_scales"), layer.load("rotation"))
    _check_codebook(codebook)
    _check_rotation(rotation)
    codes, scales = unpack_bits(layer.load("codes"), bits), checked_scales(layer.load("scales"))
    return Weight(bits, size, inputs, codes, scales, codebook=codebook, rotation=rotation)


def refusals(weight: Weight) -> list[str]:
    if weight.codebook is None or weight.rotation is None or weight.gather is not None:
        return ["it is not a whole rotated codebook weight"]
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
    "RotorQuant", ("codes", "scales", "codebook", "input_scales", "rotation"), measure, read
)
