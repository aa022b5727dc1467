"""What a running engine says of quantdock: its version in the log, and its state in /metrics."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from quantdock import __version__
from quantdock.hosting import plan
from quantdock.hosting.patching import Original
from vllm_plugin import features, metrics, patches
from vllm_plugin.metrics import Reading
from vllm_plugin.speed import ATTENTION_VARIABLE, draft_heads, steps

PATIENCE = 2  # seconds. A scrape during a longer step shows the readings before it
_SWITCHES = {
    features.QUICK_STEPS: steps.SWITCH_VARIABLE,
    features.QUICK_ATTENTION: ATTENTION_VARIABLE,
    features.REPLAYED_VERIFICATION: steps.SWITCH_VARIABLE,
    features.DRAFT_HEADS: draft_heads.SWITCH_VARIABLE,
    features.FLOAT16: plan.SWITCH_VARIABLE,
    features.ATTENTION: plan.SWITCH_VARIABLE,
    features.LARGE_HEADS: plan.SWITCH_VARIABLE,
}


def features_off() -> dict[str, str]:
    """In this process, each with its reason."""
    switched = {
        f: f"{name} turns it off" for f, name in _SWITCHES.items() if not plan.enabled(name)
    }
    lost = {f: f"this vLLM {difference}" for f, difference in features.FEATURES.lost.items()}
    return switched | lost


def diagnose() -> dict[str, str]:
    """For `quantdock doctor`: every probe that needs no model."""
    if not find_spec("vllm"):
        return {"plugin": "off: vLLM is not installed"}
    from vllm import envs
    from vllm.platforms import current_platform as platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    found = {"platform": type(platform).__name__}
    if envs.VLLM_PLUGINS is not None and "quantdock" not in envs.VLLM_PLUGINS:
        return found | {"plugin": "off: VLLM_PLUGINS leaves out quantdock"}
    names = features.on_device(platform.device_type)
    patches.install(*(row for row in (*patches.PATCHES, *PATCHES) if {*row.features} & {*names}))
    if type(platform).__module__.startswith("vllm_plugin."):
        from vllm_plugin.cpu.worker import supply_layers

        supply_layers()
    off = {name: f"off: {reason}" for name, reason in features_off().items() if name in names}
    return found | {"features": f"{len(names) - len(off)} of {len(names)} are on"} | off


def _own_readings(worker: Any, off_in_server: list[str]) -> Iterator[Reading]:
    from quantdock.layers.embedding import RowEmbedding
    from quantdock.layers.linear import QuantLinear

    yield Reading("info", "quantdock's version", 1, {"version": __version__})
    off = {*off_in_server, *features_off()}
    for name in features.on_device(worker.device_config.device_type):
        meaning = "1 if a model that needs the feature gets it"
        yield Reading("feature_on", meaning, name not in off, {"feature": name})
    modules = list(worker.get_model().modules())
    tables = {m.rows for m in modules if isinstance(m, RowEmbedding)}
    tables -= {part for m in modules if isinstance(m, QuantLinear) for part in m.parts}
    packed = (m for m in modules if {"kernel", "layout"} <= vars(m).keys() and m not in tables)
    for (kernel, bits), count in Counter((m.kernel, m.layout.bits) for m in packed).items():
        meaning = "Matrices, or stacks of experts, that each of quantdock's kernels multiplies by"
        yield Reading("kernel_layers", meaning, count, {"kernel": kernel, "bits": str(bits)})


def _read_worker(worker: Any, off_in_server: list[str]) -> list[tuple[str, str, float, Any]]:
    """It never raises: the replies of the other ranks would be taken for those of the next step."""
    found = []
    for source in lambda: _own_readings(worker, off_in_server), *metrics.SOURCES.values():
        try:
            found += [(r.name, r.meaning, float(r.value), dict(r.labels)) for r in source()]
        except Exception as error:
            features.lose(features.METRICS, f"made it fail with {type(error).__name__}: {error}")
    return found


class _Workers:
    """A Prometheus collector of the workers' latest readings."""

    def __init__(self) -> None:
        self._readings: list[Reading] = []
        self._asking: asyncio.Task[None] | None = None

    async def refresh(self, engine_client: Any) -> None:
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask(engine_client))
        await asyncio.wait([self._asking], timeout=PATIENCE)

    async def _ask(self, engine_client: Any) -> None:
        with features.failing_safe(features.METRICS):
            core = engine_client.engine_core  # the client's own call answers for one engine only
            call = "quantdock_readings", None, (list(features_off()),), None
            engines = await core.call_utility_all_async("collective_rpc", *call)
            self._readings = [
                Reading(name, meaning, value, {"engine": str(engine), "rank": str(rank), **labels})
                for engine, workers in zip(core.engine_ranks_managed, engines, strict=True)
                for rank, readings in enumerate(workers)
                for name, meaning, value, labels in readings
            ]

    def collect(self) -> Iterator[Any]:
        from prometheus_client import Metric

        families: dict[str, Metric] = {}
        for name, meaning, value, labels in self._readings:
            stem = name.removesuffix("_total")
            kind = "gauge" if stem == name else "counter"
            family = families.setdefault(name, Metric(f"quantdock:{stem}", meaning, kind))
            family.add_sample(f"quantdock:{name}", dict(labels), value)
        return iter(families.values())


def _appending(app: Any) -> Any:
    """Middleware. With several API servers, vLLM answers from a registry that nothing can join."""
    from prometheus_client import generate_latest

    workers = _Workers()

    async def handle(scope: dict[str, Any], receive: Any, send: Any) -> None:
        is_scrape = scope.get("method") == "GET" and scope["path"].endswith("/metrics")
        client = is_scrape and getattr(scope["app"].state, "engine_client", None)
        if not client or client.errored:
            return await app(scope, receive, send)
        is_text = False

        async def append(message: dict[str, Any]) -> None:
            nonlocal is_text
            if message.get("status") == 200:
                headers = dict(message["headers"])
                is_text = b"content-encoding" not in headers
                message["headers"] = [h for h in headers.items() if h[0] != b"content-length"]
            elif is_text and not message.get("more_body"):
                await workers.refresh(client)
                message["body"] = message.get("body", b"") + generate_latest(workers)
            await send(message)

        return await app(scope, receive, append)

    return handle


@features.patch("vllm.entrypoints.serve.instrumentator.metrics:attach_router", features.METRICS)
def _attach_router(original: Original, app: Any) -> None:
    """vLLM's own metrics come from its scheduler, and none from its workers."""
    original(app)
    app.add_middleware(_appending)


@features.patch("vllm.engine.arg_utils:EngineArgs.create_engine_config", features.METRICS)
def _announce(
    original: Original, args: Any, /, usage_context: Any = None, *more: Any, **named: Any
) -> Any:
    """A plugin is loaded in every process, and is not told which of them is the server."""
    features.logger.info("quantdock %s", __version__)
    if getattr(usage_context, "name", "") == "OPENAI_API_SERVER":
        patches.install(_attach_router)
    return original(args, usage_context, *more, **named)


def register() -> None:
    from vllm.v1.worker.worker_base import WorkerBase

    WorkerBase.quantdock_readings = _read_worker
    patches.install(_announce)


PATCHES = _announce, _attach_router
