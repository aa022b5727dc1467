"""The cache of experts on a GPU: kernels against the policy, and layers against resident ones."""

import time

import pytest
import torch

from quantdock.layers.experts import Expert
from quantdock.offload import sharing
from quantdock.offload.cache import FEWEST_STREAMED
from quantdock.offload.cpu_worker import POSTED, STATE
from quantdock.offload.table import CacheTable
from quantdock.weight import FP8, MXFP4, NVFP4
from quantdock.weight.synthetic import random_exl3_weight, with_trellis
from tests.gpu.test_kernel import gpu, inputs, weight_of  # noqa: F401
from tests.gpu.test_kernel_experts import assert_close, expert_of
from tests.offload.caches import assert_consistent, assert_same_outputs, cache_of, routing, twins

pytestmark = pytest.mark.gpu

EACH_PLAN = (0, 1, 1, 5, 100, 700, FEWEST_STREAMED, 2)
HALF = torch.float16


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("counts", "slots", "words"), [([5, 9, 3, 9], 14, 40_000), ([1500, 700, 1200] * 2, 3000, 32)]
)
def test_the_kernels_follow_the_policy(counts, slots, words):
    """Slots of equal rank may differ, so each step starts from the GPU's own state."""
    cache, generator = cache_of(counts, slots, "cuda", words), torch.Generator().manual_seed(0)
    for tokens in 1, 3, 400, 1, FEWEST_STREAMED, 40, FEWEST_STREAMED, 1:
        for layer, own in enumerate(cache.numbers):
            experts = routing(tokens, len(own) + 1, 4, generator)[0]
            twin = CacheTable(*(tensor.cpu() for tensor in cache.table))
            twin.place(own, experts, range(0), tokens < FEWEST_STREAMED)
            cache.bring(layer, experts.cuda())
            torch.cuda.synchronize()
            assert_consistent(cache, layer, experts)
            found = CacheTable(*(tensor.cpu() for tensor in cache.table))
            torch.testing.assert_close(found.scores, twin.scores)
            twin.scores.copy_(found.scores)
            if tokens < FEWEST_STREAMED:
                assert torch.equal(found.status[:3], twin.status[:3])
                differ = found.ranks().sort()[0] - twin.ranks().sort()[0]
                assert differ.abs().max() <= 1  # a score may round the other way
            elif layer + 1 < len(counts):
                assert (found.slots[list(cache.numbers[layer + 1])] >= 0).all()
        assert list(cache.counts[:3]) == found.status[:3].tolist()


def check(expert, count=5, batches=EACH_PLAN, **options):
    layers = [[expert(count * layer + i) for i in range(count)] for layer in range(4)]
    resident, hosted, offloaded = twins(layers, **{"dtype": HALF, **options})
    assert not any(group.products[0].packed_0.is_cuda for group in hosted[0].groups[:1])
    assert_same_outputs(resident, hosted, batches)
    assert offloaded.cache.counts.misses > len(offloaded.cache.pool)


@pytest.mark.usefixtures("gpu")
def test_a_ragged_shape_with_biases():
    check(lambda seed: expert_of(seed, bits=3, biased=True))


@pytest.mark.parametrize(
    "kind",
    [
        {"act_order": True},
        {"rotation": "butterfly", "bits": 2},
        {"dense": True},
        *({"decoding": decoding} for decoding in (FP8, NVFP4, MXFP4)),
    ],
    ids=str,
)
def test_every_kind_of_weight(kind):
    check(lambda seed: expert_of(seed, 384, 256, **kind))


@pytest.mark.parametrize(
    "matrix",
    [
        lambda seed: random_exl3_weight(256, 256, 3, seed=seed, device="cuda"),
        lambda seed: with_trellis(weight_of(256, 256, 2, rotation="butterfly", seed=seed)),
    ],
    ids=["EXL3", "RotorQuant"],
)
def test_trellises(matrix):
    check(lambda seed: Expert(*(matrix(3 * seed + i) for i in range(3))))


def test_8_bit_activations():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    check(lambda seed: expert_of(seed, 384, 256), rounds=True)


def test_layers_that_mix_widths_and_dense_experts():
    kinds = [{}, {"bits": 2}, {}, {"bits": 2, "biased": True}, {}]
    check(lambda seed: expert_of(seed, **{"dense": True} if seed == 7 else kinds[seed % 5]))


def test_the_reference_kernel_reads_the_cache():
    check(lambda seed: expert_of(seed, 256, 128), batches=(1, 9, 1), dtype=torch.float32)


