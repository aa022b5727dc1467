"""The many ways in which one quantization setting gets written down."""

import re
from collections.abc import Mapping
from enum import Enum
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from quantdock.errors import QuantdockError

MAX_PATTERNS = 10_000
MAX_PATTERN_LENGTH = 10_000

QUANT_METHODS = {
    **dict.fromkeys(["gptq", "gptq_v2", "gptq_marlin", "omniquant"], "gptq"),
    **dict.fromkeys(["awq", "awq_ipex", "awq_marlin"], "awq"),
    "marlin": "marlin",
    "rotorquant": "rotorquant",
}
_SYNONYMS = {
    "method": "quant_method",
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "groupsize": "group_size",
    "act_order": "desc_act",
    "checkpoint_format": "layout",
    "format": "layout",
}


class UnsupportedFormat(QuantdockError):
    """The config names a method or layout that is not ours, and that an engine may know itself."""


def _word(value: Any) -> Any:
    if isinstance(value, Enum):  # Transformers' config objects
        value = value.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip().lower().replace("-", "_") if isinstance(value, str | int) else value


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _group_size(value: int) -> int:
    if value != -1 and not 0 < value < 1 << 31:
        raise ValueError("expected a positive size, or -1 for one group per row")
    return value


def _flattened(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return [value]
    return [name for entry in value for name in _flattened(entry)]


Word = Annotated[str, BeforeValidator(_word)]
Number = Annotated[int, BeforeValidator(_not_a_flag)]
Flag = Annotated[bool, BeforeValidator(_word)]
Names = Annotated[tuple[str, ...], BeforeValidator(_flattened)]
Patterns = Annotated[
    dict[Annotated[str, Field(max_length=MAX_PATTERN_LENGTH)], Any], Field(max_length=MAX_PATTERNS)
]


class Settings(BaseModel):
    """One file's settings under one name each. Keys that change no number are ignored."""

    quant_method: Word | None = None
    layout: Word | None = None
    version: Word | None = None
    backend: Word | None = None
    is_marlin_format: Flag | None = None
    bits: Number | None = None
    group_size: Annotated[Number, AfterValidator(_group_size)] | None = None
    sym: Flag | None = None
    desc_act: Flag | None = None
    lm_head: Flag | None = None
    dynamic: Patterns | None = None
    modules_to_not_convert: Names | None = None
    modules_in_block_to_quantize: Names | None = None
    rotation: Word | None = None
    model_id: str | None = None
    meta: Any = None

    @property
    def by_gptqmodel(self) -> bool:
        """Whether GPTQModel 0.9 or later wrote the file, and not only read or converted it."""
        writers = self.meta.get("quantizer") if isinstance(self.meta, dict) else None
        versions = re.findall(r"gptqmodel:(\d{1,4})\.(\d{1,4})", str(writers), re.IGNORECASE)
        return any((int(major), int(minor)) >= (0, 9) for major, minor in versions)


def read_settings(config: Any, origin: str) -> Settings:
    if not isinstance(config, Mapping):
        raise QuantdockError(f"{origin}: expected an object of settings, found {config!r:.60}")
    entries = [(_word(key), key, value) for key, value in config.items() if value not in (None, "")]
    _refuse_foreign_method(entries, origin)
    values: dict[str, Any] = {}
    spelled: dict[str, Any] = {}
    for word, key, value in entries:
        name = "sym" if word == "zero_point" else _SYNONYMS.get(word, word)
        if name not in Settings.model_fields:
            continue
        try:
            parsed = getattr(Settings.model_validate({name: value}), name)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise QuantdockError(f"{origin}: {key} is {value!r:.60}: {reason}") from None
        parsed = not parsed if word == "zero_point" else parsed
        # GPTQModel writes AWQ's zero_point beside a sym that it did not use; the tensors decide.
        if values.setdefault(name, parsed) != parsed and name != "sym":
            raise QuantdockError(
                f"{origin}: {spelled[name]} and {key} disagree ({values[name]!r} and {parsed!r})"
            )
        spelled[name] = key
    return Settings.model_construct(**values)


def _refuse_foreign_method(entries: list[tuple[str, Any, Any]], origin: str) -> None:
    """Before any other key is judged: other methods give the same keys other meanings."""
    for word, _, value in entries:
        if word in ("quant_method", "method") and str(_word(value)) not in (*QUANT_METHODS, ""):
            raise UnsupportedFormat(
                f"{origin}: quant_method {value!r:.60} is not supported; "
                "quantdock reads gptq, omniquant, awq, marlin and rotorquant"
            )
