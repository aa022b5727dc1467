"""Any spelling of a quantization config, from any of its files, as one frozen ``Spec``."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from quantdock.checkpoint.config import dialects as configs
from quantdock.checkpoint.config.names import is_embedding, is_head
from quantdock.checkpoint.config.rules import Rule, RuleIndex, is_sorted, read_rules
from quantdock.checkpoint.config.scheme import Scheme
from quantdock.checkpoint.config.settings import (
    QUANT_METHODS,
    MisreadFormat,
    Settings,
    UnsupportedFormat,
    as_word,
    is_harmless,
    read_settings,
)
from quantdock.checkpoint.store.files import read_config, read_json
from quantdock.errors import CheckpointWarning, QuantdockError
from quantdock.weight import FP8, MXFP4, NVFP4, Weight, held_bits

if TYPE_CHECKING:
    import torch

    from quantdock.weight.rotation import RotationKind
from quantdock.weight.trellis import STREAM

__all__ = [
    "MisreadFormat",
    "Spec",
    "UnsupportedFormat",
    "is_embedding",
    "is_head",
    "parse_spec",
    "read_spec",
]

ROTOR_VERSION, TRELLIS_VERSION = 1, 2  # only files with a trellis need the second
SIDE_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")

_FORMATS: dict[str, dict[str | None, str]] = {
    "gptq": {
        None: "gptq",
        "gptq": "gptq",
        "gptq_v2": "gptq",
        "gptq_p": "gptq_p",
        "marlin": "marlin",
    },
    "marlin": {None: "marlin", "gptq": "marlin", "marlin": "marlin"},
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
_PER_LAYER = ("bits", "group_size", "sym", "desc_act", "rotation", "adapter", "activation")
_ROTATIONS = ("butterfly", "rotor", "quaternion", "planar")
_WIDTHS = {"gptq": (2, 3, 4, 8), "marlin": (4,), "awq": (4,), "rotorquant": (2, 3, 4)}

# A layer's bits and group size, as far as a config states them; None if it is to stay dense.
Stated = tuple[int | None, int | None] | None


@dataclass(frozen=True)
class Spec:
    """What a checkpoint's configs say. None means that they do not."""

    format: str
    label: str = ""  # quant_method
    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None
    desc_act: bool | None = None
    zero_points: Literal["v1", "v2"] | None = None
    by_gptqmodel: bool = False  # its v1 files store a zero point of 0 in their own way
    lm_head: bool = False
    dynamic: tuple[Rule, ...] = ()
    dense_modules: frozenset[str] = frozenset()
    packed_modules: frozenset[str] = frozenset()
    rotation: RotationKind | None = None
    has_trellis: bool = False  # whether RotorQuant's layers may
    model_id: str | None = None
    fp8_block: tuple[int, int] | None = None
    activations: str | None = None  # the type, such as "FP8", if it asks for quantized ones
    kv_cache: str | None = None  # likewise
    # EXL3's, by layer. That of "" goes for the others.
    codebooks: Mapping[str, str] = field(default_factory=dict, hash=False)

    @cached_property
    def schemes(self) -> tuple[Scheme, ...]:
        """Those of a compressed-tensors, AutoRound or FP8 config. Empty for GPTQ and its kin."""
        return tuple(dict.fromkeys(rule.scheme for rule in self.dynamic if rule.scheme))

    @property
    def changes(self) -> str | None:
        """What the file asks for that running its weights on our kernels leaves out."""
        asked = [f"{self.activations} activations"] * bool(self.activations)
        asked += [f"an {self.kv_cache} KV cache"] * bool(self.kv_cache)
        if not asked:
            return None
        return (
            f"the config asks for {' and '.join(asked)}; quantdock runs the same weights without "
            "that rounding, in the model's dtype"
        )

    @property
    def method(self) -> str:
        """The name under which the engines serve this format."""
        if self.schemes or self.format == "exl3":
            return "quantdock"
        if self.format == "rotorquant":
            return "rotorquant"
        return "awq-ipex" if self.format.startswith("awq") else "omniquant"

    @cached_property
    def _rules(self) -> RuleIndex:
        return RuleIndex(self.dynamic)

    @cached_property
    def _rules_are_sorted(self) -> bool:
        return is_sorted([rule.key for rule in self.dynamic])

    def stated_settings(self, name: str) -> Stated:
        """A layer's settings under the first rule that matches it."""
        return self._under(next(self._rules.matching(name), Rule("")))

    def possible_settings(self, name: str) -> list[Stated]:
        """The same, followed by the other matching rules' if their order may have been lost."""
        if not self._rules_are_sorted:
            return [self.stated_settings(name)]
        return list(dict.fromkeys(map(self._under, list(self._rules.matching(name)) or [Rule("")])))

    def stated_scheme(self, name: str) -> Scheme | None:
        return next(self._rules.matching(name), Rule("")).scheme

    def possible_schemes(self, name: str) -> list[Scheme]:
        """Those that match the name come first. A config may know a layer by another name."""
        matching = [rule.scheme for rule in self._rules.matching(name) if rule.scheme]
        return list(dict.fromkeys([*matching, *self.schemes]))

    def _under(self, rule: Rule) -> Stated:
        return None if rule.skip else (rule.bits or self.bits, rule.group_size or self.group_size)

    def layer_settings(self, name: str) -> tuple[int, int] | None:
        """Bits and group size from the config alone; None for a layer that it leaves dense."""
        if self.schemes:
            scheme = self.stated_scheme(name)
            return None if scheme is None else (scheme.bits, scheme.group_size)
        parts = name.split(".")
        if is_head(name):
            listed = self.lm_head or self.format == "exl3"
        elif self.packed_modules:
            listed = any(".".join(parts[i:]) in self.packed_modules for i in range(len(parts)))
        else:
            listed = not is_embedding(name)
        runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        if not listed or (self.dense_modules and not self.dense_modules.isdisjoint(runs)):
            return None
        stated = self.stated_settings(name)
        return None if stated is None else (stated[0] or 4, stated[1] or 128)

    def random_weight(
        self, name: str, out_features: int, in_features: int, device: torch.device | str = "cpu"
    ) -> Weight | None:
        """What ``--load-format dummy`` puts in a layer."""
        from quantdock.weight import synthetic

        if (settings := self.layer_settings(name)) is None:
            return None
        bits, group_size = settings
        if self.format == "exl3":
            return synthetic.random_exl3_weight(out_features, in_features, bits, device=device)
        scheme = self.stated_scheme(name)
        if scheme and scheme.is_float:
            decoding = FP8 if bits == 8 else MXFP4 if scheme.has_exponents else NVFP4
            return synthetic.random_float_weight(
                out_features, in_features, decoding, group_size, device=device
            )
        if self.rotation:
            group_size = min(group_size, in_features & -in_features)
        weight = synthetic.random_weight(
            out_features,
            in_features,
            held_bits(bits),
            group_size,
            act_order=scheme.act_order if scheme else bool(self.desc_act) and group_size != -1,
            symmetric=not scheme.has_zeros if scheme else bool(self.sym),
            rotation=self.rotation,
            device=device,
        )
        is_trellis = self.has_trellis and group_size >= STREAM
        return synthetic.with_trellis(weight) if is_trellis else weight


