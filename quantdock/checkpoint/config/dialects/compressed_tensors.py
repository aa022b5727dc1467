"""llm-compressor's config: groups of settings, each with the layers that it targets."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt

from quantdock.checkpoint.config.names import EMBEDDING, is_embedding, is_head
from quantdock.checkpoint.config.rules import Rule, checked_rules
from quantdock.checkpoint.config.scheme import WHOLE, Scheme
from quantdock.checkpoint.config.section import (
    Configs,
    Flag,
    GroupSize,
    Names,
    Number,
    Section,
    Word,
    as_word,
    report_unknown,
)
from quantdock.checkpoint.config.spec import Spec
from quantdock.errors import QuantdockError, UnsupportedFormat
from quantdock.weight.floats import MXFP4_GROUP, NVFP4_GROUP

_FORMATS = (
    *("pack_quantized", "int_quantized", "float_quantized", "naive_quantized", "mixed_precision"),
    *("nvfp4_pack_quantized", "mxfp4_pack_quantized", "mxfp8_quantized"),
)
# A checkpoint names no classes, so these stand for the two that can be quantized.
_CLASSES = {"Embedding": rf".*{EMBEDDING}", "Linear": rf"(?!.*{EMBEDDING})"}
_FOLDED_TRANSFORMS = ("weight_input", "weight_output")

Block = Annotated[
    tuple[PositiveInt, PositiveInt],
    BeforeValidator(lambda value: value.lower().split("x") if isinstance(value, str) else value),
]
Strategy = Literal["tensor", "channel", "group", "tensor_group", "block", "token", "attn_head"]
ActOrder = Literal["group", "dynamic", "true", "weight", "static", "false"]


class _Numbers(Section):
    harmless = frozenset({"observer", "observer_kwargs", "scale_dtype", "zp_dtype", "dynamic"})

    num_bits: Number = 8
    type: Annotated[Literal["int", "float"], BeforeValidator(as_word)] = "int"
    symmetric: Flag = True
    strategy: Annotated[Strategy, BeforeValidator(as_word)] | None = None
    group_size: GroupSize | None = None
    block_structure: Block | None = None
    actorder: Annotated[ActOrder, BeforeValidator(as_word)] | None = None

    def __str__(self) -> str:
        return f"{'FP' if self.type == 'float' else 'INT'}{self.num_bits}"


class _Group(Section):
    targets: Names
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    output_activations: _Numbers | None = None
    format: Word | None = None


class _Application(Section):
    location: Word


class _Transform(Section):
    apply: list[_Application] = []  # noqa: RUF012


class _Transforms(Section):
    config_groups: dict[str, _Transform] = {}  # noqa: RUF012


class _Config(Section):
    harmless = frozenset(
        {"version", "global_compression_ratio", "quantization_status", "meta", "dequantize"}
    )

    config_groups: dict[str, _Group | Names] = {}  # noqa: RUF012
    format: Word | None = None
    ignore: Names = ()
    kv_cache_scheme: _Numbers | None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: Any = None
    transform_config: Any = None


def read(configs: Configs) -> Spec:
    config, origin = _Config.read(configs), " and ".join(configs)
    _refuse_what_we_cannot_apply(config, origin)
    targeted: dict[str, Rule] = {}
    activations = []
    for name, group in config.config_groups.items():
        place = f"{origin}: config_groups.{name}"
        if not isinstance(group, _Group):
            raise UnsupportedFormat(f"{place} names a preset: write out its weights and targets")
        if group.weights and (layout := group.format or config.format) not in _FORMATS:
            raise UnsupportedFormat(
                f"{place}: the format {layout!r} is not supported; known: {', '.join(_FORMATS)}"
            )
        scheme = _scheme(group.weights, place) if group.weights else None
        rounds = group.input_activations is not None and group.input_activations.num_bits <= 8
        targeted |= {t: Rule(_pattern(t), scheme, rounds_inputs=rounds) for t in group.targets}
        activations += [str(a) for a in (group.input_activations, group.output_activations) if a]
    if not any(rule.scheme for rule in targeted.values()):
        raise UnsupportedFormat(f"{origin}: config_groups quantizes no weights")
    # The library's order: names, then patterns, then classes.
    targets = sorted(targeted, key=lambda each: (_is_class(each), each.startswith("re:"), each))
    rules = [Rule(_pattern(target), None) for target in config.ignore]
    rules += [targeted[target] for target in targets]
    report_unknown([config], origin)
    return Spec.of_schemes(
        "compressed_tensors",
        "compressed_tensors",
        checked_rules([*rules, Rule("", None)], origin, "targets and ignore"),
        activations=" and ".join(dict.fromkeys(activations)) or None,
        kv_cache=str(config.kv_cache_scheme) if config.kv_cache_scheme else None,
    )


def _refuse_what_we_cannot_apply(config: _Config, origin: str) -> None:
    # In the format "dense", sparse weights are only weights with many zeros.
    if (layout := as_word((config.sparsity_config or {}).get("format", "dense"))) != "dense":
        raise UnsupportedFormat(f"{origin}: sparsity_config ({layout}) is not supported")
    if config.moe_sparsity_config:
        raise UnsupportedFormat(f"{origin}: moe_sparsity_config is not supported")
    transforms = _Transforms.read({f"{origin}: transform_config": config.transform_config or {}})
    for name, transform in transforms.config_groups.items():
        for location in (each.location for each in transform.apply):
            if location not in _FOLDED_TRANSFORMS:
                raise UnsupportedFormat(
                    f"{origin}: transform_config runs {name} on each layer's {location}, which is "
                    "not supported; only transforms that are folded into the weights are"
                )


def _scheme(numbers: _Numbers, place: str) -> Scheme:
    size, bits, is_float = numbers.group_size, numbers.num_bits, numbers.type == "float"
    strategy = numbers.strategy or {None: "tensor", WHOLE: "channel"}.get(size, "group")
    if strategy in ("group", "tensor_group") and size:
        rows = 1
    elif strategy == "block" and numbers.block_structure:
        rows, size = numbers.block_structure
    elif strategy in ("tensor", "channel"):
        rows, size = WHOLE if strategy == "tensor" else 1, WHOLE
    else:
        raise QuantdockError(
            f"{place}: the strategy {strategy} lacks group_size or block_structure"
        )
    is_ordered = numbers.actorder in ("group", "dynamic", "true") and size != WHOLE
    scheme = Scheme(bits, size, is_float, rows, not numbers.symmetric, is_ordered)
    is_fp4 = bits == 4 and rows == 1 and size in (NVFP4_GROUP, MXFP4_GROUP)
    if not ((bits == 8 or is_fp4) if is_float else 1 <= bits <= 8):
        raise UnsupportedFormat(f"{place}: num_bits and type give {scheme}, which is not supported")
    if is_float and (scheme.has_zeros or is_ordered):
        raise UnsupportedFormat(
            f"{place}: floats that are not symmetric, or have actorder, are not supported"
        )
    return scheme


def _is_class(target: str) -> bool:
    return re.fullmatch(r"[A-Z]\w*", target) is not None


def _pattern(target: str) -> str:
    if target.startswith("re:"):
        return target.removeprefix("re:")
    return _CLASSES.get(target, f"{re.escape(target)}$")


def write(schemes: Mapping[str, Scheme], dense: Iterable[str]) -> dict[str, Any]:
    """The config for these packed layers. ``dense`` names the matrices that are not."""
    layers: dict[Scheme, list[str]] = defaultdict(list)
    for name, scheme in schemes.items():
        layers[scheme].append(name)
    usual = max(layers, key=lambda scheme: len(layers[scheme]))
    layers[usual] = ["Linear", *filter(is_head, layers[usual])]  # for vLLM a head is no Linear
    # Then Transformers fails on a narrower layer's shape, where it would misread a wider one.
    widest_first = sorted(layers, key=lambda scheme: (-scheme.bits, scheme != usual))
    groups = {
        f"group_{i}": {
            "targets": layers[scheme],
            "weights": _numbers(scheme),
            "input_activations": None,
            "output_activations": None,
            "format": _format(scheme),
        }
        for i, scheme in enumerate(widest_first)
    }
    # A tied head has no tensor, but is a linear layer in the model.
    linear = (name for name in dict.fromkeys([*dense, "lm_head"]) if not is_embedding(name))
    formats = set(map(_format, layers))
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [name for name in linear if name not in schemes],
    }


def _format(scheme: Scheme) -> str:
    if not scheme.is_float:
        return "pack-quantized"
    if scheme.bits == 4:
        return f"{'nv' if scheme.group_size == NVFP4_GROUP else 'mx'}fp4-pack-quantized"
    return "mxfp8-quantized" if scheme.has_exponents else "naive-quantized"


def _numbers(scheme: Scheme) -> dict[str, Any]:
    numbers: dict[str, Any] = {
        "num_bits": scheme.bits,
        "type": "float" if scheme.is_float else "int",
        "symmetric": not scheme.has_zeros,
        "dynamic": False,
    }
    if scheme.group_size == WHOLE:
        return numbers | {"strategy": "channel"}
    if scheme.rows > 1:
        return numbers | {"strategy": "block", "block_structure": [scheme.rows, scheme.group_size]}
    numbers |= {"strategy": "group", "group_size": scheme.group_size}
    if scheme.has_exponents:
        return numbers | {"scale_dtype": "torch.uint8"}
    if scheme.is_float and scheme.bits == 4:
        return numbers | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    return numbers | {"actorder": "group"} if scheme.act_order else numbers
