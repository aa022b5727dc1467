"""Any spelling of a quantization config, from any of its files, as one frozen ``Spec``."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import regex

from quantdock.checkpoint.files import read_config, read_json
from quantdock.checkpoint.settings import QUANT_METHODS, Settings, UnsupportedFormat, read_settings
from quantdock.errors import CheckpointWarning, QuantdockError

if TYPE_CHECKING:
    import torch

    from quantdock.weight import Weight
    from quantdock.weight.rotation import RotationKind

__all__ = ["Spec", "UnsupportedFormat", "parse_spec", "read_spec"]

ROTOR_VERSION = 1
SIDE_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
MAX_REPEATS = 10_000  # compiling unrolls them, and has no time limit
PATTERN_SECONDS = 1.0  # for one `dynamic` pattern on one layer name

_FORMATS: dict[str, dict[str | None, str]] = {
    "gptq": {None: "gptq", "gptq": "gptq", "gptq_v2": "gptq", "marlin": "marlin"},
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
_WIDTHS = {"gptq": (2, 3, 4, 8), "marlin": (4,), "awq": (4,), "rotorquant": (2, 3, 4)}


def is_head(layer: str) -> bool:
    return layer.rpartition(".")[2] in ("lm_head", "embed_out")


def is_embedding(layer: str) -> bool:
    return (
        re.search(r"(^|\.)(embed_(tokens\w*|in|positions)|\w*embeddings?|wte|wpe)$", layer)
        is not None
    )


@dataclass(frozen=True)
class Override:
    """One entry of ``dynamic``."""

    pattern: str
    skip: bool = False
    bits: int | None = None
    group_size: int | None = None

    def matches(self, name: str) -> bool:
        try:
            return regex.match(self.pattern, name, timeout=PATTERN_SECONDS) is not None
        except TimeoutError:
            raise QuantdockError(
                f"the dynamic pattern {self.pattern!r} took over {PATTERN_SECONDS:g} s on {name}: "
                "simplify it"
            ) from None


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
    dynamic: tuple[Override, ...] = ()
    dense_modules: tuple[str, ...] = ()
    packed_modules: tuple[str, ...] = ()
    rotation: RotationKind | None = None
    model_id: str | None = None

    @property
    def method(self) -> str:
        """The name under which the engines serve this format."""
        if self.format == "rotorquant":
            return "rotorquant"
        return "awq-ipex" if self.format.startswith("awq") else "omniquant"

    def stated_settings(self, name: str) -> tuple[int | None, int | None] | None:
        """A layer's bits and group size as far as they are stated; None if it is skipped."""
        override = next((o for o in self.dynamic if o.matches(name)), Override(""))
        if override.skip:
            return None
        return override.bits or self.bits, override.group_size or self.group_size

    def layer_settings(self, name: str) -> tuple[int, int] | None:
        """Bits and group size from the config alone; None for a layer that it leaves dense."""
        if is_head(name):
            listed = self.lm_head
        elif self.packed_modules:
            listed = any(f".{name}".endswith(f".{module}") for module in self.packed_modules)
        else:
            listed = not is_embedding(name)
        if not listed or any(f".{module}." in f".{name}." for module in self.dense_modules):
            return None
        stated = self.stated_settings(name)
        return None if stated is None else (stated[0] or 4, stated[1] or 128)

    def random_weight(
        self, name: str, out_features: int, in_features: int, device: torch.device | str = "cpu"
    ) -> Weight | None:
        """What ``--load-format dummy`` puts in a layer."""
        from quantdock.weight.synthetic import random_weight

        if (settings := self.layer_settings(name)) is None:
            return None
        bits, group_size = settings
        if self.rotation:
            group_size = min(group_size, in_features & -in_features)
        return random_weight(
            out_features,
            in_features,
            bits,
            group_size,
            act_order=bool(self.desc_act) and group_size != -1,
            symmetric=bool(self.sym),
            rotation=self.rotation,
            device=device,
        )


def parse_spec(config: Mapping[str, Any], origin: str = "quantization_config") -> Spec:
    return _resolve(read_settings(config, origin), origin)


