"""``cuda-8bit``, and the product of large batches at either width, against float64."""

import pytest
import torch

from quantdock.kernels.activation import Activation
from quantdock.kernels.base import Norm
from quantdock.kernels.cuda import EIGHT_BIT, KERNEL
from quantdock.kernels.cuda.large import persistent, schedule
from quantdock.kernels.cuda.large.rounding import MIXED
from quantdock.kernels.cuda.linear.product import FEWEST_PERSISTENT, FEWEST_ROUNDED
from quantdock.kernels.cuda.linear.tiles import Encoding
from quantdock.kernels.cuda.runtime.driver import gpu_at
from quantdock.layers.experts import Expert, QuantExperts
from quantdock.weight import EXL3_3INST, EXL3_MUL1, FP8, MXFP4, NVFP4
from quantdock.weight.synthetic import (
    random_exl3_weight,
    random_float_weight,
    random_weight,
    with_trellis,
)

pytestmark = pytest.mark.gpu

HALF, BF16 = torch.float16, torch.bfloat16
KINDS = {
    "4-bit": lambda n, k, **how: random_weight(n, k, 4, 128, **how),
    "3-bit": lambda n, k, **how: random_weight(n, k, 3, 64, **how),
    "2-bit": lambda n, k, **how: random_weight(n, k, 2, 32, **how),
    "8-bit": lambda n, k, **how: random_weight(n, k, 8, -1, **how),
    "act-order": lambda n, k, **how: random_weight(n, k, 4, 16, act_order=True, **how),
    "butterfly": lambda n, k, **how: random_weight(n, k, 3, 64, rotation="butterfly", **how),
    "rotor": lambda n, k, **how: random_weight(n, k, 4, 64, rotation="rotor", **how),
    "trellis": lambda n, k, **how: with_trellis(KINDS["butterfly"](n, k, **how)),
    "EXL3": lambda n, k, **how: random_exl3_weight(n, k, 3, EXL3_MUL1, **how),
    "old EXL3": lambda n, k, **how: random_exl3_weight(n, k, 4, EXL3_3INST, **how),
    "FP8": lambda n, k, **how: random_float_weight(n, k, FP8, 128, **how),
    "NVFP4": lambda n, k, **how: random_float_weight(n, k, NVFP4, **how),
    "MXFP4": lambda n, k, **how: random_float_weight(n, k, MXFP4, **how),
}


@pytest.fixture(autouse=True)
def on_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")


def inputs(tokens, features, dtype=HALF):
    generator = torch.Generator("cuda").manual_seed(tokens)
    return torch.randn(tokens, features, generator=generator, device="cuda").to(dtype)


def errors(weight, x, bias=None, kernel=EIGHT_BIT):
    """Of each token, and of each output."""
    packed = kernel.pack(weight, x.dtype)
    result = kernel.multiply(x, packed, weight.layout, bias)
    assert torch.equal(result, kernel.multiply(x, packed, weight.layout, bias))
    expected = x.double() @ weight.dequantize().double().T + (0 if bias is None else bias)
    return [(result - expected).norm(dim=axis) / expected.norm(dim=axis) for axis in (1, 0)]


def uneven(tokens, features, dtype):
    sizes = torch.logspace(-2, 2, tokens, device="cuda")[:, None]
    return (inputs(tokens, features) * sizes).to(dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("shape", "dtype"), [((1280, 1536), BF16), ((1000, 576), HALF)])
def test_every_format_at_both_widths(kind, shape, dtype):
    weight, bias = KINDS[kind](*shape, device="cuda"), inputs(1, shape[0], dtype)[0] / 100
    x = uneven(FEWEST_PERSISTENT + 10, shape[1], dtype)
    by_token, by_output = errors(weight, x, bias)
    assert 6e-3 < by_token.mean() < 0.02 and by_token.max() < 0.04 and by_output.max() < 0.04
    assert max(e.max() for e in errors(weight, x, bias, KERNEL)) < (0.01 if dtype == BF16 else 2e-3)


