"""The few best ways to fit a model, or what would make it fit."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from quantdock.cache import CACHE_BITS
from quantdock.fit.footprint import Footprint, Setup, takes_low_bit_cache
from quantdock.fit.machine import Load, Machine
from quantdock.fit.source import DENSE, Source, Widths
from quantdock.fit.speed import step_seconds
from quantdock.offload.budget import SMALLEST_CACHE, layers_to_host

SHOWN = 3
GOOD_BITS = 4  # lose little
_HEADROOM = 0.97  # of the memory, since the estimate may be short
_SHORT_CONTEXT = 512
_MOST_CARDS = 64
_HOST_PROCESS = 4e9  # bytes that a rank takes in host memory
# How many times as fast a choice must be to be worth its loss, after docs/quality.md.
_WEIGHT_PRICES = {None: 1.0, 8: 1.1, 4: 1.5, 3: 4.0, 2: 16.0}
_CACHE_PRICES = {DENSE: 1.0, 4: 1.25, 3: 2.0, 2: 6.0}
_TABLE_PRICE = 1.3
_WORTH_SHOWING = 1.25  # times as fast as each way that loses less


class Rounding(NamedTuple):
    """What `quantize` is to do."""

    bits: int | None = None  # None serves the model as it is
    table_bits: int | None = None  # of the head and the embedding

    @property
    def method(self) -> str:
        return "rotorquant" if self.bits in (2, 3) else "omniquant"

    def widths(self, source: Source) -> Widths:
        if self.bits is None:
            return source.widths
        scales = (16 if self.method == "rotorquant" else 24) / 128
        tables = self.table_bits + scales if self.table_bits else DENSE
        return Widths(self.bits + scales, self.bits + scales, tables, tables)


@dataclass(frozen=True)
class Way:
    rounding: Rounding
    parts: Footprint
    expert_memory: int | None = None  # on each GPU, if the host holds the rest

    @property
    def memory(self) -> dict[str, float]:
        """On each device."""
        parts = self.parts
        experts = self.expert_memory or parts.experts
        by_part = {"layers": parts.layers, "experts": experts, "head and embedding": parts.tables}
        return by_part | {"cache": parts.cache, "runtime": parts.runtime}

    @property
    def ranks(self) -> int:
        return self.parts.setup.tensor_ranks * self.parts.setup.stages

    @property
    def host_memory(self) -> float:
        """For all ranks. Beside what a card lacks, the host holds the experts that it caches."""
        if self.expert_memory is None:
            return 0
        layers, size = self.parts.expert_blocks, self.parts.expert_layer
        hosted = layers_to_host(layers, size, self.expert_memory, layers * size)
        return self.ranks * (hosted * size + _HOST_PROCESS)

    @cached_property
    def rate(self) -> float:
        """Tokens a second for each user, under the whole load."""
        return self.rate_under(self.parts.load)

    @property
    def rate_alone(self) -> float:
        return self.rate_under(Load(1, min(_SHORT_CONTEXT, self.parts.load.context)))

    @property
    def price(self) -> float:
        price = _WEIGHT_PRICES[self.rounding.bits] * _CACHE_PRICES[self.parts.setup.cache_bits]
        return price * (_TABLE_PRICE if self.rounding.table_bits else 1)

    def rank(self) -> tuple[float, int]:
        """Less is better."""
        return self.price / self.rate, self.ranks

    def rate_under(self, load: Load) -> float:
        resident = self.expert_memory / self.parts.experts if self.expert_memory else 1
        return 1 / step_seconds(self.parts, load, resident)


def best_ways(source: Source, machine: Machine, load: Load) -> list[Way]:
    """The best first, and no two with the same width of weights."""
    best: dict[int | None, Way] = {}
    for way in sorted(fitting_ways(source, machine, load), key=Way.rank):
        best.setdefault(way.rounding.bits, way)

    def is_outdone(way: Way) -> bool:
        good = _WEIGHT_PRICES[4] * _CACHE_PRICES[4] * _TABLE_PRICE
        lead = _WORTH_SHOWING * max(1.0, way.price / good) ** 0.5
        return any(o.price < way.price and way.rate < lead * o.rate for o in best.values())

    ways = list(best.values())
    return [*ways[:1], *itertools.filterfalse(is_outdone, ways[1:])][:SHOWN]


def what_would_fit(
    source: Source, machine: Machine, load: Load, bits: int
) -> dict[str, int | None]:
    """With nothing rounded to fewer ``bits``. Each is enough alone, and None if no value is."""

    def fits(machine: Machine, load: Load) -> bool:
        return any(fitting_ways(source, machine, load, bits))

    def most(values: range, is_fitting: Callable[[int], bool]) -> int | None:
        count = bisect.bisect(values, False, key=lambda value: not is_fitting(value))
        return values[count - 1] if count else None

    sizes = range(10**13, machine.memory, -(10**8))
    counts = range(machine.count + 1, _MOST_CARDS + 1) if machine.is_gpu else ()
    unlimited = fitting_ways(source, replace(machine, host_memory=None), load, bits)
    return {
        "users": most(range(1, load.users), lambda n: fits(machine, load._replace(users=n))),
        "context": most(
            range(256, load.context, 256), lambda n: fits(machine, load._replace(context=n))
        ),
        "memory": most(sizes, lambda n: fits(replace(machine, memory=n), load)),
        "gpus": next((n for n in counts if fits(replace(machine, count=n), load)), None),
        "host_memory": min((int(way.host_memory) + 1 for way in unlimited), default=None),
    }


def fitting_ways(
    source: Source, machine: Machine, load: Load, fewest_bits: int = 2
) -> Iterator[Way]:
    shape = source.shape
    roundings = [Rounding()] + [
        Rounding(bits, table_bits)
        for bits in (8, 4, 3, 2)
        for table_bits in (None, 4)
        if fewest_bits <= bits <= source.bits - 1 and (table_bits or bits) >= bits
    ]
    caches = [
        DENSE,
        *(b for b in CACHE_BITS.values() if b >= fewest_bits and takes_low_bit_cache(shape)),
    ]
    ranks = [
        (tensor, stages)
        for tensor in (1, 2, 4, 8, 16)
        if tensor <= machine.count and (tensor == 1 or shape.splits(tensor))
        for stages in {1, min(machine.count // tensor, len(shape.blocks))}
    ]
    for rounding, cache_bits, division in itertools.product(roundings, caches, ranks):
        setup = Setup(rounding.widths(source), cache_bits, *division)
        parts = Footprint(shape, setup, load, machine)
        spare = _HEADROOM * machine.memory - parts.peak
        if spare >= 0:
            yield Way(rounding, parts)
        elif machine.is_gpu and parts.experts and setup.widths.experts < DENSE:
            card = int((parts.experts + spare) // 1e6) * 10**6
            way = Way(rounding, parts, card)
            has_room = _HEADROOM * card >= SMALLEST_CACHE * parts.expert_layer
            if has_room and way.host_memory <= (machine.host_memory or way.host_memory):
                yield way
