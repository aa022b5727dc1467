"""GPTQ's config, which AWQ, Marlin, OmniQuant and RotorQuant share: one scheme, and ``dynamic``."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt

from quantdock.checkpoint.config.names import HEAD
from quantdock.checkpoint.config.rules import (
    DENSE_EMBEDDINGS,
    DENSE_HEAD,
    Rule,
    checked_rules,
    is_sorted,
)
from quantdock.checkpoint.config.scheme import UNSTATED, Scheme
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
from quantdock.checkpoint.config.spec import TRELLIS_VERSION, Spec, ZeroPointLabel
from quantdock.errors import MisreadFormat, QuantdockError, UnsupportedFormat, warn
from quantdock.weight.rotation import ROTATION_KINDS

MAX_RULES = 250_000  # the largest mixtures of experts have about 100,000 layers
MAX_PATTERN_LENGTH = 10_000

QUANT_METHODS = {
    **dict.fromkeys(["gptq", "gptq_v2", "gptq_marlin", "omniquant"], "gptq"),
    **dict.fromkeys(["awq", "awq_ipex", "awq_marlin"], "awq"),
    "marlin": "marlin",
    "rotorquant": "rotorquant",
}
_FORMATS: dict[str, dict[str | None, str]] = {  # by method and layout
    "gptq": {
        **dict.fromkeys([None, "gptq", "gptq_v2"], "gptq"),
        "gptq_p": "gptq_p",
        "marlin": "marlin",
    },
    "marlin": dict.fromkeys([None, "gptq", "marlin"], "marlin"),
    "awq": {
        # "exllama" and "ipex" name kernels that Transformers runs on the GEMM layout.
        **dict.fromkeys([None, "gemm", "exllama", "ipex"], "awq_gemm"),
        **dict.fromkeys(["gemv_fast", "llm_awq"], "awq_gemv_fast"),
        "gemv": "awq_gemv",
        "marlin": "awq_marlin",
    },
    "rotorquant": {None: "rotorquant"},
}
# Engines either run these or fail on their tensors' names.
_LAYOUTS_OF_OTHERS = ("marlin_24", "bitblas", "qqq")
_OF_THE_WHOLE_FILE = ("quant_method", "layout", "version", "is_marlin_format", "rotation")
_WIDTHS = {"gptq": (2, 3, 4, 8), "marlin": (4,), "awq": (4,), "rotorquant": (2, 3, 4)}

Patterns = Annotated[
    dict[Annotated[str, Field(max_length=MAX_PATTERN_LENGTH)], Any], Field(max_length=MAX_RULES)
]


class _Config(Section):
    synonyms: ClassVar[Mapping[str, str]] = {
        "method": "quant_method",
        **dict.fromkeys(["w_bit", "wbits"], "bits"),
        **dict.fromkeys(["q_group_size", "groupsize"], "group_size"),
        "act_order": "desc_act",
        **dict.fromkeys(["checkpoint_format", "format"], "layout"),
    }
    advisory = frozenset(  # the tensors decide these, or they change no number
        {"sym", "zero_point", "desc_act", "lm_head", "is_marlin_format", "backend", "meta"}
        | {"model_id", "modules_to_not_convert", "modules_in_block_to_quantize"}
    )

    layout: Word | None = None
    version: Word | None = None
    backend: Word | None = None
    is_marlin_format: Flag | None = None
    bits: Number | None = None
    group_size: GroupSize | None = None
    sym: Flag | None = None
    zero_point: Flag | None = None
    desc_act: Flag | None = None
    lm_head: Flag | None = None
    dynamic: Patterns | None = None
    modules_to_not_convert: Names = ()
    modules_in_block_to_quantize: Names = ()
    rotation: Word | None = None
    model_id: str | None = None
    meta: Any = None
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    adapter: Any = None
    activation: Any = None

    @classmethod
    def meaning(cls, name: str, value: Any) -> Any:
        value = super().meaning(name, value)
        return QUANT_METHODS.get(str(value), value) if name == "quant_method" else value

    @property
    def is_symmetric(self) -> bool | None:
        """GPTQModel writes AWQ's zero_point beside a sym that it did not use."""
        return self.sym if self.zero_point is None else not self.zero_point