def parse_spec(config: Mapping[str, Any], origin: str = "quantization_config") -> Spec:
    if (label := configs.label_of(config)) is None:
        return _resolve(read_settings(config, origin), origin)
    found = configs.READERS[label](config, origin)
    _warn_of_unknown(found.unknown, origin)
    return Spec(
        format=found.format,
        label=label,
        sym=not any(rule.scheme.has_zeros for rule in found.rules if rule.scheme),
        zero_points=found.zero_points,
        dynamic=found.rules,
        activations=found.activations,
        kv_cache=found.kv_cache,
        codebooks=found.codebooks,
    )


def read_spec(folder: Path) -> Spec | None:
    """Merge ``config.json`` and the side files. None if none of them mentions quantization."""
    stated = quantization_configs(folder)
    if any(map(configs.label_of, stated.values())):
        return parse_spec(_merged(stated), " and ".join(stated))
    found = {origin: read_settings(config, origin) for origin, config in stated.items()}
    if not found:
        return None
    merged: dict[str, tuple[Any, str]] = {}
    for origin, settings in found.items():
        for key, value in settings.model_dump(exclude_none=True).items():
            first, first_origin = merged.setdefault(key, (value, origin))
            if key == "unknown":
                merged[key] = (*first, *value), origin
            if _meaning(key, first) == _meaning(key, value):
                if key == "dynamic" and is_sorted(first):  # a side file keeps the maker's order
                    merged[key] = value, origin
                continue
            conflict = f"{first_origin} says {key} is {first!r}, but {origin} says {value!r}"
            if key in ("sym", "desc_act", "lm_head"):
                warnings.warn(f"{conflict}; the tensors decide", CheckpointWarning, stacklevel=2)
            elif key in ("quant_method", "layout", "bits", "group_size", "dynamic", "rotation"):
                raise QuantdockError(f"{conflict}: correct or remove the wrong one")
    settings = Settings.model_validate({key: value for key, (value, _) in merged.items()})
    return _resolve(settings, " and ".join(found))


