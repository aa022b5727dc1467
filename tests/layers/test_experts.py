"""Packed experts and embeddings, without an engine, against their dequantized weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantdock.errors import QuantdockError
from quantdock.layers.embedding import QuantEmbedding
from quantdock.layers.experts import ACTIVATIONS, Expert, QuantExperts
from quantdock.weight.sharding import cut_inputs
from quantdock.weight.synthetic import random_weight

KINDS = [{}, {"bits": 2}, {"bits": 3, "act_order": True}, {"rotation": "butterfly"}]


def dense_output(expert, activation, x):
    gate, up, down = (weight and weight.dequantize() for weight in expert)
    hidden = activation(x @ up.T) if gate is None else activation(x @ gate.T) * (x @ up.T)
    return hidden @ down.T


@given(st.data(), st.sampled_from(list(ACTIVATIONS)), st.booleans(), st.sampled_from([0, 1, 7]))
def test_experts_of_any_mix_of_layouts(data, activation, gated, tokens):
    def weight(*shape):
        kind, seed = data.draw(st.sampled_from(KINDS)), data.draw(st.integers(0, 3))
        return random_weight(*shape, **{"group_size": 32, "seed": seed, **kind})

    experts = [
        Expert(weight(96, 64) if gated else None, weight(96, 64), weight(64, 96)) for _ in range(3)
    ]
    generator = torch.Generator().manual_seed(tokens)
    x, weights = (
        torch.randn(tokens, 64, generator=generator),
        torch.rand(tokens, 2, generator=generator),
    )
    ids = torch.randint(-1, 3, (tokens, 2), generator=generator)
    expected = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        share = (weights * (ids == number)).sum(1, keepdim=True)
        expected += share * dense_output(expert, ACTIVATIONS[activation], x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTDOCK_KERNEL", "cpu-exact")
        module = QuantExperts(iter(experts), dtype=torch.float32, activation=activation)
    torch.testing.assert_close(module(x, ids, weights), expected, atol=1e-3, rtol=1e-3)


def test_alike_experts_take_two_kernel_calls():
    expert = Expert(random_weight(128, 128), random_weight(128, 128), random_weight(128, 128))
    module = QuantExperts([expert] * 8, dtype=torch.float32)
    assert (len(module.expand.weights), len(module.contract.weights)) == (1, 1)


def test_an_unknown_activation_is_refused():
    with pytest.raises(QuantdockError, match="'swigluoai'"):
        QuantExperts([], dtype=torch.float32, activation="swigluoai")


@given(st.sampled_from([2, 3, 4, 8]), st.booleans(), st.integers(0, 100), st.sampled_from([40, 64]))
def test_an_embedding_decodes_bit_for_bit(bits, act_order, first_token, features):
    whole = random_weight(features, 160, bits, 64, act_order=act_order)
    table = QuantEmbedding(cut_inputs(whole, first_token, 160), dtype=torch.float16)
    ids = torch.arange(160 - first_token).flip(0)[None]
    assert torch.equal(table(ids), whole.dequantize(torch.float16).T[first_token:][ids])


def test_a_rotated_embedding_is_refused():
    with pytest.raises(QuantdockError, match="rotated embedding"):
        QuantEmbedding(random_weight(64, 128, rotation="butterfly"), dtype=torch.float32)
