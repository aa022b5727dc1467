"""Every setting that decides a quantizer's output."""

from typing import Annotated, Any, Literal

import regex
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    field_validator,
)

from quantdock.counts import parse_count
from quantdock.errors import QuantdockError
from quantdock.memory import Size

NATIVE_WIDTHS = (2, 3, 4, 8)
_PATTERN_SECONDS = 1.0


def _check_group_size(size: int) -> int:
    if size != -1 and (size < 32 or size % 32):
        raise ValueError("must be a multiple of 32, or -1 for whole rows")
    return size


def _check_bits(bits: float) -> float:
    if not NATIVE_WIDTHS[0] <= bits <= NATIVE_WIDTHS[-1]:
        raise ValueError("should be 2, 3, 4 or 8, or an average between those")
    return int(bits) if bits == int(bits) else bits


def _plain_count(count: Any) -> Any:
    return parse_count(count) if isinstance(count, str) else count


Bits = Literal[2, 3, 4, 8]
GroupSize = Annotated[int, AfterValidator(_check_group_size)]
Count = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Override(_Strict):
    """Other settings for the layers in whose full name ``match`` is found."""

    match: str
    skip: bool = False
    bits: Bits | None = None
    group_size: GroupSize | None = None

    @field_validator("match")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            regex.compile(pattern)
        except regex.error as error:
            raise ValueError(f"is no regular expression ({error})") from None
        return pattern

    def matches(self, name: str) -> bool:
        try:
            return regex.search(self.match, name, timeout=_PATTERN_SECONDS) is not None
        except TimeoutError:
            raise QuantdockError(f"the pattern {self.match!r} is too slow: simplify it") from None


class Recipe(_Strict):
    method: Literal["omniquant", "rotorquant", "awq", "rtn"] = "omniquant"
    bits: Annotated[float, AfterValidator(_check_bits), PlainSerializer(_check_bits)] = 4
    size: Size | None = None
    target: Literal["vllm", "transformers", "tgi"] | None = None  # loads it without quantdock
    head_bits: Bits | None = None
    embedding_bits: Bits | None = None
    group_size: GroupSize = 128
    symmetric: bool = False
    layers: tuple[Override, ...] = ()  # the first match wins

    samples: Annotated[int, Field(ge=1)] | None = None  # by default, enough for the widest layer
    sequence_length: Annotated[int, Field(ge=8)] = 512
    own_text: Amount = 0.5  # the model's own windows that are added, for each of those
    held_out: Count = 2  # of each text
    seed: Annotated[int, Field(ge=0, lt=1 << 63)] = 0

    rotation: Literal["butterfly", "rotor", "quaternion", "planar"] = "butterfly"
    codebook: Literal["lloyd-max", "trellis"] | None = None  # by default the first

    initialization: Literal["searched", "paper"] = "searched"
    let: bool = True
    epochs: Amount = 0.0
    lwc_lr: Amount = 1e-2
    let_lr: Amount = 5e-3
    augmented_loss: bool = False
    error_feedback: bool = True
    tuning_epochs: Amount | None = None  # by default, more for fewer bits

    # Tokens to train the rounded model on; by default some on a GPU, and none on a CPU.
    distill: Annotated[Count, BeforeValidator(_plain_count)] | None = None

    @property
    def has_budget(self) -> bool:
        """Whether the widths are yet to be chosen."""
        return self.size is not None or self.bits not in NATIVE_WIDTHS

    @property
    def chooses_groups(self) -> bool:
        """Whether the group sizes are too. Rotated groups gain little by being small."""
        is_open = "group_size" not in self.model_fields_set and self.method != "rotorquant"
        return self.size is not None and is_open

    @property
    def layout(self) -> str:
        """The format that is written."""
        if self.target:
            return "gptq" if self.target == "tgi" else "compressed-tensors"
        return self.method if self.method in ("awq", "rotorquant") else "gptq"

    @property
    def folds_scales(self) -> bool:
        return self.method == "awq" or (self.method == "omniquant" and self.let)

    @property
    def asks_for_trellis(self) -> bool:
        return self.method == "rotorquant" and self.codebook == "trellis"

    def override_for(self, name: str) -> Override:
        return next(
            (override for override in self.layers if override.matches(name)), Override(match="")
        )

    def in_effect(self) -> dict[str, Any]:
        """The settings that this method reads, as a recipe file would give them."""
        values = self.model_dump(mode="json", exclude=UNUSED[self.method], exclude_none=True)
        chosen = {"bits": self.size, "group_size": self.chooses_groups}
        values = {key: value for key, value in values.items() if not chosen.get(key)}
        overrides = [override.model_dump(exclude_defaults=True) for override in self.layers]
        return values | {"layers": overrides}


_TRAINING = {"initialization", "let", "epochs", "lwc_lr", "let_lr", "augmented_loss"}
_FITTING = {"error_feedback", "tuning_epochs"}
_ROTATED = {"rotation", "codebook"}
UNUSED = {
    "omniquant": _ROTATED,
    "rotorquant": _TRAINING | {"error_feedback", "symmetric"},
    "awq": _TRAINING | _FITTING | _ROTATED | {"symmetric"},
    "rtn": _TRAINING | _FITTING | _ROTATED | {"samples"},
}
