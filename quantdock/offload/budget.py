"""How a model's experts are shared between the host and the card."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from quantdock.errors import QuantdockError
from quantdock.memory import size_text

SMALLEST_CACHE = 2  # layers
# The host holds at most so many times what the card lacks. Three quarters of those experts are
# then cached, and more would add pinned memory but hardly any hits.
_HOSTED_PER_LACKING = 4


def layers_to_host(layers: int, layer_bytes: int, card_bytes: int, host_bytes: int) -> int:
    """How many layers of experts go to the host, if the card has ``card_bytes`` for them all."""
    lacking = layers - card_bytes / layer_bytes
    if lacking <= 0:
        return 0
    if card_bytes < (smallest := min(layers, SMALLEST_CACHE) * layer_bytes):
        raise QuantdockError(
            f"{size_text(card_bytes)} of GPU memory is too little for this model's experts: a "
            f"prompt streams through two layers of them, which is {math.ceil(smallest / 1e6)}MB"
        )
    needed, possible = min(layers, math.ceil(lacking) + SMALLEST_CACHE), host_bytes // layer_bytes
    if needed > possible:
        raise QuantdockError(
            f"with {size_text(card_bytes)} of experts on the GPU, the host must hold "
            f"{size_text(needed * layer_bytes)} of them, and can spare {size_text(host_bytes)}: "
            "free some memory, give the experts more of the GPU, or use fewer bits"
        )
    return min(layers, possible, max(needed, math.ceil(_HOSTED_PER_LACKING * lacking)))


def fewest_slots(counts: Sequence[int]) -> int:
    """For layers of so many experts: any one, and the next one on its way."""
    return max(map(sum, pairwise([0, *counts])), default=0)


class Group(NamedTuple):
    """Alike experts of one layer."""

    count: int  # type: ignore[assignment]
    size: int  # of each, in bytes


class Slots(NamedTuple):
    count: int  # type: ignore[assignment]
    size: int  # larger experts stay on the card


def choose_slots(layers: Sequence[Sequence[Group]], card_bytes: int) -> Slots:
    """The slots that leave the fewest bytes to miss, or the smallest cache if none fits.

    All have one size, so a few large experts among small ones are better kept out of them.
    """
    total = sum(count * size for layer in layers for count, size in layer)

    def option(size: int) -> tuple[int, float, Slots]:
        cached = [[group for group in layer if group.size <= size] for layer in layers]
        counts = [sum(group.count for group in layer) for layer in cached if layer]
        cached_bytes = sum(count * own for layer in cached for count, own in layer)
        room = card_bytes - (total - cached_bytes)
        count = min(sum(counts), max(fewest_slots(counts), room // size))
        excess, missed = max(0, count * size - room), cached_bytes * (1 - count / sum(counts))
        return excess, missed, Slots(count, size)

    return min(map(option, {group.size for layer in layers for group in layer}))[-1]
