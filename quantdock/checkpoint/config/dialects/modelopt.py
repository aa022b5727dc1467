"""NVIDIA ModelOpt's config: an algorithm for the whole model, or one for each layer."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import PositiveInt

from quantdock.checkpoint.config.rules import DENSE_EMBEDDINGS, DENSE_HEAD, Rule, checked_rules
from quantdock.checkpoint.config.scheme import (
    FP8_BY_CHANNEL,
    FP8_BY_TENSOR,
    USUAL_FP8_BLOCK,
    Scheme,
    fp8_by_block,
)
from quantdock.checkpoint.config.section import (
    Configs,
    Flag,
    Names,
    Section,
    Word,
    as_word,
    report_unknown,
)
from quantdock.checkpoint.config.spec import Spec
from quantdock.errors import UnsupportedFormat
from quantdock.weight.floats import MXFP4_GROUP, NVFP4_GROUP

SIDE_FILE = "hf_quant_config.json"

_NVFP4, _MXFP4 = Scheme(4, NVFP4_GROUP, is_float=True), Scheme(4, MXFP4_GROUP, is_float=True)
_BY_BLOCK = "fp8_pb_wo"
# The weights, and the type of the activations. The others rescale each layer's inputs.
_ALGORITHMS = {
    "fp8": (FP8_BY_TENSOR, "FP8"),
    "w8a16_fp8": (FP8_BY_TENSOR, None),
    "fp8_per_channel_per_token": (FP8_BY_CHANNEL, "FP8"),
    _BY_BLOCK: (fp8_by_block(*USUAL_FP8_BLOCK), None),
    "mxfp8": (Scheme(8, MXFP4_GROUP, is_float=True), "FP8"),
    "nvfp4": (_NVFP4, "FP4"),
    "w4a16_nvfp4": (_NVFP4, None),
    "mxfp4": (_MXFP4, "FP4"),
    "w4a16_mxfp4": (_MXFP4, None),
    "w4a8_mxfp4_fp8": (_MXFP4, "FP8"),
    "w8a16": (Scheme(8), None),
}


class _Layer(Section):
    quant_algo: Word
    group_size: PositiveInt | None = None
    has_zero_point: Flag = False
    pre_quant_scale: Flag = False


class _Config(_Layer):
    synonyms = {"ignore": "exclude_modules"}  # noqa: RUF012
    advisory = frozenset({"quant_method", "exclude_modules"})
    harmless = frozenset(
        {"producer", "quant_library", "config_groups", "modelopt_quant_config"}
        | {"kv_cache_quantized_layers", "kv_cache_schema_version", "kv_cache_deployment_supported"}
    )

    exclude_modules: Names = ()
    quantized_layers: dict[str, _Layer] = {}  # noqa: RUF012
    kv_cache_quant_algo: Word | None = None
    kv_cache_scheme: Any = None


def flattened(config: Any) -> Any:
    """The side file keeps its settings one level down."""
    if not isinstance(config, Mapping):
        return config
    inner = [value for key, value in config.items() if as_word(key) == "quantization"]
    return inner[0] if inner and isinstance(inner[0], Mapping) else config


def names_an_algorithm(config: Any) -> bool:
    entries = flattened(config).items() if isinstance(config, Mapping) else ()
    return any(as_word(key) == "quant_algo" and value for key, value in entries)


def read(configs: Configs) -> Spec:
    origin = " and ".join(configs)
    if not any(map(names_an_algorithm, configs.values())):
        raise UnsupportedFormat(f"{origin}: ModelOpt's quant_algo is missing")
    config = _Config.read({name: flattened(each) for name, each in configs.items()})
    layers = config.quantized_layers or {"*": config}
    found = {name: _algorithm(layer, origin) for name, layer in layers.items()}
    rules = [Rule(_pattern(name), None) for name in config.exclude_modules]
    rules += [] if config.quantized_layers else [DENSE_HEAD, DENSE_EMBEDDINGS]
    rules += [
        Rule(_pattern(name), scheme, rounds_inputs=bool(kind))
        for name, (scheme, kind) in found.items()
    ]
    cache = config.kv_cache_quant_algo or config.kv_cache_scheme
    report_unknown([config], origin)
    return Spec.of_schemes(
        "modelopt",
        "modelopt",
        checked_rules([*rules, Rule("", None)], origin, "exclude_modules"),
        activations=" and ".join(dict.fromkeys(kind for _, kind in found.values() if kind)) or None,
        kv_cache=(cache.upper() if isinstance(cache, str) else "FP8") if cache else None,
    )


def _algorithm(layer: _Layer, origin: str) -> tuple[Scheme, str | None]:
    name, size = layer.quant_algo, layer.group_size
    if name not in _ALGORITHMS or layer.has_zero_point or layer.pre_quant_scale:
        raise UnsupportedFormat(
            f"{origin}: ModelOpt's {name.upper()} is not supported; known, without zero points or "
            f"pre_quant_scale: {', '.join(_ALGORITHMS).upper()}"
        )
    scheme, activations = _ALGORITHMS[name]
    if name == _BY_BLOCK and size:
        return fp8_by_block(size, size), activations
    if scheme.bits == 4 and size not in (None, scheme.group_size):
        raise UnsupportedFormat(f"{origin}: {name.upper()} in groups of {size} is not supported")
    return scheme, activations


def _pattern(name: str) -> str:
    """A name may have wildcards, or stand for all of a block's experts."""
    return re.escape(name).replace(r"\*", ".*") + (r"\." if name.endswith("experts") else "$")
