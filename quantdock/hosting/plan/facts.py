"""What a plan is made from: the model, the device, the engine's offer and the user's choices."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from quantdock.errors import QuantdockError

Capability = tuple[int, int]

TURING: Capability = (7, 5)
AMPERE: Capability = (8, 0)
DTYPES = ("bfloat16", "float16", "float32")

# Decoders whose residual stream can pass float16's 65,504.
GUARDED_FAMILIES = frozenset({"gemma2", "gemma3", "gemma3_text", "shieldgemma2"})
OVERFLOWING_FAMILIES = GUARDED_FAMILIES | {"glm4"}

_DTYPE_ALIASES = {"half": "float16", "float": "float32", "auto": None, "none": None}
_SOFT_CAP_KEYS = ("attn_logit_softcapping", "attn_logits_soft_cap", "max_attn_value")
_OTHER_TOWERS = re.compile("vision|visual|audio|video|image|quantization")
# A config.json leaves out what equals its class's default.
_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma2": {"attn_logit_softcapping": 50.0, "head_dim": 256},
    "vaultgemma": {"attn_logit_softcapping": 50.0, "head_dim": 256},
    "gemma3_text": {"head_dim": 256},
}


def dtype_name(dtype: object) -> str | None:
    """One spelling for ``"half"``, ``torch.float16`` and the rest; None for ``"auto"``."""
    name = str(dtype).lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def capability_text(capability: Capability) -> str:
    return f"{capability[0]}.{capability[1]}"


@dataclass(frozen=True)
class Model:
    family: str = ""
    dtype: str | None = None
    soft_cap: float | None = None
    head_size: int | None = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Read a config.json, or a Transformers config's ``to_dict()``."""
        parts = list(_text_configs(config))
        families = [str(part.get("model_type") or "") for part in parts]
        capped = [part for part in parts if _soft_cap(part)]
        return cls(
            family=next((name for name in families if name in OVERFLOWING_FAMILIES), families[0]),
            dtype=_first(dtype_name(p.get("dtype") or p.get("torch_dtype")) for p in parts),
            soft_cap=_soft_cap(capped[0]) if capped else None,
            head_size=_first(_head_size(part) for part in capped or parts),
        )


@dataclass(frozen=True)
class Device:
    """``capabilities`` has one entry for each NVIDIA GPU in use, and counts only on "cuda"."""

    platform: str
    capabilities: tuple[Capability, ...] = ()

    @classmethod
    def nvidia(cls, *capabilities: str | float | Capability) -> Self:
        """From ``"7.5"``, ``7.5``, ``"sm_75"`` or ``(7, 5)``."""
        return cls("cuda", tuple(map(_parse_capability, capabilities)))

    @property
    def oldest(self) -> Capability | None:
        # ROCm reports capabilities too, and they mean something else.
        return min(self.capabilities, default=None) if self.platform == "cuda" else None

    @property
    def lacks_bfloat16(self) -> bool:
        return self.oldest is not None and self.oldest < AMPERE

    def __str__(self) -> str:
        if self.oldest is None:
            return self.platform
        mixed = " (the oldest GPU in use)" if len(set(self.capabilities)) > 1 else ""
        return f"capability {capability_text(self.oldest)}{mixed}"


@dataclass(frozen=True)
class Backend:
    """An attention backend. None for a limit means that there is none."""

    name: str
    applies_soft_cap: bool = True
    min_capability: Capability | None = None
    head_sizes: Collection[int] | None = None
    dtypes: Collection[str] = DTYPES
    unavailable: str | None = None  # why this installation or these settings rule it out
    warning: str | None = None  # shown when the backend is chosen

    def refusal(self, model: Model, device: Device, dtype: str) -> str | None:
        if self.min_capability and device.oldest and device.oldest < self.min_capability:
            return f"needs capability {capability_text(self.min_capability)}"
        if self.head_sizes and model.head_size and model.head_size not in self.head_sizes:
            return f"does not take head size {model.head_size}"
        if dtype not in self.dtypes:
            return f"does not take {dtype}"
        return self.unavailable


@dataclass(frozen=True)
class Engine:
    """What an engine offers on this device."""

    name: str
    # Best first. If none applies a soft cap, a capped model is refused; if there are none at all,
    # the engine has a single backend here, which applies it.
    backends: tuple[Backend, ...] = ()
    dtypes: Collection[str] = DTYPES
    default_dtype: str | None = None  # what it would choose alone; None follows the config
    has_guard: bool = False
    limits: tuple[str, ...] = ()  # what is installed and cannot run on this device


@dataclass(frozen=True)
class Choices:
    dtype: str | None = None
    backend: str | None = None  # wins
    preferred_backend: str | None = None  # yields where it cannot run


def _text_configs(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The config and those nested in it, outermost first, without vision and audio towers."""
    yield {**_CLASS_DEFAULTS.get(str(config.get("model_type")), {}), **config}
    for key, value in config.items():
        if isinstance(value, Mapping) and not _OTHER_TOWERS.search(str(key)):
            yield from _text_configs(value)


def _first(values: Iterator[Any]) -> Any:
    return next(filter(None, values), None)


def _soft_cap(config: Mapping[str, Any]) -> float | None:
    for key in _SOFT_CAP_KEYS:
        if not (cap := config.get(key)):
            continue
        if not isinstance(cap, int | float) or not 0 < cap < math.inf:
            raise QuantdockError(f"config.json: {key} is {cap!r}; use a positive number or null")
        return float(cap)
    return None


def _head_size(config: Mapping[str, Any]) -> int | None:
    size, hidden, heads = map(config.get, ("head_dim", "hidden_size", "num_attention_heads"))
    if isinstance(size, int):
        return size
    return hidden // heads if isinstance(hidden, int) and isinstance(heads, int) and heads else None


def _parse_capability(value: str | float | Capability) -> Capability:
    if isinstance(value, tuple):
        return value[0], value[1]
    text = str(value).strip().lower()
    if text.isdigit() and int(text) < 20:
        text += ".0"
    if not (match := re.fullmatch(r"(?:sm_?)?([1-9]\d?)\.?(\d)", text)):
        raise QuantdockError(f"{value!r} is not a compute capability: write it as 7.5 or 8.0")
    return int(match[1]), int(match[2])