def test_a_graph_follows_its_routing_even_while_a_prompt_is_still_being_fetched():
    layers = [[expert_of(8 * n + i, 2048, 768) for i in range(8)] for n in range(4)]
    resident, hosted, _ = twins(layers, dtype=HALF)
    generator, x, long = torch.Generator().manual_seed(0), inputs(2, 2048), inputs(2048, 2048)
    ids, weights = routing(2, 8, 3, generator, "cuda")
    prompt = long, *routing(FEWEST_STREAMED, 1, 1, generator, "cuda")
    hosted[0](x, ids, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = [layer(x, ids, weights) for layer in reversed(hosted)]
    for turn in range(12):
        ids.copy_(routing(2, 8, 3, generator)[0])
        hosted[turn % 3](*prompt)  # which leaves the next layer on its way
        graph.replay()
        for layer, result in zip(reversed(resident), found, strict=True):
            assert torch.equal(result, layer(x, ids, weights))


@pytest.fixture
def sharing_any_miss(monkeypatch):
    monkeypatch.setattr(sharing, "SHORTEST_SHARED", 1e-9)


def with_the_cpu(dtype=HALF, **kind):
    layers = [[expert_of(12 * n + i, dtype=dtype, **kind) for i in range(12)] for n in range(4)]
    resident, hosted, offloaded = twins(layers, dtype=dtype)
    assert 0 < offloaded.share_with_cpu(2, if_it_pays=False) < 1
    return resident, hosted, offloaded


def set_share(offloaded, share):
    """The link seems so slow that no wait lowers it."""
    offloaded.sharing.balance[:3] = torch.tensor([share, share, 1e15])


@pytest.mark.usefixtures("sharing_any_miss")
@pytest.mark.parametrize(
    ("dtype", "kind"),
    [(HALF, {"biased": True}), (torch.bfloat16, {"hidden": 384, "inner": 256, "decoding": MXFP4})],
)
def test_the_cpu_computes_its_share_of_the_misses_in_a_graph_and_out(dtype, kind):
    resident, hosted, offloaded = with_the_cpu(dtype, **kind)
    generator, before = torch.Generator().manual_seed(0), offloaded.cache.counts
    set_share(offloaded, 0.6)
    for tokens in 1, 4, 64, 65:
        x = inputs(tokens, resident[0].in_features, dtype)
        ids, weights = routing(tokens, 12, 3, generator, "cuda")
        eager = [layer(x, ids, weights) for layer in hosted]
        for layer, result in zip(resident, eager, strict=True):
            assert_close(result, layer(x, ids, weights).double())
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = [layer(x, ids, weights) for layer in hosted]
        for _ in range(6):
            ids.copy_(routing(tokens, 12, 3, generator)[0]), x.normal_()
            graph.replay()
            for layer, result in zip(resident, found, strict=True):
                assert_close(result, layer(x, ids, weights).double())
        if tokens == 4:
            counts = offloaded.cache.counts
            assert 0.2 < counts.computed / (counts.misses - before.misses) <= 0.6


def test_a_few_misses_are_not_worth_waking_the_cpu():
    resident, hosted, offloaded = with_the_cpu()
    set_share(offloaded, 0.8)
    assert_same_outputs(resident, hosted, (1, 64))
    assert offloaded.cache.counts.computed == 0


@pytest.mark.usefixtures("sharing_any_miss")
def test_the_share_falls_while_the_gpu_waits_and_new_weights_reach_the_cpu():
    resident, hosted, offloaded = with_the_cpu(biased=True)
    for layer in *resident, *hosted:
        layer.groups[0].products[1].bias.mul_(3), layer.groups[0].products[0].packed_0.add_(17)
    offloaded.refresh()
    x, (ids, weights) = inputs(4, 328), routing(4, 12, 3, torch.Generator(), "cuda")
    set_share(offloaded, 0.8)
    assert_close(hosted[1](x, ids, weights), resident[1](x, ids, weights).double())
    assert offloaded.cache.counts.computed > 0
    offloaded.sharing.balance[2] = 1  # nanosecond
    worker, readable = offloaded.sharing._worker, list(offloaded._readable().values())
    worker.close()
    late = hosted[2](x, ids, weights)
    while worker.mailbox.header[STATE] != POSTED:
        time.sleep(0.01)
    time.sleep(0.05)
    worker.mailbox.serve(readable, 1)
    assert_close(late, resident[2](x, ids, weights).double())
    assert offloaded.sharing.balance[0] == 0
