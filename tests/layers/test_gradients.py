import copy

import pytest
import torch

from quantdock.layers import linear
from quantdock.layers.linear import QuantLinear
from quantdock.weight.sharding import cut_inputs
from quantdock.weight.synthetic import random_weight

WEIGHTS = {
    **{f"{bits}-bit": {"bits": bits} for bits in (2, 3, 4, 8)},
    "act-order": {"bits": 3, "act_order": True},
    "one group": {"group_size": -1},
    **{
        kind: {"bits": 3, "rotation": kind}
        for kind in ("butterfly", "rotor", "quaternion", "planar")
    },
}


def weight_of(kind, outputs=96):
    return random_weight(outputs, 128, **{"group_size": 32} | WEIGHTS[kind])


def assert_gradients(layer, weights, dtype=torch.float32, tolerance=1e-5):
    generator = torch.Generator().manual_seed(0)
    dense = torch.cat([weight.dequantize() for weight in weights])
    x = torch.randn(2, 3, dense.shape[1], generator=generator).to(dtype).requires_grad_()
    bias = torch.zeros(len(dense), dtype=dtype, requires_grad=True)
    upstream = torch.randn(2, 3, len(dense), generator=generator).to(dtype)
    layer(x, bias).backward(upstream)
    expected = upstream.float() @ dense
    assert (x.grad - expected).norm() < tolerance * expected.norm()
    torch.testing.assert_close(bias.grad, upstream.sum((0, 1)))


@pytest.mark.parametrize("kernel", ["cpu", "cpu-exact", "reference"])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_gradients_are_the_dense_layers(kind, kernel):
    weights = [weight_of(kind)]
    assert_gradients(QuantLinear(weights, dtype=torch.float32, kernel=kernel), weights)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_gradients_on_the_gpu(kind, dtype):
    weights = [weight_of(kind, 128)]
    layer = QuantLinear(weights, dtype=dtype).cuda()
    assert_gradients(lambda x, bias: layer(x.cuda(), bias.cuda()).cpu(), weights, dtype, 1e-2)


def test_fused_shards_in_bfloat16_decoded_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(linear, "_DECODED_AT_ONCE", 1000)
    weights = [cut_inputs(weight_of(kind), 0, 64) for kind in ("act-order", "8-bit", "butterfly")]
    assert_gradients(QuantLinear(weights, dtype=torch.bfloat16), weights, torch.bfloat16, 1e-2)


def test_a_copy_outlives_its_original():
    weights = [weight_of("3-bit")]
    assert_gradients(copy.deepcopy(QuantLinear(weights, dtype=torch.float32)), weights)


def test_gradients_survive_compiling_as_one_graph():
    weights = [weight_of("butterfly")]
    layer = QuantLinear(weights, dtype=torch.float32)
    assert_gradients(torch.compile(layer, backend="aot_eager", fullgraph=True), weights)
