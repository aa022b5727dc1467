"""What a checkpoint's configs say, in whichever dialect they said it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

from quantdock.checkpoint.config.rules import DENSE_EMBEDDINGS, DENSE_HEAD, Rule, RuleIndex
from quantdock.checkpoint.config.scheme import UNSTATED, Scheme, usual_fp8
from quantdock.weight.rotation import RotationKind

ROTOR_VERSION, TRELLIS_VERSION = 1, 2  # only files with a trellis need the second

_METHODS = {
    "gptq": "omniquant",
    "marlin": "omniquant",
    "awq": "awq-ipex",
    "rotorquant": "rotorquant",
}
_OPEN = Scheme(UNSTATED, UNSTATED)

ZeroPointLabel = Literal["v1", "v1-borrow", "v2"]


@dataclass(frozen=True)
class Spec:
    """None means that the configs do not say."""

    format: str  # a key of formats.FORMATS
    label: str = ""  # quant_method
    bits: int | None = None  # with group_size, for the layers whose rule leaves them open
    group_size: int | None = None
    sym: bool | None = None
    zero_points: ZeroPointLabel | None = None
    # The first that matches a layer applies, and the last matches any.
    rules: tuple[Rule, ...] = (DENSE_HEAD, DENSE_EMBEDDINGS, Rule("", _OPEN))
    # Of a dialect that spells out each scheme, and may mix formats. Empty for GPTQ and its kin.
    schemes: tuple[Scheme, ...] = ()
    rotation: RotationKind | None = None
    has_trellis: bool = False  # whether RotorQuant's layers may
    model_id: str | None = None
    fp8_block: tuple[int, int] | None = None
    activations: str | None = None  # the type, such as "FP8", if it asks for quantized ones
    kv_cache: str | None = None  # likewise

    @classmethod
    def of_schemes(cls, format: str, label: str, rules: tuple[Rule, ...], **more: Any) -> Self:
        schemes = tuple(dict.fromkeys(rule.scheme for rule in rules if rule.scheme))
        is_symmetric = not any(scheme.has_zeros for scheme in schemes)
        return cls(format, label, sym=is_symmetric, rules=rules, schemes=schemes, **more)

    @property
    def changes(self) -> str | None:
        """What the file asks for that running its weights on our kernels leaves out."""
        asked = [f"{self.activations} activations"] * bool(self.activations)
        asked += [f"an {self.kv_cache} KV cache"] * bool(self.kv_cache)
        if not asked:
            return None
        may_round = any(rule.rounds_inputs for rule in self.rules)
        return (
            f"the config asks for {' and '.join(asked)}; quantdock runs the same weights without "
            "that rounding, in the model's dtype"
        ) + ", except that on Hopper large batches use 8-bit integers" * may_round

    @property
    def method(self) -> str:
        """The name under which the engines serve this format."""
        return _METHODS.get("" if self.schemes else self.format.partition("_")[0], "quantdock")

    def scheme_of(self, layer: str) -> Scheme | None:
        """By the configs alone. None for a layer that they leave dense."""
        return self._completed(next(self._index.matching(layer)).scheme)

    def rounds_inputs(self, layer: str) -> bool:
        """Of a packed layer. One that the config knows by another name follows all the others."""
        rule = next(self._index.matching(layer))
        return rule.rounds_inputs if rule.scheme else self._all_round_inputs

    def layer_settings(self, layer: str) -> tuple[int, int] | None:
        """Its bits and group size, the usual ones where they are unstated."""
        scheme = self.scheme_of(layer)
        return scheme and (scheme.bits or 4, scheme.group_size or 128)

    def stated_schemes(self, layer: str) -> list[Scheme | None]:
        """``scheme_of``, and then those of the other rules that may have stood before it."""
        first, *others = self._index.matching(layer)
        rules = first, *(rule for rule in others if first.is_unordered and rule.is_unordered)
        return list(dict.fromkeys(self._completed(rule.scheme) for rule in rules))

    def possible_schemes(self, layer: str) -> list[Scheme]:
        """For a layer that is packed, the likeliest first. Its tensors choose among them."""
        possible = self.stated_schemes(layer)
        if self.schemes or None in possible:  # a config may know a layer by another name
            possible += [self._completed(rule.scheme) for rule in self._index.matching(layer)]
            possible += self.schemes or [_OPEN]
        if not self.schemes:  # FP8 that a quantizer left as it found it in the base model
            possible += usual_fp8(self.fp8_block)
        return [scheme for scheme in dict.fromkeys(possible) if scheme]

    @cached_property
    def _index(self) -> RuleIndex:
        return RuleIndex(self.rules)

    @cached_property
    def _all_round_inputs(self) -> bool:
        return all(rule.rounds_inputs for rule in self.rules if rule.scheme)

    def _completed(self, scheme: Scheme | None) -> Scheme | None:
        return scheme and scheme._replace(
            bits=scheme.bits or self.bits or UNSTATED,
            group_size=scheme.group_size or self.group_size or UNSTATED,
        )
