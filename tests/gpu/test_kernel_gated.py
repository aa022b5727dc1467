"""A dense layer with its gated activation fused, against a float64 product."""

import pytest
import torch

from quantdock.errors import QuantdockError
from quantdock.kernels.activation import Activation
from quantdock.kernels.cuda import KERNEL
from quantdock.weight import NVFP4
from quantdock.weight.synthetic import random_float_weight, random_weight

pytestmark = pytest.mark.gpu

HALF, BF16 = torch.float16, torch.bfloat16
TOKENS = 1, 7, 16, 33, 300


@pytest.fixture(autouse=True)
def on_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")


def check(weight, dtype, name, has_bias):
    draw = {"device": "cuda", "generator": torch.Generator("cuda").manual_seed(0)}
    dense = weight.dequantize().double()
    x = (torch.randn(max(TOKENS), weight.in_features, **draw) / dense[0].norm()).to(dtype)
    bias = torch.randn(weight.out_features, **draw).to(dtype) if has_bias else None
    activation = Activation(name)
    sums = x.double() @ dense.T + (0 if bias is None else bias)
    expected = activation.apply(*sums.chunk(2, 1))
    arguments = KERNEL.pack(weight, dtype), weight.layout, bias, activation
    with KERNEL.dry_run():
        for tokens in TOKENS:
            KERNEL.multiply_gated(x[:tokens], *arguments)
    for tokens in TOKENS:
        result = KERNEL.multiply_gated(x[:tokens], *arguments)
        assert result.shape == expected[:tokens].shape
        errors = (result - expected[:tokens]).norm(dim=1) / expected[:tokens].norm(dim=1)
        assert errors.max() < (3e-3 if dtype == HALF else 2e-2), tokens
    assert KERNEL.multiply_gated(x[:0], *arguments).shape == (0, weight.out_features // 2)


@pytest.mark.parametrize(
    ("shape", "settings", "dtype", "name", "has_bias"),
    [
        ((28672, 512, 4, 128), {}, HALF, "silu", False),
        ((11040, 1024, 3, 64), {}, BF16, "gelu_tanh", True),
        ((32, 100, 2, 32), {}, HALF, "gelu", True),
        ((352, 8192, 8, -1), {}, HALF, "silu", True),
        ((1568, 768, 4, 16), {"act_order": True}, HALF, "silu", False),
        ((608, 768, 3, 128), {"rotation": "butterfly"}, HALF, "gelu_tanh", False),
    ],
)
def test_every_kind_of_layer_and_ragged_shapes(shape, settings, dtype, name, has_bias):
    check(random_weight(*shape, device="cuda", **settings), dtype, name, has_bias)


def test_each_half_has_its_own_factors_for_rows():
    weight = random_float_weight(416, 512, NVFP4, device="cuda")
    weight.scales[208:] *= 4
    weight.divisors[208:] /= 4
    check(weight, BF16, "silu", True)


def test_halves_that_are_not_whole_tiles_are_refused():
    weight, x = random_weight(48, 128, device="cuda"), torch.ones(1, 128, device="cuda").half()
    with pytest.raises(QuantdockError, match="cannot fuse this layer's gate"):
        KERNEL.multiply_gated(x, KERNEL.pack(weight, HALF), weight.layout, None, Activation())
