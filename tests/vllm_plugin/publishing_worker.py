"""A worker's extension that publishes one counter, and one source that fails."""

import itertools

from vllm_plugin import metrics

_scrapes = itertools.count(1)
metrics.publish("broken", lambda: [1 / 0])
metrics.publish("scrapes", lambda: [metrics.Reading("scrapes_total", "Scrapes", next(_scrapes))])


class Extension:
    pass