def read(configs: Configs) -> Spec:
    _refuse_foreign_methods(configs)
    config, origin = _Config.read(configs), " and ".join(configs)
    method = _method(config, origin)
    # If any file says so, a missing g_idx is a loss.
    config.desc_act = any(
        _Config.meaning("desc_act", value) for _, value in _values(configs, "desc_act", "act_order")
    )
    overrides = {
        key: None
        if key.startswith("-:") or values is False
        else _Config.read({f"{origin}: dynamic[{key!r}]": values or {}})
        for key, values in (config.dynamic or {}).items()
    }
    sections = [config, *filter(None, overrides.values())]
    for each in sections:
        _refuse_what_engines_ignore(each, config, method, origin)
    layout = _layout(config, method, origin)
    if method == "rotorquant":
        _check_rotor(config, origin)
    for bits in (each.bits for each in sections):
        if bits is not None and bits not in _WIDTHS[method]:
            widths = ", ".join(map(str, _WIDTHS[method]))
            raise UnsupportedFormat(f"{origin}: bits is {bits}, but {method} has only {widths}")
    report_unknown(sections, origin)
    if any(each.activation for each in sections):
        warn(
            f"{origin}: activation asks for quantized inputs; quantdock runs the same weights on "
            "inputs in the model's dtype"
        )
    format = _FORMATS[method][layout]
    is_marlin = format.endswith("marlin")
    return Spec(
        format,
        config.quant_method or "",
        4 if is_marlin else config.bits,
        config.group_size,
        sym=is_marlin or config.is_symmetric,
        zero_points=_zero_points(layout, configs) if format == "gptq" else None,
        rules=(
            *_dense_rules(config),
            *checked_rules(_dynamic_rules(overrides, config), origin, "dynamic"),
            Rule("", Scheme(UNSTATED, UNSTATED, act_order=bool(config.desc_act))),
        ),
        rotation=config.rotation,  # type: ignore[arg-type]
        has_trellis=method == "rotorquant" and config.version == str(TRELLIS_VERSION),
        model_id=config.model_id,
        fp8_block=config.weight_block_size,
    )


def _values(configs: Configs, *names: str) -> Iterator[tuple[str, Any]]:
    """Of the settings with these names, each with its origin."""
    for origin, config in configs.items():
        for key, value in config.items() if isinstance(config, Mapping) else ():
            if as_word(key) in names and value not in (None, ""):
                yield origin, value


def _refuse_foreign_methods(configs: Configs) -> None:
    """Before any other key is judged: other methods give the same keys other meanings."""
    for origin, value in _values(configs, "quant_method", "method"):
        if str(as_word(value)) not in (*QUANT_METHODS, ""):
            raise UnsupportedFormat(
                f"{origin}: quant_method {value!r:.60} is not supported; "
                "quantdock reads gptq, omniquant, awq, marlin, rotorquant, compressed-tensors, "
                "auto-round, fp8, modelopt, mxfp4 and exl3"
            )


def _method(config: _Config, origin: str) -> str:
    if config.quant_method:
        return QUANT_METHODS[config.quant_method]
    if config.bits is None and config.layout is None:
        raise UnsupportedFormat(f"{origin} names neither a quant_method nor a bit width")
    if config.rotation in ROTATION_KINDS:
        return "rotorquant"
    return "awq" if config.version is not None or config.layout == "gemm" else "gptq"


