"""How a worker's state reaches the server's /metrics: each scrape asks the workers' sources."""

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple


class Reading(NamedTuple):
    name: str  # after "quantdock:". It is a counter if it ends in "_total", and otherwise a gauge
    meaning: str
    value: float
    labels: Mapping[str, str] = MappingProxyType({})  # beside "engine" and "rank"


Source = Callable[[], Iterable[Reading]]

SOURCES: dict[str, Source] = {}


def publish(name: str, source: Source) -> None:
    """Call ``source`` at each scrape, in this worker's own thread and between two steps.

    It takes the place of an earlier one of that name.
    """
    SOURCES[name] = source