def _merged(stated: dict[str, dict[str, Any]]) -> Any:
    """Configs with a vocabulary of their own, which must agree key by key."""
    if len(stated) == 1:
        return next(iter(stated.values()))
    merged: dict[str, tuple[Any, str]] = {}
    for origin, config in stated.items():
        if not isinstance(config, dict):
            raise QuantdockError(f"{origin}: expected an object of settings, found {config!r:.60}")
        for key, value in ((as_word(k), v) for k, v in config.items() if v is not None):
            first, first_origin = merged.setdefault(key, (value, origin))
            if as_word(first) != as_word(value) and not is_harmless(key):
                raise QuantdockError(
                    f"{first_origin} says {key} is {first!r:.60}, but {origin} says "
                    f"{value!r:.60}: correct or remove the wrong one"
                )
    return {key: value for key, (value, _) in merged.items()}


def quantization_configs(folder: Path) -> dict[str, dict[str, Any]]:
    """Each quantization config in a folder, as written, by the file that holds it."""
    found = {str(folder / "config.json"): _stated_in(read_config(folder))}
    for name in SIDE_FILES:
        if (folder / name).exists():
            found[str(folder / name)] = read_json(folder / name)
    return {origin: value for origin, value in found.items() if value}


def may_be_ours(folder: Path) -> bool:
    """For configs that we refuse, such as one that repeats a key: judged as engines read them."""
    if any((folder / name).exists() for name in SIDE_FILES):
        return True
    try:
        stated = _stated_in(json.loads((folder / "config.json").read_bytes()))
        return bool(stated and not configs.label_of(stated) and parse_spec(stated))
    except UnsupportedFormat:
        return False
    except QuantdockError:
        return True
    except (OSError, ValueError, RecursionError):  # the engine will say so too
        return False


def _stated_in(config: Any) -> Any:
    stated = None
    for holder in (config.get("text_config"), config) if isinstance(config, dict) else ():
        for key, value in holder.items() if isinstance(holder, dict) else ():
            if key.strip().lower() == "quantization_config":
                stated = value or stated
            elif key == "compression_config" and configs.label_of(value):  # its name until 2024
                stated = stated or value
    return stated


def _meaning(key: str, value: Any) -> Any:
    return QUANT_METHODS.get(value, value) if key == "quant_method" else value


def _quant_method(settings: Settings, origin: str) -> str:
    if not settings.quant_method and settings.bits is None and settings.layout is None:
        raise UnsupportedFormat(f"{origin} names neither a quant_method nor a bit width")
    if not settings.quant_method and settings.rotation in _ROTATIONS:
        return "rotorquant"
    if not settings.quant_method:
        return "awq" if settings.version is not None or settings.layout == "gemm" else "gptq"
    return QUANT_METHODS[settings.quant_method]


