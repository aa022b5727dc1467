"""Whole layers of experts on the CUDA kernel, against float64."""

import pytest
import torch

from quantdock.kernels.activation import Activation
from quantdock.kernels.cuda.runtime import driver
from quantdock.layers.experts import Expert, QuantExperts
from quantdock.layers.linear import QuantLinear
from quantdock.layers.warmup import compile_kernels
from quantdock.weight import FP8, MXFP4, NVFP4
from quantdock.weight.sharding import cut_outputs
from tests.gpu.test_kernel import gpu, inputs, weight_of  # noqa: F401
from tests.layers.dense_experts import expected_output

pytestmark = pytest.mark.gpu

TOLERANCE = {torch.float16: 3e-3, torch.bfloat16: 2.5e-2}
EACH_PLAN = (0, 1, 5, 40, 100, 700)
SILU = Activation()


def expert_of(seed, hidden=328, inner=200, dtype=torch.float16, gated=True, biased=False, **kind):
    stays_dense = kind.pop("dense", False)
    first = weight_of(2 * inner, hidden, seed=seed, **kind)
    matrices = [cut_outputs(first, 0, inner), cut_outputs(first, inner, 2 * inner)]
    matrices.append(weight_of(hidden, inner, seed=seed, **kind))
    if stays_dense:
        matrices = [matrix.dequantize(dtype) for matrix in matrices]
    sizes = (inner, inner, hidden) if biased else ()
    biases = [inputs(1 + 3 * seed + i, size, dtype)[0] for i, size in enumerate(sizes)]
    expert = Expert(*matrices, *biases)
    return expert if gated else expert._replace(gate=None, gate_bias=None)


def random_routing(tokens, count, top_k):
    """Uneven, with repeats and absent experts."""
    generator = torch.Generator("cuda").manual_seed(tokens)
    draws = torch.rand(2, tokens, top_k, generator=generator, device="cuda")
    return (draws[0].square() * count * 1.05 - 0.05 * count).floor().clamp(min=-1).int(), draws[1]


def assert_close(result, expected):
    errors = (result - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    assert (errors < TOLERANCE[result.dtype]).all(), (result.shape, errors.max())


def check(experts, batches=EACH_PLAN, activation=SILU, dtype=torch.float16, top_k=3, routing=None):
    layer = QuantExperts(experts, dtype=dtype, activation=activation)
    assert layer.kernel == "cuda"
    for tokens in batches:
        x = inputs(tokens, layer.in_features, dtype)
        ids, weights = random_routing(tokens, len(experts), top_k)
        ids = routing(ids) if routing else ids
        x.new_full((4 * ids.numel(), layer.in_features), torch.nan)  # dirties the allocator
        result = layer(x, ids, weights)
        assert_close(result, expected_output(experts, activation, x, ids, weights))
        assert torch.equal(result, layer(x, ids, weights))
    return layer


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_every_width_with_biases_on_a_ragged_shape(bits):
    layer = check([expert_of(seed, bits=bits, biased=True) for seed in range(7)])
    assert [group.fused for group in layer.groups] == [True]


@pytest.mark.parametrize(
    "kind",
    [
        {"act_order": True},
        {"rotation": "butterfly"},
        {"rotation": "rotor", "bits": 2},
        {"group_size": 32, "bits": 8},
        {"dense": True},
        *({"decoding": decoding} for decoding in (FP8, NVFP4, MXFP4)),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_every_kind_of_weight(kind, dtype):
    check([expert_of(seed, 384, 256, dtype, **kind) for seed in range(5)], dtype=dtype)


@pytest.mark.parametrize(
    ("activation", "gated"),
    [
        (Activation("silu", 0.7, 1.702, 1.0), True),
        (Activation("silu_step", 0.5), True),
        (Activation("situ", 0.8, 0.6), True),
        (Activation("gelu"), True),
        (Activation("gelu_tanh"), False),
        (Activation("relu2"), False),
    ],
)
def test_activations(activation, gated):
    check([expert_of(seed, gated=gated, biased=True) for seed in range(4)], (1, 40), activation)


@pytest.mark.usefixtures("gpu")
def test_a_layer_that_mixes_widths_and_dense_experts():
    kinds = [{}, {"bits": 2}, {"dense": True}, {}, {"bits": 2, "biased": True}]
    experts = [expert_of(seed, **kind) for seed, kind in enumerate(kinds)]
    experts.append(experts[0]._replace(gate=experts[1].gate, down=experts[2].down))
    check(experts, (1, 40, 300))


@pytest.mark.parametrize(("hidden", "inner"), [(100, 50), (100, 48), (8, 8), (4104, 1032)])
def test_odd_shapes(hidden, inner):
    check([expert_of(seed, hidden, inner) for seed in range(3)], (1, 9, 300))


@pytest.mark.parametrize("expert", [-1, 0, 63])
def test_all_tokens_to_one_expert_or_to_none(expert):
    experts = [expert_of(seed, 128, 64) for seed in range(64)]
    check(experts, (1, 2, 40, 500, 2100), top_k=9, routing=lambda ids: ids.fill_(expert))


def test_many_items_for_each_block():
    check([expert_of(seed, 1024, 384) for seed in range(128)], (3, 64, 500, 2100), top_k=8)


def test_captured_and_compiled_layers_follow_new_routing():
    experts = [expert_of(seed, 256, 128) for seed in range(32)]
    layer = QuantExperts(experts, dtype=torch.float16)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 1, 40, 400:
        x, (ids, weights) = inputs(tokens, 256), random_routing(tokens, 32, 4)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = layer(layer(x, ids, weights), ids, weights)
        for choices in 1, 3, 32:
            ids.random_(choices)
            graph.replay()
            first = compiled(x, ids, weights)
            assert_close(first, expected_output(experts, SILU, x, ids, weights))
            assert torch.equal(result, layer(first, ids, weights))


def test_no_batch_compiles_anything_after_the_warm_up(monkeypatch):
    linear = QuantLinear([weight_of(1536, 512, 3, 64, rotation="rotor")], dtype=torch.bfloat16)
    kinds = [expert_of(seed, 512, 128, bits=3, group_size=64) for seed in range(16)]
    experts = QuantExperts(kinds, dtype=torch.bfloat16, top_k=4)
    compile_kernels(torch.nn.ModuleList([linear, experts]), 600)
    monkeypatch.delattr(driver.Function, "load")
    x, (ids, weights) = inputs(600, 512, torch.bfloat16), random_routing(600, 16, 4)
    for tokens in range(1, 601):
        linear(x[:tokens])
        result = experts(x[:tokens], ids[:tokens], weights[:tokens])
    assert_close(result, expected_output(kinds, SILU, x, ids, weights))