@pytest.mark.parametrize(
    ("shape", "settings", "tokens"),
    [
        ((512, 1024, 4, 128), {}, FEWEST_ROUNDED),
        ((13000, 256, 4, 128), {}, 4700),
        ((72, 100, 2, 32), {}, 520),
        ((72, 101, 4, -1), {}, 520),
        ((256, 32768, 4, 128), {}, 700),
        ((256, 17408, 4, 512), {"rotation": "butterfly"}, 130),
        ((256, 2048, 4, 1024), {"rotation": "butterfly"}, 130),
    ],
)
def test_ragged_and_extreme_shapes(shape, settings, tokens):
    weight = random_weight(*shape, device="cuda", **settings)
    by_token, by_output = errors(weight, uneven(tokens, shape[1], HALF))
    assert 2e-3 < by_token.mean() < 0.02 and by_token.max() < 0.04 and by_output.max() < 0.04


@pytest.mark.parametrize(
    ("offset", "outlier", "most"), [(0, 0, 0.013), (3, 0, 0.013), (0, 30, 0.02)]
)
def test_padding_offsets_and_outliers_cost_little(offset, outlier, most):
    weight, x = random_weight(512, 576, 4, 64, symmetric=True, device="cuda"), inputs(512, 576)
    x[:, 70] += outlier  # unmixed, it would make the error 0.04
    assert errors(weight, x + offset)[0].mean() < most


@pytest.mark.parametrize("kernel", [EIGHT_BIT, KERNEL], ids=lambda kernel: kernel.name)
def test_every_way_to_share_the_work_agrees(kernel, monkeypatch):
    weight, gpu = random_weight(6008, 1100, 4, 64, device="cuda"), gpu_at(0)
    layer = kernel.pack(weight, HALF), weight.layout, inputs(1, 6008)[0]
    expected = kernel.multiply(x := inputs(900, 1100), *layer)
    blocks = schedule.blocks(gpu, Encoding.of(weight.layout, HALF), MIXED * kernel.rounds)
    monkeypatch.setattr("quantdock.kernels.cuda.linear.product.FEWEST_PERSISTENT", 1)
    for block in blocks:
        for tokens in 200, 900:
            for _, sharing in schedule.sharings(gpu, block, tokens, 6008, 9):
                monkeypatch.setattr(persistent, "choose", lambda *_, plan=(block, sharing): plan)
                bound = 0.03 if block.rounding else 4e-3  # integer sums travel as bfloat16
                result = kernel.multiply(x[:tokens], *layer)
                torch.testing.assert_close(result, expected[:tokens], atol=bound, rtol=bound)