def _resolve(settings: Settings, origin: str) -> Spec:
    method, layout = _quant_method(settings, origin), settings.layout
    if method == "awq":
        layout = "llm_awq" if settings.backend == "llm_awq" else settings.version or layout
    elif settings.is_marlin_format:
        layout = "marlin"
    elif settings.quant_method == "gptq_v2":
        layout = "gptq_v2"
    entries = {
        key: _rule_settings(key, values, origin) for key, values in (settings.dynamic or {}).items()
    }
    stated = [settings, *filter(None, entries.values())]
    for each in stated:
        _refuse_what_engines_ignore(each, method, origin)
    if layout not in _FORMATS[method]:
        known = ", ".join(name for name in _FORMATS[method] if name)
        raise (UnsupportedFormat if layout in _LAYOUTS_OF_OTHERS else MisreadFormat)(
            f"{origin}: the {method} layout {layout!r} is not supported; known: {known}"
        )
    if method == "rotorquant":
        _check_rotor(settings, origin)
    dynamic = read_rules(entries, origin)
    for bits in (settings.bits, *(rule.bits for rule in dynamic)):
        if bits is not None and bits not in _WIDTHS[method]:
            widths = ", ".join(map(str, _WIDTHS[method]))
            raise UnsupportedFormat(f"{origin}: bits is {bits}, but {method} has only {widths}")
    _warn_of_what_is_not_applied(stated, origin)
    spec = Spec(
        format=_FORMATS[method][layout],
        label=settings.quant_method or "",
        bits=settings.bits,
        group_size=settings.group_size,
        sym=settings.sym,
        desc_act=settings.desc_act,
        by_gptqmodel=settings.by_gptqmodel,
        lm_head=bool(settings.lm_head),
        dynamic=dynamic,
        dense_modules=frozenset(settings.modules_to_not_convert or ()),
        packed_modules=frozenset(settings.modules_in_block_to_quantize or ()),
        rotation=settings.rotation,  # type: ignore[arg-type]
        has_trellis=method == "rotorquant" and settings.version == str(TRELLIS_VERSION),
        model_id=settings.model_id,
        fp8_block=settings.weight_block_size,
    )
    if spec.format.endswith("marlin"):
        return replace(spec, bits=4, sym=True)
    if spec.format == "gptq" and (layout or spec.by_gptqmodel):
        return replace(spec, zero_points="v2" if layout == "gptq_v2" else "v1")
    return spec


def _check_rotor(settings: Settings, origin: str) -> None:
    version = settings.version or ""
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
    if settings.rotation not in _ROTATIONS:
        raise QuantdockError(
            f"{origin}: rotation is {settings.rotation!r}; expected butterfly, rotor, quaternion "
            "or planar"
        )


def _rule_settings(key: str, values: Any, origin: str) -> Settings | None:
    if key.startswith("-:") or values is False:
        return None
    origin = f"{origin}: dynamic[{key!r}]"
    settings = read_settings(values or {}, origin)
    # One layer can differ from the others in these alone.
    others = settings.model_fields_set - {*_PER_LAYER, "unknown"}
    settings.unknown += tuple(sorted(others))
    return settings


def _refuse_what_engines_ignore(settings: Settings, method: str, origin: str) -> None:
    if settings.rotation and method != "rotorquant":
        raise MisreadFormat(
            f"{origin}: rotation {settings.rotation!r} with {method} needs a transform at run time "
            "that neither quantdock nor the engines apply: run the model on GPTQModel's own "
            "kernels, or quantize it without rotation"
        )
    if settings.adapter:
        raise MisreadFormat(
            f"{origin}: adapter corrects the weights from a file that neither quantdock nor the "
            "engines load: remove the setting, and attach that file as a LoRA adapter"
        )


def _warn_of_unknown(keys: Iterable[str], origin: str) -> None:
    if unknown := dict.fromkeys(keys):
        warnings.warn(
            f"{origin}: quantdock does not know {', '.join(map(repr, unknown))}, and reads the "
            "weights without it: check the model with `quantdock eval`",
            CheckpointWarning,
            stacklevel=2,
        )


def _warn_of_what_is_not_applied(stated: list[Settings], origin: str) -> None:
    _warn_of_unknown((key for settings in stated for key in settings.unknown), origin)
    if any(settings.activation for settings in stated):
        warnings.warn(
            f"{origin}: activation asks for quantized inputs; quantdock runs the same weights on "
            "inputs in the model's dtype",
            CheckpointWarning,
            stacklevel=2,
        )
