"""Telling from tensors' names and shapes which format, and which scheme, each layer has."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from quantdock.checkpoint.config.reading import parse_spec
from quantdock.checkpoint.config.rules import Rule
from quantdock.checkpoint.config.scheme import usual_fp8
from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.formats import FORMATS, floats, fp8, recognised
from quantdock.checkpoint.formats.layer import Format, Geometry, StoredLayer
from quantdock.checkpoint.store.leftovers import ACTIVATION_SUFFIXES
from quantdock.checkpoint.store.tensors import Header
from quantdock.errors import DamagedFile, QuantdockError, naming


class Layer(NamedTuple):
    format: Format
    stored: StoredLayer
    geometry: Geometry


def tensor_name(layer: str, suffix: str) -> str:
    """A file may hold one layer, with no name."""
    return f"{layer}.{suffix}" if layer else suffix


def with_format_of_tensors(spec: Spec | None, headers: Mapping[str, Header]) -> Spec | None:
    """Where no config names a method, the first packed layer's tensors do."""
    if spec is not None and (spec.label or spec.format != "gptq"):
        return spec
    for held in _by_module(headers).values():
        for name, format in FORMATS.items():
            if not format.resembles(held):
                continue
            if format.needs_config:
                raise QuantdockError(
                    f"{held[format.required[0]].path} holds {format.title} layers, but no config "
                    "says so: restore config.json"
                )
            return replace(spec or Spec(name), format=name)
    return spec or _of_unlabelled_floats(headers)


def _of_unlabelled_floats(headers: Mapping[str, Header]) -> Spec | None:
    """Those whose tensors say all: FP8 with its scale, and stacks of MXFP4."""
    for held in _by_module(headers).values():
        if _is_scaled_fp8(held):
            rules = (Rule("", each, is_unordered=True) for each in usual_fp8())
            return Spec.of_schemes("fp8", "", tuple(rules))
        if "weight_packed" in held and held["weight_packed"].origin:
            return replace(parse_spec({"quant_method": "mxfp4"}), label="")
    return None


def _is_scaled_fp8(headers: Mapping[str, Header]) -> bool:
    has_scale = not headers.keys().isdisjoint(floats.FP8_FORMAT.optional)
    return has_scale and recognised(headers, [floats.FP8_FORMAT]) is not None


def packed_layers(
    headers: Mapping[str, Header], spec: Spec, load: Callable[[str], Tensor]
) -> Iterator[tuple[str, Layer]]:
    """In the model's order, with every shape and type checked."""
    own, modules = FORMATS[spec.format], _by_module(headers)
    found = {name: format for name, held in modules.items() if (format := _format_of(held, spec))}
    if not any(format.required[0] in modules[name] for name, format in found.items()):
        raise QuantdockError(
            f"the config says {own.title}, but no tensor is named "
            f"*.{own.required[0] if own.recognises is None else 'weight_scale'}"
        )
    for name in sorted(found, key=_natural_order):
        with naming(f"layer {name}"):
            layer = _measured(name, found[name], modules[name], spec, load)
        yield name, layer


def _by_module(headers: Mapping[str, Header]) -> dict[str, dict[str, Header]]:
    modules = defaultdict[str, dict[str, Header]](dict)
    for tensor, header in headers.items():
        name, _, suffix = tensor.rpartition(".")
        modules[name][suffix] = header
    return modules


def _format_of(headers: Mapping[str, Header], spec: Spec) -> Format | None:
    """The format of a module's tensors; None if they are dense."""
    own = FORMATS[spec.format]
    if spec.schemes and (format := recognised(headers)):
        return format
    if own.required[0] not in headers and _is_scaled_fp8(headers):
        return floats.FP8_FORMAT
    codes = headers.get("weight")
    if own.recognises or (codes and codes.dtype in fp8.TYPES and own.required[0] not in headers):
        return None
    return None if headers.keys().isdisjoint(own.suffixes) else own


def _measured(
    name: str, format: Format, held: Mapping[str, Header], spec: Spec, load: Callable[[str], Tensor]
) -> Layer:
    """Under the first of the config's schemes that its tensors bear out."""
    if missing := [suffix for suffix in format.required if suffix not in held]:
        raise DamagedFile(f"the tensor {tensor_name(name, missing[0])} is missing")
    if format.has_floats and held.keys() <= {"weight", "bias", *ACTIVATION_SUFFIXES}:
        raise DamagedFile("it has no weight_scale or weight_scale_inv")
    headers = {suffix: header for suffix, header in held.items() if suffix in format.suffixes}
    possible, errors = spec.possible_schemes(name), []
    for scheme in (each for each in possible if each.is_float == format.has_floats):
        stored = StoredLayer(
            headers, lambda suffix: load(tensor_name(name, suffix)), scheme, spec.rotation or ""
        )
        try:
            geometry = format.measure(stored)
        except QuantdockError as error:
            errors.append(error)
            continue
        format.check(stored, geometry)
        if (bias := held.get("bias")) and bias.shape != (geometry.out_features,):
            raise QuantdockError(
                f"bias has shape {list(bias.shape)}; expected [{geometry.out_features}]"
            )
        return Layer(format, stored, geometry)
    kind = format.title if format.has_floats else "integers"
    misfit = QuantdockError(f"its tensors hold {kind}, but the config says {possible[0]}")
    raise errors[0] if errors else misfit


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(8), name)