def _layout(config: _Config, method: str, origin: str) -> str | None:
    layout = config.layout
    if method == "awq":
        layout = "llm_awq" if config.backend == "llm_awq" else config.version or layout
    elif config.is_marlin_format:
        layout = "marlin"
    elif config.quant_method == "gptq_v2":
        layout = "gptq_v2"
    if layout not in _FORMATS[method]:
        known = ", ".join(name for name in _FORMATS[method] if name)
        raise (UnsupportedFormat if layout in _LAYOUTS_OF_OTHERS else MisreadFormat)(
            f"{origin}: the {method} layout {layout!r} is not supported; known: {known}"
        )
    return layout


def _zero_points(layout: str | None, configs: Configs) -> ZeroPointLabel | None:
    """GPTQModel has its own v1 from 0.9 on. It must have written the file, not only read it."""
    if layout == "gptq_v2":
        return "v2"
    metas = [meta for _, meta in _values(configs, "meta") if isinstance(meta, Mapping)]
    writers = str([meta.get("quantizer") for meta in metas])
    versions = re.findall(r"gptqmodel:(\d{1,4})\.(\d{1,4})", writers, re.IGNORECASE)
    if any((int(major), int(minor)) >= (0, 9) for major, minor in versions):
        return "v1-borrow"
    return "v1" if layout else None


def _dense_rules(config: _Config) -> Iterator[Rule]:
    def any_of(names: Iterable[str]) -> str:
        return rf"(?:.*\.)?(?:{'|'.join(map(re.escape, names))})"

    if not config.lm_head:
        yield DENSE_HEAD
    if config.modules_in_block_to_quantize:
        yield Rule(f"(?!{any_of(config.modules_in_block_to_quantize)}$|.*{HEAD})", None)
    else:
        yield DENSE_EMBEDDINGS
    if config.modules_to_not_convert:
        yield Rule(rf"{any_of(config.modules_to_not_convert)}(?:\.|$)", None)


def _dynamic_rules(overrides: Mapping[str, _Config | None], config: _Config) -> Iterator[Rule]:
    is_unordered = is_sorted(overrides)
    for key, own in overrides.items():
        scheme = None
        if own is not None:
            is_ordered = config.desc_act if own.desc_act is None else own.desc_act
            scheme = Scheme(
                own.bits or UNSTATED, own.group_size or UNSTATED, act_order=bool(is_ordered)
            )
        yield Rule(key[2:] if key.startswith(("+:", "-:")) else key, scheme, is_unordered)


def _check_rotor(config: _Config, origin: str) -> None:
    version = config.version or ""
    if not re.fullmatch(r"[1-9]\d{0,8}", version, re.ASCII):
        raise QuantdockError(
            f"{origin}: this rotorquant package has no format version, so quantdock did not write "
            "it; make one with `quantdock quantize --method rotorquant`"
        )
    if int(version) > TRELLIS_VERSION:
        raise QuantdockError(
            f"{origin}: rotorquant format version {version} is newer than the version "
            f"{TRELLIS_VERSION} that this release reads: upgrade quantdock"
        )
    if config.rotation not in ROTATION_KINDS:
        raise QuantdockError(
            f"{origin}: rotation is {config.rotation!r}; expected {', '.join(ROTATION_KINDS)}"
        )


def _refuse_what_engines_ignore(own: _Config, whole: _Config, method: str, origin: str) -> None:
    if own.rotation and method != "rotorquant":
        raise MisreadFormat(
            f"{origin}: rotation {own.rotation!r} with {method} needs a transform at run time "
            "that neither quantdock nor the engines apply: run the model on GPTQModel's own "
            "kernels, or quantize it without rotation"
        )
    if own.adapter:
        raise MisreadFormat(
            f"{origin}: adapter corrects the weights from a file that neither quantdock nor the "
            "engines load: remove the setting, and attach that file as a LoRA adapter"
        )
    for name in _OF_THE_WHOLE_FILE:
        if (value := getattr(own, name)) and value != getattr(whole, name):
            raise MisreadFormat(
                f"{origin}: dynamic gives some layers their own {name}, {value!r}, but a file has "
                "only one: state it beside bits if it holds for every layer"
            )
