"""The cache's hits and traffic, in /metrics and in the log."""

import threading
import time
import weakref
from collections.abc import Callable

from quantdock.memory import size_text
from quantdock.offload.cache import ExpertCache
from quantdock.offload.table import Counts
from vllm_plugin import features, metrics

_LOG_SECONDS = 10  # as vLLM's own line
_MEANINGS = {
    "hits": "Experts that a step chose and found on the GPU; long prompts do not count",
    "misses": "Experts that a step chose and did not find there; long prompts do not count",
    "fetched_bytes": "Bytes of experts fetched from host memory",
    "computed": "Those of the misses that the CPU computed",
}


def start(cache: ExpertCache, *, logs: bool) -> None:
    """Neither keeps the cache alive."""
    own = weakref.ref(cache)
    metrics.publish("experts", lambda: readings(own()))
    if logs:
        threading.Thread(target=log_while_it_lasts, args=(own,), daemon=True).start()


def readings(cache: ExpertCache | None) -> list[metrics.Reading]:
    counts = cache.counts._asdict() if cache else {}
    return [
        metrics.Reading(f"expert_cache_{name}_total", _MEANINGS[name], count)
        for name, count in counts.items()
    ]


def log_while_it_lasts(cache: Callable[[], ExpertCache | None]) -> None:
    before = Counts(0, 0, 0)
    while (after := getattr(cache(), "counts", None)) is not None:
        hits, misses, fetched, computed = (
            new - old for old, new in zip(before, after, strict=True)
        )
        if after != before:
            rate = f"hit rate {hits / (hits + misses):.1%}, " if hits + misses else ""
            line = f"{rate}fetched {size_text(fetched)} in {_LOG_SECONDS} s"
            line += (
                f"; the CPU computed {computed / misses:.0%} of the misses"
                if computed and misses
                else ""
            )
            features.logger.info("quantdock: expert cache: %s", line)
        before = after
        time.sleep(_LOG_SECONDS)
