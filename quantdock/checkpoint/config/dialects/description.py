"""What these configs have in common: how they are checked, and what comes of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from quantdock.checkpoint.config.rules import Rule
from quantdock.checkpoint.config.settings import as_word, is_harmless
from quantdock.errors import QuantdockError


@dataclass(frozen=True)
class Description:
    format: str
    rules: tuple[Rule, ...]  # the first that matches a layer applies; the last matches any
    zero_points: Literal["v1", "v2"] | None = None
    activations: str | None = None
    kv_cache: str | None = None
    codebooks: Mapping[str, str] = field(default_factory=dict)
    unknown: tuple[str, ...] = ()


class Section(BaseModel):
    """One object of a config, in any letter case. Keys that it does not know are kept."""

    model_config = ConfigDict(extra="allow")
    harmless: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _under_one_spelling(cls, stated: Any) -> Any:
        if not isinstance(stated, Mapping):
            return stated
        values: dict[str, Any] = {}
        for key, value in stated.items():
            if value not in (None, "") and values.setdefault(str(as_word(key)), value) != value:
                raise ValueError(f"{key} is stated twice, with different values")
        return values

    @classmethod
    def read(cls, config: Mapping[str, Any], origin: str) -> Self:
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the config"
            found = "missing" if first["type"] == "missing" else f"{first['input']!r:.60}"
            reason = first["msg"].removeprefix("Value error, ")
            raise QuantdockError(f"{origin}: {place} is {found}: {reason}") from None

    def unknown(self) -> Iterator[str]:
        """Here and in the sections below."""
        for key in self.model_extra or ():
            if key != "quant_method" and key not in self.harmless and not is_harmless(key):
                yield key
        for value in vars(self).values():
            for each in value.values() if isinstance(value, dict) else [value]:
                if isinstance(each, Section):
                    yield from each.unknown()
