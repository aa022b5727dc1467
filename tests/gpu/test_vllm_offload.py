"""Real vLLM on a GPU, with its experts in host memory and resident."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import engines
from tests.models import dequantized_model
from tests.offload import workload
from tests.vllm_plugin.compare import scores_of
from tests.vllm_plugin.folders import pair

pytest.importorskip("vllm")
pytestmark = [pytest.mark.gpu, pytest.mark.engine]

SHAPE = workload.SHAPE | {"hidden_size": 256}
# Inductor tunes its sums by timing them, so two compiled engines need not give the same bits.
GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
SMALL = GRAPHS | {"dtype": "float16", "gpu_memory_utilization": 0.03}
SHARED_CARD = SMALL | {"kv_cache_memory_bytes": 64 << 20}
SMALLEST = {"additional_config": {"expert_memory": "1.7MB", "expert_threads": 0}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return pair(tmp_path_factory.mktemp("mixture"), "mixtral", SHAPE, group_size=128)


@pytest.mark.parametrize("options", [{}, workload.NGRAMS], ids=["plain", "speculating"])
def test_the_smallest_cache_changes_nothing(folders, options):
    first, second = folders
    with ThreadPoolExecutor() as pool:
        cached, resident = pool.map(
            lambda own: engines.run(workload.day, first, SHARED_CARD | options | own, second),
            (SMALLEST, {}),
        )
    assert "4 of 4 layers are in host memory" in cached.log
    assert "the GPU caches 16 of those 32" in cached.log
    workload.assert_same_day(cached.value, resident.value)


def test_misses_on_the_cpu_change_only_the_rounding(folders):
    options = SHARED_CARD | {"additional_config": {"expert_memory": "1.7MB", "expert_threads": 2}}

    def scores():
        from quantdock.offload import sharing

        sharing.SHORTEST_SHARED = 1e-9
        llm = engines.load(folders[0], **options, quantization="quantdock")
        llm.apply_model(share_all)
        found, (readings,) = scores_of(llm), llm.collective_rpc("quantdock_readings", args=([],))
        return found, {name: value for name, _, value, _ in readings}

    found, readings = engines.run(scores).value
    assert readings["expert_cache_computed_total"] > 10
    assert found.error(dequantized_model(folders[0])) < 0.02


def share_all(model):
    model.quantdock.loader.placement.experts.cache.clear()
    model.quantdock.loader.placement.experts.sharing.balance[:3] = torch.tensor([1, 1, 1e15])


def test_auto_takes_what_the_kv_cache_can_spare(folders):
    """It needs the card to itself. The estimate before loading finds no room in two gigabytes."""
    share = 2.5e9 / torch.cuda.get_device_properties(0).total_memory
    options = SMALL | {"gpu_memory_utilization": share, "num_gpu_blocks_override": None}
    options |= {"additional_config": {"expert_memory": "auto", "expert_threads": 0}}
    result = engines.run(workload.day, folders[0], options)
    assert re.search(r"4 of 4 layers .* caches 32 of those 32", result.log)
    assert result.value.readings[0]["expert_cache_misses_total"] <= 32
    assert "is an estimate" not in result.log
