"""Offloaded layers give what resident ones do. The reference kernel reads a cache on any device."""

import pytest
import torch

from quantdock.errors import QuantdockError
from quantdock.kernels import KERNEL_VARIABLE
from quantdock.layers.experts import Expert
from quantdock.offload.cache import FEWEST_STREAMED
from quantdock.weight import MXFP4
from quantdock.weight.synthetic import random_exl3_weight, random_float_weight, random_weight
from tests.offload.caches import assert_same_outputs, routing, twins

KINDS = {
    "4 bits": lambda seed: random_weight(128, 128, seed=seed),
    "act-order": lambda seed: random_weight(128, 128, 3, 32, act_order=True, seed=seed),
    "rotated": lambda seed: random_weight(128, 128, 2, rotation="butterfly", seed=seed),
    "MXFP4": lambda seed: random_float_weight(128, 128, MXFP4, seed=seed),
    "EXL3": lambda seed: random_exl3_weight(128, 128, 3, seed=seed),
    "dense": lambda seed: random_weight(128, 128, seed=seed).dequantize(),
}


@pytest.fixture(autouse=True)
def reference_kernel(monkeypatch):
    monkeypatch.setenv(KERNEL_VARIABLE, "reference")


def layer_of(kinds, seed):
    return [
        Expert(*(KINDS[kind](100 * seed + 3 * i + j) for j in range(3)), down_bias=torch.rand(128))
        for i, kind in enumerate(kinds)
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_through_the_smallest_cache(kind):
    layers = [layer_of([kind] * 3, seed) for seed in range(4)]
    resident, hosted, offloaded = twins(layers, dtype=torch.float32)
    assert len(offloaded.cache.pool) == 6
    assert_same_outputs(resident, hosted, (0, 1, 1, FEWEST_STREAMED, 7))
    assert offloaded.cache.counts.misses > 6


def test_mixed_layers_share_the_pool_and_a_dense_expert_stays_out_of_it():
    kinds = ["4 bits", "rotated", "4 bits", "act-order"]
    layers = [layer_of(kinds[i:] + kinds[:i], i) for i in range(4)]
    layers[1] = layer_of(["dense", *kinds[1:]], 9)
    resident, hosted, offloaded = twins(layers, dtype=torch.float32)
    assert len(offloaded.cache.table.slots) == 15 and offloaded.cache.pool.shape[1] < 30_000
    assert_same_outputs(resident, hosted, (1, 2, 30, FEWEST_STREAMED, 1))


def test_products_one_by_one_as_adapters_run_them():
    layers = [layer_of(["4 bits", "rotated", "4 bits"], seed) for seed in range(4)]
    resident, hosted, _ = twins(layers, dtype=torch.float32)
    x, (ids, _) = torch.randn(5, 128), routing(5, 3, 2, torch.Generator())
    for pair in zip(resident, hosted, strict=True):
        outputs = [each.second_product(each.first_products(x, ids)[1], ids) for each in pair]
        assert torch.equal(*outputs)


def test_a_larger_cache_and_new_weights():
    old, new = ([layer_of(["4 bits"] * 3, 10 * n + seed) for seed in range(3)] for n in range(2))
    resident, hosted, offloaded = twins(old, dtype=torch.float32)
    assert len(offloaded.make_cache(1 << 30).pool) == 9
    assert_same_outputs(resident, hosted, (9,))
    resident, *_ = twins(new, dtype=torch.float32)
    for target, source in zip(hosted, resident, strict=True):
        for buffer, values in zip(target.buffers(), source.buffers(), strict=True):
            buffer.copy_(values)
    offloaded.cache.clear()
    assert_same_outputs(resident, hosted, (9,))


def test_a_kernel_that_reads_no_cache_is_refused(monkeypatch):
    monkeypatch.setenv(KERNEL_VARIABLE, "cpu")
    with pytest.raises(QuantdockError, match="cpu kernel cannot read experts from a cache"):
        twins([layer_of(["4 bits"], 0)], dtype=torch.float32)
