"""Both kinds of trellis on the CUDA kernel, against float64, and the search for ours."""

import pytest
import torch

from quantdock.layers.experts import Expert
from quantdock.layers.linear import QuantLinear
from quantdock.weight import EXL3_MCG, EXL3_MUL1
from quantdock.weight.exl3 import MULTIPLIERS
from quantdock.weight.sharding import cut_inputs, cut_outputs, select_outputs
from quantdock.weight.synthetic import random_exl3_weight
from tests.exl3_files import HALF_WIDTHS
from tests.gpu import test_kernel
from tests.gpu import test_kernel_experts as experts
from tests.gpu.test_kernel import AROUND_EVERY_SWITCH, check
from tests.kernels.test_trellis import WIDTHS, check_search, trellis_weight

pytestmark = pytest.mark.gpu
gpu = test_kernel.gpu


def ours(*args, **kwargs):
    return trellis_weight(*args, device="cuda", **kwargs)


def exl3(*args, **kwargs):
    return random_exl3_weight(*args, device="cuda", **kwargs)


@pytest.fixture(autouse=True)
def more_rounding(monkeypatch):
    """EXL3's values and its unmixed products are rounded too."""
    monkeypatch.setitem(test_kernel.TOLERANCE, torch.float16, 1.2e-3)


@pytest.mark.parametrize("bits", WIDTHS)
def test_our_trellis_at_every_width(gpu, bits):
    check(ours(333, 1088, bits), biased=True)
    if gpu.capability >= 80:
        check(ours(200, 512, bits, 128), (1, 50), torch.bfloat16)


@pytest.mark.parametrize("hashing", MULTIPLIERS)
@pytest.mark.parametrize("bits", range(1, 9))
def test_exl3_at_every_width(bits, hashing):
    check(exl3(384, 1024, bits, hashing), (1, 13, 300) if hashing == EXL3_MUL1 else (13,))


@pytest.mark.parametrize("bits", HALF_WIDTHS)
def test_exl3_at_half_bit_widths(gpu, bits):
    weight = exl3(384, 1024, bits)
    check(weight, (1, 13, 50, 300), biased=True)
    assert torch.equal(
        QuantLinear([weight], dtype=torch.half).parts[0].unpack().codes, weight.codes
    )
    if gpu.capability >= 80:
        check(cut_inputs(cut_outputs(weight, 100, 300), 0, 900), (16,), torch.bfloat16)


@pytest.mark.parametrize("hashing", [EXL3_MCG, EXL3_MUL1])
def test_exl3_in_bfloat16(hashing):
    check(exl3(256, 512, 4, hashing), (1, 50), torch.bfloat16, biased=True)


@pytest.mark.parametrize("make", [ours, exl3])
def test_both_sides_of_every_switch_and_any_cut(gpu, make):
    weight = make(333, 2176, 3)
    check(weight, AROUND_EVERY_SWITCH, biased=True)
    rows = torch.arange(72, device="cuda").square() % 333  # some of them twice
    check(cut_inputs(select_outputs(weight, rows), 100, 1000), (1, 50), biased=True)
    check(cut_outputs(weight, 136, 264), (1, 50))


@pytest.mark.parametrize("make", [ours, exl3])
def test_large_layers_and_batches(make):
    check(make(20096, 256, 4), (1, 16, 301, 1100), biased=True)
    check(make(28672, 256, 3), (3, 16), biased=True)
    check(make(4096, 4096, 4), (17, 65, 255), biased=True)
    check(make(128, 14336, 2), (1, 16, 9000))


@pytest.mark.parametrize("size", [1e-2, 300.0])
def test_exl3_keeps_small_and_large_inputs_in_range(size):
    check(exl3(256, 8192), (3,), edit=lambda x: x * size)


@pytest.mark.parametrize("make", [ours, exl3])
def test_moving_a_layer_loses_nothing(make):
    weight = make(200, 384, 3)
    layer = QuantLinear([weight], dtype=torch.float16)
    assert layer.kernel == "cuda"
    assert torch.equal(layer.parts[0].unpack().dequantize(), weight.dequantize())


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("make", [ours, exl3])
def test_experts(make):
    def expert(seed):
        first = make(384, 320, 3, seed=seed)
        halves = cut_outputs(first, 0, 192), cut_outputs(first, 192, 384)
        return Expert(*halves, make(320, 192, 4 if make is ours else 2.5, seed=seed))

    layer = experts.check([expert(seed) for seed in range(5)], (0, 1, 5, 100, 700))
    assert [group.fused for group in layer.groups] == [make is ours]


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_search(bits):
    check_search(bits, "cuda")
