"""AutoRound's config: one scheme, and ``extra_config`` for the layers that differ."""

import re
from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from quantdock.checkpoint.config.rules import DENSE_EMBEDDINGS, DENSE_HEAD, Rule, checked_rules
from quantdock.checkpoint.config.scheme import WHOLE, Scheme, fp8_by_block
from quantdock.checkpoint.config.section import (
    Configs,
    Flag,
    Names,
    Number,
    Section,
    Word,
    report_unknown,
)
from quantdock.checkpoint.config.spec import Spec, ZeroPointLabel
from quantdock.errors import QuantdockError, UnsupportedFormat
from quantdock.weight.floats import MXFP4_GROUP, NVFP4_GROUP

_UNQUANTIZED = 16  # bits
_FLOATS = re.compile(r"(mx|nv)_fp[48]?(_rceil|_with_static_gs|e4m3|e2m1)?|fp8?(_e4m3|_sym)?")
_PACKINGS = re.compile(
    r"auto|(auto_round:?)?((auto_)?(gptq|awq)|gptqmodel|llm_compressor|fp8(_static)?)?"
    r"(:?(exllamav2|tritonv2|triton|marlin|torch))?"
)
_WHOLE_NAME = re.compile(r"\w+(\.\w+)*")


class _Layer(Section):
    harmless = frozenset({"act_group_size", "act_sym", "act_dynamic", "in_blocks", "fixed_by_user"})

    bits: Number | None = None
    group_size: Number | tuple[PositiveInt, PositiveInt] | None = None
    sym: Flag | None = None
    data_type: Word | None = None
    act_bits: Number | None = None
    act_data_type: Word | None = None
    rotation_config: Any = None
    hadamard_config: Any = None
    spinquant_config: Any = None
    super_bits: Any = None
    super_group_size: Any = None


class _Config(_Layer):
    harmless = _Layer.harmless | {
        *("fmt", "activation_scheme", "weight_block_size", "modules_to_not_convert"),
        *("static_kv_granularity", "static_attention_granularity", "enable_alg_ext"),
    }

    bits: Number
    packing_format: Word | None = None
    backend: Word | None = None  # where early releases named the packing
    block_name_to_quantize: Names = ()
    extra_config: dict[str, _Layer] = {}  # noqa: RUF012
    static_kv_dtype: Word | None = None
    static_attention_dtype: Word | None = None


def read(configs: Configs) -> Spec:
    config, origin = _Config.read(configs), " and ".join(configs)
    layers = {
        key: config.model_copy(update={name: getattr(own, name) for name in _stated_in(own)})
        for key, own in config.extra_config.items()
    }
    default = _rule("", config, origin)
    keys = sorted(layers, key=lambda key: not _WHOLE_NAME.fullmatch(key))
    rules = [_rule(_pattern(key), layers[key], f"{origin}: extra_config[{key!r}]") for key in keys]
    blocks = [name.strip() for each in config.block_name_to_quantize for name in each.split(",")]
    rules += [DENSE_HEAD, DENSE_EMBEDDINGS]
    rules += [replace(default, pattern=re.escape(block)) for block in blocks]
    rules.append(Rule("", None) if blocks else default)
    if not any(rule.scheme for rule in rules):
        raise UnsupportedFormat(f"{origin}: bits is {config.bits}, which quantizes no weights")
    activations = (
        f"{'FP' if 'fp' in (each.act_data_type or '') else 'INT'}{each.act_bits}"
        for each in (config, *layers.values())
        if (each.act_bits or _UNQUANTIZED) < _UNQUANTIZED
    )
    layout, zero_points = _packing(config, origin)
    is_all_floats = all(rule.scheme.is_float for rule in rules if rule.scheme)
    cache = config.static_kv_dtype or config.static_attention_dtype
    report_unknown([config], origin)
    return Spec.of_schemes(
        "compressed_tensors" if is_all_floats else layout,
        "auto_round",
        checked_rules(rules, origin, "extra_config"),
        zero_points=zero_points,
        activations=" and ".join(dict.fromkeys(activations)) or None,
        kv_cache=cache and cache.upper(),
    )


def _rule(pattern: str, layer: _Config, place: str) -> Rule:
    rounds = (layer.act_bits or _UNQUANTIZED) <= 8
    return Rule(pattern, _scheme(layer, place), rounds_inputs=rounds)


def _stated_in(layer: _Layer) -> set[str]:
    return layer.model_fields_set & _Layer.model_fields.keys()


def _pattern(key: str) -> str:
    return f"{re.escape(key)}$" if _WHOLE_NAME.fullmatch(key) else f".*{key.removeprefix('.*')}"


def _packing(config: _Config, origin: str) -> tuple[str, ZeroPointLabel | None]:
    """The layout of the integer layers, and the convention of their zero points."""
    older = config.backend if (config.backend or "").startswith(("auto_round", "gptq")) else None
    if (packing := config.packing_format or older) is None:
        return "gptq", None
    if not _PACKINGS.fullmatch(packing):
        raise UnsupportedFormat(f"{origin}: the packing_format {packing!r} is not supported")
    if "awq" in packing:
        return "awq_gemm", None
    return "gptq", "v1" if packing == "auto" or re.search("gptq(?!model)", packing) else "v2"


def _scheme(layer: _Config, place: str) -> Scheme | None:
    if layer.bits >= _UNQUANTIZED:
        return None
    for name in "rotation_config", "hadamard_config", "spinquant_config", "super_bits":
        if getattr(layer, name):
            raise UnsupportedFormat(f"{place}: {name} is not supported")
    kind, size = layer.data_type or "int", 128 if layer.group_size is None else layer.group_size
    if isinstance(size, int) and size < WHOLE:
        raise QuantdockError(f"{place}: group_size is {size}; expected a size, 0 or -1")
    if kind in ("int", "int_sym", "int_asym") and isinstance(size, int) and 2 <= layer.bits <= 8:
        return Scheme(layer.bits, size or WHOLE, has_zeros=layer.sym is False)
    if _FLOATS.fullmatch(kind) and layer.bits == 8:
        if isinstance(size, tuple):
            return fp8_by_block(*size)
        return Scheme(8, size or WHOLE, is_float=True, rows=1 if size else WHOLE)
    fp4_group = {"nv": NVFP4_GROUP, "mx": MXFP4_GROUP}.get(kind[:2])
    if _FLOATS.fullmatch(kind) and layer.bits == 4 and fp4_group and size == fp4_group:
        return Scheme(4, fp4_group, is_float=True)
    raise UnsupportedFormat(
        f"{place}: data_type {kind!r} with bits {layer.bits} and group_size {size} is not supported"
    )
