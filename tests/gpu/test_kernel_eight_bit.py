"""``cuda-8bit`` against a float64 product."""

import pytest
import torch

from quantdock.kernels.cuda import KERNEL as SIXTEEN
from quantdock.kernels.cuda.linear import integers
from quantdock.kernels.cuda.linear.eight_bit import FEWEST_TOKENS, KERNEL
from quantdock.weight import NVFP4
from quantdock.weight.synthetic import random_float_weight, random_weight

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def on_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")


def inputs(tokens, features, dtype=torch.float16):
    generator = torch.Generator("cuda").manual_seed(tokens)
    return torch.randn(tokens, features, generator=generator, device="cuda").to(dtype)


def errors(weight, x, bias=None):
    """Of each token, and of each output."""
    packed = KERNEL.pack(weight, x.dtype)
    result = KERNEL.multiply(x, packed, weight.layout, bias)
    assert torch.equal(result, KERNEL.multiply(x, packed, weight.layout, bias))
    expected = x.double() @ weight.dequantize().double().T + (0 if bias is None else bias)
    return [(result - expected).norm(dim=axis) / expected.norm(dim=axis) for axis in (1, 0)]


@pytest.mark.parametrize(
    ("shape", "settings", "dtype", "tokens"),
    [
        ((512, 1024, 4, 128), {}, torch.float16, 512),
        ((4096, 4096, 4, 128), {}, torch.bfloat16, 2048),
        ((1000, 576, 3, 64), {}, torch.bfloat16, FEWEST_TOKENS),
        ((13000, 256, 4, 128), {}, torch.float16, 2600),
        ((72, 100, 2, 32), {}, torch.float16, 520),
        ((72, 101, 4, -1), {}, torch.float16, 520),
        ((256, 17408, 8, -1), {}, torch.float16, 700),
        ((320, 1536, 4, 16), {"act_order": True}, torch.float16, 1025),
        ((320, 1536, 3, 128), {"rotation": "butterfly"}, torch.float16, 640),
        ((320, 1536, 4, 64), {"rotation": "rotor"}, torch.bfloat16, 640),
    ],
)
def test_every_kind_of_layer_and_ragged_shapes(shape, settings, dtype, tokens):
    weight = random_weight(*shape, device="cuda", **settings)
    x = inputs(tokens, shape[1], dtype) * torch.logspace(-2, 2, tokens, device="cuda")[:, None]
    by_token, by_output = errors(weight, x.to(dtype), inputs(1, shape[0], dtype)[0] / 100)
    assert 2e-3 < by_token.mean() < 0.02 and by_token.max() < 0.04 and by_output.max() < 0.04


@pytest.mark.parametrize(("offset", "outlier"), [(0, 0), (3, 0), (0, 100)])
def test_padding_offsets_and_outliers_cost_little(offset, outlier):
    weight, x = random_weight(512, 576, 4, 64, symmetric=True, device="cuda"), inputs(512, 576)
    x[:, 70] += outlier
    by_token, _ = errors(weight, x + offset)
    assert by_token.mean() < 0.013


@pytest.mark.parametrize("block", integers.BLOCKS, ids=str)
def test_blocks_and_slices_of_the_weights_give_the_same_bits(block, monkeypatch):
    weight, x = random_weight(6008, 1100, 4, 64, device="cuda"), inputs(2100, 1100)
    arguments = x, KERNEL.pack(weight, x.dtype), weight.layout, inputs(1, 6008)[0]
    expected = KERNEL.multiply(*arguments)
    monkeypatch.setattr(integers, "choose_block", lambda *_: block)
    monkeypatch.setattr(integers, "_ROUNDED_AT_ONCE", 4 << 20)
    assert torch.equal(KERNEL.multiply(*arguments), expected)


def test_decoding_floats_and_ragged_rows_keep_16_bit_inputs():
    plain = random_weight(256, 512, device="cuda")
    floats = random_float_weight(256, 512, NVFP4, device="cuda")
    ragged = random_weight(77, 512, device="cuda")
    for weight, tokens in (plain, 1), (plain, FEWEST_TOKENS - 1), (floats, 512), (ragged, 512):
        x = inputs(tokens, 512)
        own, exact = (
            k.multiply(x, k.pack(weight, x.dtype), weight.layout, None) for k in (KERNEL, SIXTEEN)
        )
        assert torch.equal(own, exact)


def test_a_bad_token_spoils_only_its_own_row():
    weight, x = random_weight(256, 576, device="cuda"), inputs(600, 576)
    weight.codes[3] = weight.zeros[3].repeat_interleave(128)[:576].byte()  # a row of zeros
    packed = KERNEL.pack(weight, x.dtype)
    clean = KERNEL.multiply(x, packed, weight.layout, None)
    x[5, 7], x[6, 500], x[7], x[8] = torch.nan, torch.inf, 0, 60000
    result = KERNEL.multiply(x, packed, weight.layout, None)
    assert not result[5:7].isfinite().any() and not result[7].any() and not clean[:, 3].any()
    assert torch.equal(result[9:], clean[9:]) and torch.equal(result[:5], clean[:5])
