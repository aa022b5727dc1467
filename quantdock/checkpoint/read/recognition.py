"""Telling from tensors' names and shapes which format, and which settings, a layer has."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from quantdock.checkpoint.config.scheme import FP8_BY_CHANNEL, FP8_BY_TENSOR, Scheme, fp8_by_block
from quantdock.checkpoint.config.spec import (
    Spec,
)
from quantdock.checkpoint.formats import FORMATS, MIXABLE, floats, fp8, recognised
from quantdock.checkpoint.formats.layer import Format, Geometry, StoredLayer
from quantdock.checkpoint.store.tensors import Header
from quantdock.errors import QuantdockError


def format_of(headers: Mapping[str, Header], spec: Spec) -> Format | None:
    """The format of a module's tensors; None if they are dense."""
    own = FORMATS[spec.format]
    if spec.schemes and (layout := recognised(headers, MIXABLE)):
        return layout
    has_scale = not headers.keys().isdisjoint(floats.FP8_FORMAT.optional)
    if has_scale and own.required[0] not in headers and recognised(headers, [floats.FP8_FORMAT]):
        return floats.FP8_FORMAT
    codes = headers.get("weight")
    if own.recognises or (codes and codes.dtype in fp8.TYPES and own.required[0] not in headers):
        return None
    return None if headers.keys().isdisjoint(own.suffixes) else own


def schemes_of_stray_fp8(spec: Spec) -> list[Scheme]:
    """For FP8 that a quantizer left beside its own layers, as it found them in the base model."""
    return [fp8_by_block(*spec.fp8_block or (128, 128)), FP8_BY_CHANNEL, FP8_BY_TENSOR]


def under_scheme(layer: StoredLayer, scheme: Scheme) -> StoredLayer:
    return replace(layer, bits=scheme.bits, group_size=scheme.group_size, scheme=scheme)


def measured(layout: Format, possible: list[StoredLayer]) -> tuple[StoredLayer, Geometry]:
    """The first of a layer's possible settings that its tensors bear out."""
    errors = []
    for stored in possible:
        bits = stored.bits
        try:
            geometry = layout.measure(stored)
            if bits in (None, geometry.bits):
                return stored, geometry
            raise QuantdockError(
                f"the config says {bits} bits, but the tensors' shapes say {geometry.bits}"
            )
        except QuantdockError as error:
            errors.append(error)
    raise errors[0]


def with_layout_of_tensors(spec: Spec | None, headers: dict[str, Header]) -> Spec | None:
    """Where no config names a method, the first packed layer's tensors do."""
    if spec is not None and (spec.label or spec.format != "gptq"):
        return spec
    for tensor, header in headers.items():
        suffix = tensor.rpartition(".")[2]
        prefix = tensor.removesuffix(suffix)
        if suffix == "B" and header.dtype == torch.int32 and prefix + "s" in headers:
            return replace(spec or Spec(""), format="marlin", sym=True)
        if suffix == "codes" and prefix + "codebook" in headers:
            raise QuantdockError(
                f"{header.path} holds RotorQuant layers, but no config says so: restore config.json"
            )
        if suffix == "trellis" and {prefix + "suh", prefix + "su"} & headers.keys():
            raise QuantdockError(
                f"{header.path} holds EXL3 layers, but no config says so: restore config.json"
            )
        if suffix in ("qweight", "qzeros", "scaled_zeros"):
            if prefix + "scaled_zeros" in headers:
                return replace(spec or Spec(""), format="awq_gemv_fast")
            codes, scales = headers.get(prefix + "qweight"), headers.get(prefix + "scales")
            is_gemm = codes and scales and tuple(8 * n for n in codes.shape[1:]) == scales.shape[1:]
            return replace(spec or Spec(""), format="awq_gemm" if is_gemm else "gptq")
    return spec