@pytest.mark.parametrize("kernel", [EIGHT_BIT, KERNEL], ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("kind", ["4-bit", "trellis", "NVFP4"])
def test_a_fused_gate_activates_the_products_halves(kind, kernel):
    weight, x = KINDS[kind](2 * 1104, 576, device="cuda"), inputs(FEWEST_PERSISTENT + 150, 576)
    arguments = x, kernel.pack(weight, HALF), weight.layout, inputs(1, 2 * 1104)[0]
    gate, up = kernel.multiply(*arguments).float().chunk(2, 1)
    result = kernel.multiply_gated(*arguments, Activation("silu"))
    torch.testing.assert_close(result.float(), gate * gate.sigmoid() * up, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("tokens", [1, 7, FEWEST_ROUNDED + 2])
@pytest.mark.parametrize(
    ("kind", "width", "gate"),
    [
        ("4-bit", 584, None),
        ("trellis", 576, "silu"),
        ("rotor", 1024, None),
        ("4-bit", 9216, "gelu"),
    ],
)
def test_a_fused_norm_is_vllms(kind, width, gate, tokens):
    weight, scales = KINDS[kind](256, width, device="cuda"), inputs(2, width)[1] / 4 + 1
    x, residual = uneven(2 * tokens, width, HALF).chunk(2)
    total = x.float() + residual
    normed = total * (total.square().mean(1, keepdim=True) + 0.1).rsqrt() * scales
    expected, gate = normed @ weight.dequantize().T, gate and Activation(gate)
    layer = EIGHT_BIT.pack(weight, HALF), weight.layout, None
    y, new_residual = EIGHT_BIT.multiply_normed(x, Norm(residual, scales, 0.1), *layer, gate)
    expected = gate.apply(*expected.chunk(2, 1)) if gate else expected
    bound = 0.04 if tokens >= FEWEST_ROUNDED else 3e-3
    assert ((y - expected).norm(dim=1) <= bound * expected.norm(dim=1)).all()
    assert torch.equal(new_residual, total.half())


def test_streams_and_graphs_can_share_a_layer():
    weight, x = random_weight(2048, 4096, device="cuda"), inputs(256, 4096)
    arguments = x, EIGHT_BIT.pack(weight, HALF), weight.layout, None
    expected, graph, results = EIGHT_BIT.multiply(*arguments), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        replayed = EIGHT_BIT.multiply(*arguments)
    for stream in [torch.cuda.Stream(priority=-(i % 2)) for i in range(4)] * 10:
        with torch.cuda.stream(stream):
            results.append(EIGHT_BIT.multiply(*arguments))
        graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in [*results, replayed])
    x.neg_()
    graph.replay()
    assert torch.equal(replayed, -expected)


def test_few_tokens_and_ragged_rows_keep_16_bit_inputs():
    plain, ragged = (random_weight(outputs, 512, device="cuda") for outputs in (256, 77))
    for weight, tokens in (plain, 1), (plain, FEWEST_ROUNDED - 1), (ragged, 512):
        x = inputs(tokens, 512)
        own, exact = (
            k.multiply(x, k.pack(weight, HALF), weight.layout, None) for k in (EIGHT_BIT, KERNEL)
        )
        assert torch.equal(own, exact)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_bad_token_spoils_only_its_own_row(bits):
    weight, x = random_weight(256, 640, bits, device="cuda"), inputs(600, 640)
    weight.codes[3] = weight.zeros[3].repeat_interleave(128).byte()  # a row of zeros
    packed = EIGHT_BIT.pack(weight, x.dtype)
    clean = EIGHT_BIT.multiply(x, packed, weight.layout, None)
    x[5, 7], x[6, 500], x[7], x[8] = torch.nan, torch.inf, 0, 60000
    result = EIGHT_BIT.multiply(x, packed, weight.layout, None)
    assert not result[5:7].isfinite().any() and not result[7].any() and not clean[:, 3].any()
    assert torch.equal(result[9:], clean[9:]) and torch.equal(result[:5], clean[:5])


@pytest.mark.parametrize("kind", ["4-bit", "act-order", "trellis", "EXL3", "FP8", "MXFP4"])
@pytest.mark.parametrize("tokens", [350, 4500])
def test_experts(kind, tokens, monkeypatch):
    monkeypatch.setenv("QUANTDOCK_KERNEL", "cuda-8bit")
    shapes, count = [(384, 576), (384, 576), (576, 384)], 6
    weights = [[KINDS[kind](*s, seed=e, device="cuda") for s in shapes] for e in range(count)]
    biases = [[inputs(e + 1, s[0])[e] / 10 for s in shapes] for e in range(count)]
    layer = QuantExperts([Expert(*w, *b) for w, b in zip(weights, biases, strict=True)], dtype=HALF)
    x = inputs(tokens, 576) * torch.linspace(0.2, 2, tokens, device="cuda").half()[:, None]
    shares, ids = (inputs(tokens, count) + torch.arange(count, device="cuda") / 2).topk(2)
    ids[::7, 1] = -1
    expected = torch.zeros_like(x, dtype=torch.float32)
    for e in range(count):
        gate, up, down = (
            lambda v, w=w, b=b: v @ w.dequantize().T + b
            for w, b in zip(weights[e], biases[e], strict=True)
        )
        outputs = down(torch.nn.functional.silu(gate(x.float())) * up(x.float()))
        expected += outputs * (shares * (ids == e)).sum(1, keepdim=True)
    by_token = (layer(x, ids, shares) - expected).norm(dim=1) / expected.norm(dim=1)
    assert 3e-3 < by_token.mean() < 0.035 and by_token.max() < 0.07
