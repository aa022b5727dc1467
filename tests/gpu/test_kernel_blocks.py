"""GGUF's types, and 5 and 6 bits, on the GPU kernels. The truth is the ``gguf`` package's."""

import pytest
import torch

from quantdock.kernels.activation import Activation
from quantdock.kernels.cuda import EIGHT_BIT, KERNEL
from quantdock.kernels.cuda.runtime import driver
from quantdock.layers.experts import Expert, QuantExperts
from quantdock.weight.sharding import cut_inputs
from quantdock.weight.synthetic import random_weight
from tests.gguf_blocks import TYPES, random_blocks

pytestmark = pytest.mark.gpu

BOUNDS = {torch.float16: 1.5e-3, torch.bfloat16: 8e-3}
KINDS = [kind for kind in TYPES if kind != "MXFP4"] + ["5 bits", "6 bits"]


def made(kind, rows, columns, seed=0):
    if kind in TYPES:
        weight, dense = random_blocks(kind, rows, columns, seed)
        return weight.to("cuda"), dense.cuda()
    weight = random_weight(rows, columns, int(kind[0]), 64, seed=seed, device="cuda")
    return weight, weight.dequantize()


def inputs(tokens, features, dtype):
    """With an offset, which shows a wrong sum of the inputs."""
    generator = torch.Generator("cuda").manual_seed(tokens)
    return (torch.randn(tokens, features, generator=generator, device="cuda") + 0.5).to(dtype)


def worst(result, expected):
    return float(((result - expected).norm(dim=1) / expected.norm(dim=1)).max())


def error(kernel, weight, dense, tokens, dtype):
    x = inputs(tokens, weight.in_features, dtype)
    result = kernel.multiply(x, kernel.pack(weight, dtype), weight.layout, None)
    return worst(result, x.float() @ dense.T)


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_at_every_size_of_batch(kind, dtype):
    weight, dense = made(kind, 200, 1024)
    for tokens in 1, 2, 5, 13, 40, 150:
        assert error(KERNEL, weight, dense, tokens, dtype) < BOUNDS[dtype], tokens
    if EIGHT_BIT.refusal(weight.layout, torch.device("cuda"), dtype) is None:
        rounded, wide = (error(each, weight, dense, 150, dtype) for each in (EIGHT_BIT, KERNEL))
        assert rounded != wide and rounded < 0.03


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("kind", [*KINDS, "MXFP4"])
def test_rows_are_looked_up_in_a_graph(kind, dtype):
    weight, dense = made(kind, 200, 1024)
    weight, ids = cut_inputs(weight, 0, 576), torch.tensor([0, 7, -1, 1 << 40], device="cuda")
    arguments = KERNEL.pack(weight, dtype), weight.layout, dtype
    assert KERNEL.look_up(ids[:0], *arguments).shape == (0, 576)
    assert KERNEL.look_up(ids, *arguments).isfinite().all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rows = KERNEL.look_up(ids, *arguments)
    ids.copy_(torch.tensor([199, 8, 31, 8]))
    graph.replay()
    torch.testing.assert_close(rows, dense[ids, :576].to(dtype))


@pytest.mark.parametrize("kind", ["Q2_K", "Q4_K", "Q6_K", "IQ4_XS"])
def test_a_shard_that_cuts_a_tile(kind):
    weight, dense = made(kind, 200, 1024)
    for tokens in 3, 20:
        shard = cut_inputs(weight, 64, 640), dense[:, 64:640]
        assert error(KERNEL, *shard, tokens, torch.float16) < BOUNDS[torch.float16]


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_1", "IQ4_NL"])
def test_as_on_turing(kind, monkeypatch):
    monkeypatch.setattr(driver, "gpu_at", lambda index: driver.Gpu(index, 75, 40, 64 << 10))
    for tokens in 2, 150:
        assert error(KERNEL, *made(kind, 200, 1024), tokens, torch.float16) < BOUNDS[torch.float16]


@pytest.mark.parametrize("tokens", [1, 40, 500])
def test_experts_of_a_q4_k_m_file(tokens):
    shapes = ("Q4_K", 256, 512), ("Q4_K", 256, 512), ("Q6_K", 512, 256)
    pairs = [[made(*shape, seed=3 * e + i) for i, shape in enumerate(shapes)] for e in range(4)]
    experts = [Expert(*(weight for weight, _ in each)) for each in pairs]
    layer, x = QuantExperts(experts, dtype=torch.float16), inputs(tokens, 512, torch.float16)
    shares, ids = x[:, :4].float().softmax(1).topk(2)
    expected = sum(
        (shares * (ids == e)).sum(1, keepdim=True)
        * (Activation("silu").apply(x.float() @ gate.T, x.float() @ up.T) @ down.T)
        for e, ((_, gate), (_, up), (_, down)) in enumerate(pairs)
    )
    assert layer.kernel == "cuda" and worst(layer(x, ids, shares), expected) < 4e-3
