"""Every setting that decides a quantizer's output, from a YAML file and the command line."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import regex
import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    field_validator,
)

from quantdock.checkpoint.store.files import read_text
from quantdock.errors import QuantdockError

NATIVE_WIDTHS = (2, 3, 4, 8)
_PATTERN_SECONDS = 1.0
_SHIPPED = Path(__file__).parent / "recipes"


def _check_group_size(size: int) -> int:
    if size != -1 and (size < 32 or size % 32):
        raise ValueError("must be a multiple of 32, or -1 for whole rows")
    return size


def _check_bits(bits: float) -> float:
    if not NATIVE_WIDTHS[0] <= bits <= NATIVE_WIDTHS[-1]:
        raise ValueError("should be 2, 3, 4 or 8, or an average between those")
    return int(bits) if bits == int(bits) else bits


def _plain_size(size: Any) -> Any:
    """pydantic reads as much of a size as it understands, which makes 1 of 1,5GB."""
    if not isinstance(size, str):
        return size
    size = regex.sub(r"(?<=\d)[,_](?=\d{3}(\D|$))", "", size.strip())
    if not regex.fullmatch(r"(?i)\d*\.?\d+\s*([kmgt]i?b?|b)?", size):
        raise ValueError("should be a size such as 75MB, 4.5GB or 8GiB")
    return regex.sub(r"(?i)(?<=[kmgti])$", "b", size)


Bits = Literal[2, 3, 4, 8]
GroupSize = Annotated[int, AfterValidator(_check_group_size)]
Count = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Rule(_Strict):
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
    size: Annotated[ByteSize, BeforeValidator(_plain_size), Field(gt=0)] | None = None
    head_bits: Bits | None = None
    embedding_bits: Bits | None = None
    group_size: GroupSize = 128
    symmetric: bool = False
    layers: tuple[Rule, ...] = ()  # the first match wins

    samples: Annotated[int, Field(ge=1)] | None = None  # by default, enough for the widest layer
    sequence_length: Annotated[int, Field(ge=8)] = 512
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

    @property
    def has_budget(self) -> bool:
        """Whether a plan must choose the widths."""
        return self.size is not None or self.bits not in NATIVE_WIDTHS

    @property
    def plans_groups(self) -> bool:
        """Whether it chooses the group sizes too. Rotated groups gain little by being small."""
        is_open = "group_size" not in self.model_fields_set and self.method != "rotorquant"
        return self.size is not None and is_open

    @property
    def folds_scales(self) -> bool:
        return self.method == "awq" or (self.method == "omniquant" and self.let)

    @property
    def asks_for_trellis(self) -> bool:
        return self.method == "rotorquant" and self.codebook == "trellis"

    def rule_for(self, name: str) -> Rule:
        return next((rule for rule in self.layers if rule.matches(name)), Rule(match=""))

    def in_effect(self) -> dict[str, Any]:
        """The settings that this method reads, as a recipe file would give them."""
        values = self.model_dump(mode="json", exclude=_UNUSED[self.method], exclude_none=True)
        planned = {"bits": self.size, "group_size": self.plans_groups}
        values = {key: value for key, value in values.items() if not planned.get(key)}
        rules = [rule.model_dump(exclude_defaults=True) for rule in self.layers]
        return values | {"layers": rules}


_TRAINING = {"initialization", "let", "epochs", "lwc_lr", "let_lr", "augmented_loss"}
_FITTING = {"error_feedback", "tuning_epochs"}
_ROTATED = {"rotation", "codebook"}
_UNUSED = {
    "omniquant": _ROTATED,
    "rotorquant": _TRAINING | {"error_feedback", "symmetric"},
    "awq": _TRAINING | _FITTING | _ROTATED | {"symmetric"},
    "rtn": _TRAINING | _FITTING | _ROTATED | {"samples"},
}


def load_recipe(path: Path | None = None, **overrides: Any) -> Recipe:
    """Overrides that are not None win over the file."""
    path = path and _find(path)
    stated, lines = ({}, {}) if path is None else _read_yaml(path)
    given = {key: value for key, value in overrides.items() if value is not None}

    for own, source in (given, "--size and --bits are"), (stated, f"{path}: size and bits are"):
        if {"size", "bits"} <= own.keys():
            raise QuantdockError(f"{source} two ways to say how large the model is: keep one")
    if given.keys() & {"size", "bits"}:
        stated = {key: value for key, value in stated.items() if key not in ("size", "bits")}

    def place(key: str) -> str:
        if key in given:
            return f"--{key.replace('_', '-')}"
        line = lines.get(key) or lines.get(key.rpartition(".")[0])
        return f"{path}, line {line}: {key}" if line else f"{path}: {key}"

    try:
        recipe = Recipe.model_validate(stated | given)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            known = ", ".join((Rule if "." in key else Recipe).model_fields)
            raise QuantdockError(f"{place(key)} is no setting; known: {known}") from None
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise QuantdockError(f"{place(key)} is {problem['input']!r}: {reason}") from None
    # A file may be reused with another --method, but a flag that did nothing would mislead.
    checked = given if "method" in given else stated | given
    if unused := sorted(_UNUSED[recipe.method] & checked.keys()):
        raise QuantdockError(
            f"{place(unused[0])} has no effect on method {recipe.method}: remove it"
        )
    return recipe


def _find(path: Path) -> Path:
    """A file, or else the name of a recipe that comes with the package."""
    shipped = {each.stem: each for each in sorted(_SHIPPED.glob("*.yaml"))}
    if (path := path.expanduser()).exists() and not path.is_dir():
        return path
    if (name := str(path).lower().removesuffix(".yaml")) not in shipped:
        raise QuantdockError(f"{path}: no such file, and no recipe of {', '.join(shipped)}")
    return shipped[name]


def _read_yaml(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """The settings, and the line of each."""
    text = read_text(path)
    try:
        values, root = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        reason = getattr(error, "problem", None) or " ".join(str(error).split())
        raise QuantdockError(f"{place} is not valid YAML: {reason}") from None
    if not isinstance(values, dict | None):
        raise QuantdockError(f"{path} must hold settings such as `bits: 4`, one a line")
    lines: dict[str, int] = {}
    for key, line in _keys(root):
        if key in lines:
            raise QuantdockError(
                f"{path}, line {line}: {key} is already set on line {lines[key]}; keep one"
            )
        lines[key] = line
    return {str(key): value for key, value in (values or {}).items() if value is not None}, lines


def _keys(node: yaml.Node | None, above: tuple[str, ...] = ()) -> Iterator[tuple[str, int]]:
    """Dotted, as pydantic names them, and no deeper than a rule's own."""
    if not isinstance(node, yaml.CollectionNode) or len(above) > 2:
        return
    for number, entry in enumerate(node.value):
        key, child = entry if isinstance(node, yaml.MappingNode) else (entry, entry)
        names = (*above, str(number if key is child else key.value))
        yield ".".join(names), key.start_mark.line + 1
        yield from _keys(child, names)
