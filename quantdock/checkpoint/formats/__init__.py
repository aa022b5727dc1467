"""The layouts that we read, and the targets that we write."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from quantdock.checkpoint.config.scheme import UNSTATED, Scheme
from quantdock.checkpoint.config.spec import ROTOR_VERSION
from quantdock.checkpoint.formats import (
    awq,
    compressed_tensors,
    exl3,
    floats,
    gguf,
    gptq,
    marlin,
    rotor,
)
from quantdock.checkpoint.formats.layer import Format, StoredLayer
from quantdock.checkpoint.store.tensors import Header
from quantdock.errors import QuantdockError
from quantdock.weight import Weight

# In the order in which they are asked whether unlabelled tensors are theirs.
FORMATS: dict[str, Format] = {
    "awq_gemv_fast": awq.GEMV_FAST,
    "awq_gemm": awq.GEMM,
    "awq_gemv": awq.GEMV,
    "gptq": gptq.FORMAT,
    "gptq_p": gptq.PLANAR,
    "awq_marlin": marlin.AUTOAWQ,
    "marlin": marlin.LEGACY,
    "rotorquant": rotor.FORMAT,
    "compressed_tensors": compressed_tensors.PACKED,
    "fp8": floats.FP8_FORMAT,
    "exl3": exl3.FORMAT,
    "modelopt": replace(floats.FP8_FORMAT, title="ModelOpt"),
    "mxfp4": floats.MXFP4_FORMAT,
    "gguf": gguf.FORMAT,
}
# In the order in which they are asked. Only FP8 is also found beside GPTQ and its kin.
MIXABLE = (
    floats.FP8_FORMAT,
    floats.NVFP4_FORMAT,
    floats.MXFP4_FORMAT,
    *floats.OF_MODELOPT,
    compressed_tensors.PLAIN,
)
_EVERY = (*FORMATS.values(), *MIXABLE)
PACKED_SUFFIXES = frozenset(suffix for each in _EVERY for suffix in each.suffixes) - {"weight"}
# End the names of codes. FP8 and int8 are called weight, and show in their type instead.
CODE_SUFFIXES = tuple(sorted({f".{each.required[0]}" for each in _EVERY} - {".weight"}))
COMPRESSED_TENSORS = "compressed-tensors"


def recognised(headers: Mapping[str, Header], among: Iterable[Format] = MIXABLE) -> Format | None:
    return next((each for each in among if each.recognises and each.recognises(headers)), None)


class Target(NamedTuple):
    refusals: Callable[[Weight], list[str]]  # every reason why writing would change the weight
    write: Callable[[Weight], dict[str, Tensor]]
    labels: dict[str, Any]
    format: Format  # that reads it back


def _gptq_target(name: str) -> Target:
    v2 = name == "gptq_v2"
    labels = {"quant_method": "gptq", "checkpoint_format": name}
    return Target(partial(gptq.refusals, v2=v2), partial(gptq.write, v2=v2), labels, gptq.FORMAT)


TARGETS = {
    "gptq": _gptq_target("gptq"),
    "gptq_v2": _gptq_target("gptq_v2"),
    "awq": Target(
        awq.refusals,
        awq.write,
        {"quant_method": "awq", "version": "gemm", "zero_point": True},
        awq.GEMM,
    ),
    # Not labelled gptq: a reader that ignores checkpoint_format must refuse it, not misread it.
    "marlin": Target(
        marlin.refusals,
        marlin.write,
        {"quant_method": "marlin", "checkpoint_format": "marlin"},
        marlin.LEGACY,
    ),
    "rotorquant": Target(
        rotor.refusals,
        rotor.write,
        {"quant_method": "rotorquant", "version": ROTOR_VERSION},
        rotor.FORMAT,
    ),
    # Its config comes from its dialect's write, given each layer's scheme_of.
    COMPRESSED_TENSORS: Target(
        compressed_tensors.refusals,
        compressed_tensors.write,
        {"quant_method": COMPRESSED_TENSORS},
        compressed_tensors.PACKED,
    ),
}


def write_layer(target: str, weight: Weight) -> dict[str, Tensor]:
    """A layer's tensors by suffix, on the CPU."""
    if reasons := TARGETS[target].refusals(weight):
        raise QuantdockError(f"cannot be written as {target}: {'; '.join(reasons)}")
    return {suffix: t.contiguous().cpu() for suffix, t in TARGETS[target].write(weight).items()}


def _headers(tensors: Mapping[str, Tensor]) -> dict[str, Header]:
    return {name: Header(tuple(t.shape), t.dtype, Path()) for name, t in tensors.items()}


def layout_of(target: str, tensors: Mapping[str, Tensor]) -> Format:
    """The format in which ``write_layer`` gave these."""
    return recognised(_headers(tensors)) or TARGETS[target].format


def read_layer(
    target: str, tensors: Mapping[str, Tensor], rotation: str = "", scheme: Scheme | None = None
) -> Weight:
    """The inverse of ``write_layer``. compressed-tensors needs the layer's ``scheme``."""
    variant = rotation or ("v2" if target == "gptq_v2" else "v1")
    scheme = scheme if scheme and target == COMPRESSED_TENSORS else Scheme(UNSTATED, UNSTATED)
    layer = StoredLayer(_headers(tensors), tensors.__getitem__, scheme, variant)
    layout = layout_of(target, tensors)
    if missing := [suffix for suffix in layout.required if suffix not in tensors]:
        raise QuantdockError(f"the tensor {missing[0]} is missing")
    geometry = layout.measure(layer)
    layout.check(layer, geometry)
    layout.check_scales(layer, may_be_dead=True)
    return layout.read(layer, geometry)


def quantization_config(
    target: str,
    bits: int,
    group_size: int,
    *,
    sym: bool = False,
    desc_act: bool = False,
    **extra: Any,
) -> dict[str, Any]:
    config = {**TARGETS[target].labels, "bits": bits, "group_size": group_size}
    if target not in ("awq", "rotorquant"):  # always stated: readers' defaults for these differ
        config |= {"sym": sym, "desc_act": desc_act}
    return config | extra
