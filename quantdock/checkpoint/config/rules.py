"""Which layers get which scheme: an ordered list of patterns for their names."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex

from quantdock.checkpoint.config.names import EMBEDDING, HEAD
from quantdock.checkpoint.config.scheme import Scheme
from quantdock.errors import QuantdockError

MAX_PATTERNS = 10_000  # among the rules; those that spell out one layer's name do not count
MAX_REPEATS = 10_000  # compiling unrolls them, and has no time limit
PATTERN_SECONDS = 1.0  # for one pattern on one layer name

_WHOLE_NAME = re.compile(r"\^?((?:\w|\\[.\-])+)\$")
_PIECE = re.compile(
    r"(?:(?P<literal>\w|\\[.\-])|(?P<any>\.)|\\[dw]|\[\^?[\w.\-]+\]|\((?:\?:)?(?:[\w|.]|\\\.)*\))"
    r"(?P<repeat>[*+?]\??|\{\d+,?\d*\})?(?![*+?{])"
)
_ANY_CHARACTER, _ANY_TEXT = "?", "*"
_LONGEST_OUTLINE = 256


@dataclass(frozen=True)
class Rule:
    pattern: str  # matched at the start of a layer's name
    scheme: Scheme | None  # None leaves the layer dense
    is_unordered: bool = False  # its place among others that are may have been lost
    rounds_inputs: bool = False  # to 8 bits or fewer

    @property
    def whole_name(self) -> str | None:
        """The one layer that the rule names, if it needs no regular expression to say so."""
        match = _WHOLE_NAME.fullmatch(self.pattern)
        return match[1].replace("\\", "") if match else None

    @cached_property
    def _compiled(self) -> regex.Pattern[str]:
        return regex.compile(self.pattern, cache_pattern=False)

    def check(self, origin: str, setting: str) -> None:
        try:
            re.compile(self.pattern)  # the writers' dialect
            repeats = math.prod(int(n) or 1 for n in re.findall(r"\{,?(\d+)", self.pattern))
            if repeats > MAX_REPEATS:
                raise ValueError(
                    f"its repeat counts multiply to more than the limit of {MAX_REPEATS}"
                )
            self._compiled  # noqa: B018
        except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
            raise QuantdockError(
                f"{origin}: the {setting} pattern {self.pattern!r} is invalid: {error}"
            ) from error

    def matches(self, name: str) -> bool:
        try:
            return self._compiled.match(name, timeout=PATTERN_SECONDS) is not None
        except TimeoutError:
            raise QuantdockError(
                f"the config's pattern {self.pattern!r} took over {PATTERN_SECONDS:g} s on {name}: "
                "simplify it"
            ) from None


DENSE_HEAD, DENSE_EMBEDDINGS = Rule(f".*{HEAD}", None), Rule(f".*{EMBEDDING}", None)


def checked_rules(stated: Iterable[Rule], origin: str, setting: str) -> tuple[Rule, ...]:
    rules = tuple(stated)
    patterns = [rule for rule in rules if rule.whole_name is None]
    if len(patterns) > MAX_PATTERNS:
        raise QuantdockError(
            f"{origin}: {setting} has {len(patterns)} patterns, above the limit of {MAX_PATTERNS}; "
            r"a whole name, such as model\.layers\.0\.mlp\.up_proj$, does not count"
        )
    for rule in patterns:
        rule.check(origin, setting)
    return rules


def is_sorted(keys: Iterable[Any]) -> bool:
    """Transformers sorts the keys when it saves a config, which loses the order of the rules."""
    return list(keys) == sorted(keys, key=str)


class RuleIndex:
    """Finds a layer's rules without trying each rule on each layer.

    A pattern is filed under its outline: its literal characters, with wildcards for the rest. Only
    the patterns whose outline fits the start of a name are run on it.
    """

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_outline: dict[str, list[int]] = defaultdict(list)
        for place, rule in enumerate(rules):
            if (name := rule.whole_name) is not None:
                self._by_name[name].append(place)
            else:
                self._by_outline[_outline(rule.pattern)].append(place)
        self._starts = {each[:end] for each in self._by_outline for end in range(len(each) + 1)}

    def matching(self, name: str) -> Iterator[Rule]:
        """In the config's order."""
        named = self._by_name.get(name, [])
        likely = [place for each in self._fitting(name) for place in self._by_outline.get(each, ())]
        for place in sorted([*named, *likely]):
            if place in named or self._rules[place].matches(name):
                yield self._rules[place]

    def _fitting(self, name: str) -> set[str]:
        """Every start of an outline that fits a start of the name."""
        current = self._starts & {"", _ANY_TEXT}
        fitting = set(current)
        for character in name:
            if not current:
                break
            longer = {start + next_ for start in current for next_ in (character, _ANY_CHARACTER)}
            longer |= {start + _ANY_TEXT for start in longer}
            current = longer & self._starts | {s for s in current if s.endswith(_ANY_TEXT)}
            fitting |= current
        return fitting


def _outline(pattern: str) -> str:
    """Fits the start of every name that the pattern matches, and perhaps of others."""
    outline, position = "", int(pattern.startswith("^"))
    while len(outline) < _LONGEST_OUTLINE and (piece := _PIECE.match(pattern, position)):
        position = piece.end()
        if piece["repeat"] or not (piece["literal"] or piece["any"]):
            outline = outline.removesuffix(_ANY_TEXT) + _ANY_TEXT
        else:
            outline += _ANY_CHARACTER if piece["any"] else piece["literal"][-1]
    rest = pattern[position:]  # an alternative, a flag or a comment there can undo what came before
    return "" if "|" in rest or "(?" in rest else outline.removesuffix(_ANY_TEXT)
