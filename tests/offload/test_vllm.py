"""Real vLLM with a cache of experts. The CPU stands in for the card, on the reference kernel."""

import re
import shlex
from types import SimpleNamespace

import pytest

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.errors import QuantdockError
from quantdock.offload.table import Counts
from tests import engines
from tests.offload import workload
from tests.vllm_plugin.folders import pair, quantized

pytest.importorskip("vllm")

from vllm_plugin.offload import report, settings

REFERENCE = {"QUANTDOCK_KERNEL": "reference"}
SMALLEST = 2 * 8 * 3 * 128 * 256 * 9 // 16 + 50_000  # bytes of two layers, and a little


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return pair(tmp_path_factory.mktemp("mixture"), "mixtral", workload.SHAPE, group_size=64)


def with_a_card(function, *arguments):
    settings.has_card = lambda: True  # workers are forked from here
    return function(*arguments)


def day(folders, **options):
    first, second = folders
    options = {"dtype": "float32", "enforce_eager": True, **options}
    return engines.run(with_a_card, workload.day, first, options, second, env=REFERENCE)


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "shares"),
    [
        (workload.NGRAMS, 1),
        ({"tensor_parallel_size": 2}, 2),
        ({"tensor_parallel_size": 2, "enable_expert_parallel": True}, 2),
    ],
    ids=["speculating", "two ranks", "experts on two ranks"],
)
def test_the_smallest_cache_changes_nothing(folders, options, shares):
    cached = day(folders, additional_config={"expert_memory": SMALLEST // shares}, **options)
    workload.assert_same_day(cached.value, day(folders, **options).value)
    assert "the experts of 4 of 4 layers are in host memory" in cached.log


@pytest.mark.engine
def test_cpu_offload_gb_uses_the_cache(tmp_path):
    from tests.models import dequantized_model
    from tests.vllm_plugin.compare import FLOAT32_ERROR, scores_of

    folder = quantized(tmp_path, "mixtral", {"num_hidden_layers": 5})

    def scores():
        return scores_of(engines.load(folder, dtype="float32", cpu_offload_gb=1e-4))

    result = engines.run(with_a_card, scores, env=REFERENCE)
    assert result.value.error(dequantized_model(folder)) < FLOAT32_ERROR
    assert re.search(r"3 of 5 layers are in host memory .* caches (9|10) of those 12", result.log)


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "host", "message"),
    [("100kB", 1 << 40, "of GPU memory is too little"), (SMALLEST, 1 << 20, "the host must hold")],
)
def test_too_little_memory_is_refused_before_loading(folders, card, host, message):
    def load():
        from vllm_plugin.loading.experts import ExpertsLoader
        from vllm_plugin.offload import placement

        placement.free_bytes, ExpertsLoader._catch = lambda _: host, None
        engines.load(folders[0], additional_config={"expert_memory": card})

    with pytest.raises(engines.EngineError, match=message):
        engines.run(with_a_card, load, env=REFERENCE)


@pytest.mark.parametrize(
    ("given", "meant"),
    [("6GiB", 6 << 30), (" 1.5 gb", 1_500_000_000), ("Auto ", "auto"), (4096, 4096), (None, None)],
)
def test_the_setting(given, meant):
    assert settings.expert_memory({"expert_memory": given}) == meant


@pytest.mark.parametrize(
    ("given", "ranks", "meant"),
    [
        ({}, 1, 10),
        ({}, 2, 4),
        ({}, 8, 0),
        ({"expert_threads": " 3"}, 1, 3),
        ({"expert_threads": 0}, 1, 0),
    ],
)
def test_threads_leave_each_rank_two_cores(monkeypatch, given, ranks, meant):
    monkeypatch.setattr(settings.os, "sched_getaffinity", lambda _: range(24))
    monkeypatch.setattr(settings.psutil, "cpu_count", lambda logical: 12)
    parallel = SimpleNamespace(local_world_size=ranks, data_parallel_size_local=1)
    config = SimpleNamespace(additional_config=given, parallel_config=parallel)
    assert settings.expert_threads(config) == (meant, bool(given))
    config.additional_config = {"expert_threads": -1}
    with pytest.raises(QuantdockError, match="expert_threads is -1, not a count"):
        settings.check_served(config, by_us=True)


@pytest.mark.parametrize("given", ["1,5GB", "25%", -1, "lots", {"gpu": 1}])
def test_a_setting_that_is_no_size(given):
    with pytest.raises(QuantdockError, match=r"expert_memory.* not a size such as"):
        settings.expert_memory({"expert_memory": given})


@pytest.mark.parametrize(
    ("card", "is_moe", "by_us", "message"),
    [
        (False, True, True, "for NVIDIA GPUs"),
        (True, False, True, "has no experts"),
        (True, True, False, "needs packed experts"),
    ],
)
def test_a_setting_that_nothing_would_act_on(monkeypatch, card, is_moe, by_us, message):
    monkeypatch.setattr(settings, "has_card", lambda: card)
    model = SimpleNamespace(model="m", is_moe=is_moe)
    config = SimpleNamespace(additional_config={"expert_memory": "auto"}, model_config=model)
    with pytest.raises(QuantdockError, match=message):
        settings.check_served(config, by_us=by_us)


def test_a_model_that_cannot_fit_gives_the_command_that_serves_it(folders, monkeypatch):
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    monkeypatch.setattr(settings, "has_card", lambda: True)
    monkeypatch.setattr(current_platform, "device_count", lambda: 1, raising=False)
    monkeypatch.setattr(current_platform, "get_device_total_memory", lambda _: 1_500_000)

    def check(**options):
        args = EngineArgs(model="my model; ls", **options)
        settings.check_fit(SimpleNamespace(is_moe=True), args, Checkpoint(folders[0]))

    with pytest.raises(QuantdockError, match=r"needs \d\.\d MB on each GPU") as refusal:
        check(additional_config={"other": 1})
    command = shlex.split(str(refusal.value).partition("as they are: ")[2])
    given = '{"other": 1, "expert_memory": "auto"}'
    assert command == ["vllm", "serve", "my model; ls", "--additional-config", given]
    check(tensor_parallel_size=2)
    check(additional_config={"expert_memory": "auto"})
    check(cpu_offload_gb=1)


def test_the_log_gives_each_busy_interval_until_the_cache_is_gone(monkeypatch):
    totals = (90, 10, 2 * 10**9), (90, 10, 2 * 10**9), (91, 13, 3 * 10**9), (91, 13, 8 * 10**9)
    totals += ((92, 17, 9 * 10**9, 1),)
    caches, lines = iter([*(SimpleNamespace(counts=Counts(*each)) for each in totals), None]), []
    monkeypatch.setattr(report.time, "sleep", lambda _: None)
    monkeypatch.setattr(report.features.logger, "info", lambda _, line: lines.append(line))
    report.log_while_it_lasts(lambda: next(caches))
    assert lines == [
        "hit rate 90.0%, fetched 2.00 GB in 10 s",
        "hit rate 25.0%, fetched 1.00 GB in 10 s",
        "fetched 5.00 GB in 10 s",
        "hit rate 20.0%, fetched 1.00 GB in 10 s; the CPU computed 25% of the misses",
    ]
