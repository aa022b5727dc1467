"""EXL3, as ExLlamaV3 and GPTQModel write it. docs/formats.md specifies the layout."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantdock.checkpoint.formats.layer import WORDS, Format, Geometry, StoredLayer, narrowed
from quantdock.checkpoint.store import damage
from quantdock.checkpoint.store.tensors import Header
from quantdock.errors import QuantdockError
from quantdock.weight import EXL3_3INST, EXL3_MCG, EXL3_MUL1, Weight
from quantdock.weight.exl3 import MIXED, MULTIPLIERS, RING, TILE, Exl3Weight, embedding
from quantdock.weight.packing import unpack_bits

# A layer names its codebook by having a tensor of that name; the oldest has none.
MARKERS = {"mcg": EXL3_MCG, "mul1": EXL3_MUL1}
_WIDTHS = (1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8)
_SHORTS = (torch.int16, torch.uint16)
# ExLlamaV3 may divide these models' expert weights by 128, and its files do not say whether it did.
_RESCALED_MODEL_TYPES = ("laguna", "mistral4", "mimo_v2")  # and those that begin so


def refuse_rescaled_weights(config: Mapping[str, Any]) -> None:
    levels = config, config.get("text_config"), config.get("dflash_config")
    for level in (each for each in levels if isinstance(each, Mapping)):
        if (kind := str(level.get("model_type"))).startswith(_RESCALED_MODEL_TYPES):
            changed = f"the experts of {kind} models"
        elif level.get("attention_value_scale") not in (None, 0, 1):  # a host would apply it again
            changed = "o_proj by attention_value_scale"
        else:
            continue
        raise QuantdockError(
            f"ExLlamaV3 rescales {changed} in a way that the files do not record: run this one in "
            "ExLlamaV3"
        )


def _is_embedding(headers: Mapping[str, Header]) -> bool:
    return "signs" in headers or len(headers["trellis"].shape) == 2


def _measure_embedding(layer: StoredLayer) -> Geometry:
    if "signs" not in layer.headers:
        raise QuantdockError("its trellis is an embedding's, but the tensor signs is missing")
    if strays := layer.headers.keys() - {"trellis", "signs"}:
        raise QuantdockError(f"it has both signs, as an embedding does, and {min(strays)}")
    rings, (tokens, shorts) = layer.matrix("signs")[0], layer.matrix("trellis")
    layer.expect("signs", (rings, RING), (torch.float16,))
    layer.expect("trellis", (tokens, shorts), _SHORTS)
    if (bits := (shorts / rings - 1) * 16 / RING) not in range(1, 9):
        raise QuantdockError(
            f"trellis has shape {[tokens, shorts]}; expected rows of {rings} rings of 1 to 8 bits"
        )
    return Geometry(int(bits), RING, tokens, rings * RING)


def _width(layer: StoredLayer, geometry: Geometry) -> float:
    is_half = not _is_embedding(layer.headers) and layer.headers["trellis"].shape[2] % TILE
    return geometry.bits + 0.5 if is_half else geometry.bits


def measure(layer: StoredLayer) -> Geometry:
    if _is_embedding(layer.headers):
        return _measure_embedding(layer)
    shape = layer.headers["trellis"].shape
    if len(shape) != 3 or shape[2] / TILE not in _WIDTHS:
        raise QuantdockError(
            f"trellis has shape {list(shape)}; expected tiles of 1 to 8 bits, or of 1.5, 2.5 or 3.5"
        )
    layer.expect("trellis", shape, _SHORTS)
    inputs, outputs = shape[0] * TILE, shape[1] * TILE
    if inputs % MIXED or outputs % MIXED or not inputs * outputs:
        raise QuantdockError(f"trellis is {outputs} x {inputs}; expected multiples of {MIXED}")
    for signs, scales, count in ("su", "suh", inputs), ("sv", "svh", outputs):
        if scales in layer.headers:
            layer.expect(scales, (count,), (torch.float16,))
        elif signs in layer.headers:
            layer.expect(signs, (count // 16,), _SHORTS)
        else:
            raise QuantdockError(f"the tensor {scales} is missing")
    return Geometry(shape[2] // TILE, MIXED, outputs, inputs)


def check(layer: StoredLayer, geometry: Geometry) -> None:
    """Any bits decode under any codebook, so nothing else would show that a marker was lost."""
    if _is_embedding(layer.headers):
        return
    markers = [marker for marker in MARKERS if marker in layer.headers]
    if len(markers) > 1:
        raise QuantdockError("it has both mcg and mul1, which name different codebooks")
    if not markers and (stated := layer.scheme.codebook) in MARKERS:
        raise QuantdockError(
            f"the config gives it the {stated} codebook, but its tensor {stated} is missing"
        )
    if (width := _width(layer, geometry)) % 1 and markers != ["mul1"]:
        raise QuantdockError(f"it has {width} bits, which need the tensor mul1")
    for marker in markers:
        layer.expect(marker, (1,) * len(layer.headers[marker].shape), WORDS)


def _hashing(layer: StoredLayer) -> int:
    for marker in MARKERS.keys() & layer.headers.keys():
        stored = int(layer.load(marker).view(torch.int32)) & 0xFFFFFFFF
        if stored != (known := MULTIPLIERS[MARKERS[marker]]):
            raise QuantdockError(f"{marker} is {stored:#x}, but that codebook's is {known:#x}")
        return MARKERS[marker]
    return EXL3_3INST


def _scales(layer: StoredLayer, signs: str, scales: str) -> Tensor:
    if scales in layer.headers:
        return narrowed(layer.load(scales))
    return 1 - 2 * unpack_bits(layer.load(signs), 1).half()


def _read_embedding(layer: StoredLayer, geometry: Geometry) -> Weight:
    rings = layer.load("trellis").view(torch.int16).unflatten(1, (geometry.groups, -1))
    scales = rings[..., 0].contiguous().view(torch.float16)
    damage.check_scales("the scales in trellis", scales, may_be_dead=False)
    codes = unpack_bits(rings[..., 1:].flatten(1), geometry.bits)
    return embedding(codes, geometry.bits, scales, layer.load("signs").flatten())


def read(layer: StoredLayer, geometry: Geometry) -> Weight:
    if _is_embedding(layer.headers):
        return _read_embedding(layer, geometry)
    streams = layer.load("trellis").transpose(0, 1).contiguous().view(torch.int32)
    scales = _scales(layer, "su", "suh"), _scales(layer, "sv", "svh")
    return Exl3Weight.of(streams, _hashing(layer), *scales)


FORMAT = Format(
    "EXL3",
    ("trellis",),
    measure,
    read,
    optional=("suh", "svh", "su", "sv", "signs", *MARKERS),
    scales=("suh", "svh", "signs"),
    decoding=EXL3_3INST,
    held_bits=lambda bits: bits,
    resembles=lambda held: "trellis" in held and ("suh" in held or "su" in held),
    needs_config=True,
    check_model=refuse_rescaled_weights,
    check=check,
    width=_width,
    has_token_rows=_is_embedding,
    pads_to=MIXED,
    has_groups=False,
    describes_zero_points=False,
)