def read_spec(folder: Path) -> Spec | None:
    """Merge ``config.json`` and the side files. None if none of them mentions quantization."""
    found = {origin: read_settings(c, origin) for origin, c in quantization_configs(folder).items()}
    if not found:
        return None
    merged: dict[str, tuple[Any, str]] = {}
    for origin, settings in found.items():
        for key, value in settings.model_dump(exclude_none=True).items():
            first, first_origin = merged.setdefault(key, (value, origin))
            if _meaning(key, first) == _meaning(key, value):
                continue
            conflict = f"{first_origin} says {key} is {first!r}, but {origin} says {value!r}"
            if key in ("sym", "desc_act", "lm_head"):
                warnings.warn(f"{conflict}; the tensors decide", CheckpointWarning, stacklevel=2)
            elif key in ("quant_method", "layout", "bits", "group_size", "dynamic", "rotation"):
                raise QuantdockError(f"{conflict}: correct or remove the wrong one")
    settings = Settings.model_validate({key: value for key, (value, _) in merged.items()})
    return _resolve(settings, " and ".join(found))


def quantization_configs(folder: Path) -> dict[str, dict[str, Any]]:
    """Each quantization config in a folder, as written, by the file that holds it."""
    config = read_config(folder)
    found: dict[str, Any] = {}
    for holder in config.get("text_config"), config:
        for key, value in holder.items() if isinstance(holder, dict) else ():
            if key.strip().lower() == "quantization_config":
                found[str(folder / "config.json")] = value or found.get(str(folder / "config.json"))
    for name in SIDE_FILES:
        if (folder / name).exists():
            found[str(folder / name)] = read_json(folder / name)
    return {origin: value for origin, value in found.items() if value}


def _meaning(key: str, value: Any) -> Any:
    return QUANT_METHODS.get(value, value) if key == "quant_method" else value


def _quant_method(settings: Settings, origin: str) -> str:
    if not settings.quant_method and settings.bits is None and settings.layout is None:
        raise UnsupportedFormat(f"{origin} names neither a quant_method nor a bit width")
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
    if layout not in _FORMATS[method]:
        known = ", ".join(name for name in _FORMATS[method] if name)
        raise UnsupportedFormat(
            f"{origin}: the {method} layout {layout!r} is not supported; known: {known}"
        )
    if method == "rotorquant":
        _check_rotor(settings, origin)
    elif settings.rotation:  # GPTQModel's QuaRot files expect a transform at run time
        raise UnsupportedFormat(
            f"{origin}: rotation {settings.rotation!r} is not supported with {method}"
        )
    dynamic = tuple(_override(*entry, origin) for entry in (settings.dynamic or {}).items())
    for bits in (settings.bits, *(override.bits for override in dynamic)):
        if bits is not None and bits not in _WIDTHS[method]:
            widths = ", ".join(map(str, _WIDTHS[method]))
            raise UnsupportedFormat(f"{origin}: bits is {bits}, but {method} has only {widths}")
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
        dense_modules=settings.modules_to_not_convert or (),
        packed_modules=settings.modules_in_block_to_quantize or (),
        rotation=settings.rotation,  # type: ignore[arg-type]
        model_id=settings.model_id,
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
    if int(version) > ROTOR_VERSION:
        raise QuantdockError(
            f"{origin}: rotorquant format version {version} is newer than the version "
            f"{ROTOR_VERSION} that this release reads: upgrade quantdock"
        )
    if settings.rotation not in ("butterfly", "rotor", "quaternion", "planar"):
        raise QuantdockError(
            f"{origin}: rotation is {settings.rotation!r}; expected butterfly, rotor, quaternion "
            "or planar"
        )


def _override(key: str, values: Any, origin: str) -> Override:
    pattern = key[2:] if key.startswith(("+:", "-:")) else key
    try:
        re.compile(pattern)  # the writers' dialect
        if math.prod(int(n) or 1 for n in re.findall(r"\{,?(\d+)", pattern)) > MAX_REPEATS:
            raise ValueError(f"its repeat counts multiply to more than the limit of {MAX_REPEATS}")
        regex.compile(pattern)
    except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
        raise QuantdockError(
            f"{origin}: the dynamic pattern {key!r} is invalid: {error}"
        ) from error
    if key.startswith("-:") or values is False:
        return Override(pattern, skip=True)
    settings = read_settings(values or {}, f"{origin}: dynamic[{key!r}]")
    return Override(pattern, bits=settings.bits, group_size=settings.group_size)
