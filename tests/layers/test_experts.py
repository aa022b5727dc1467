"""Packed experts and embeddings, without an engine, against their dequantized weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantdock.errors import QuantdockError
from quantdock.kernels.activation import ACTIVATIONS, Activation
from quantdock.layers.embedding import QuantEmbedding
from quantdock.layers.experts import Expert, QuantExperts
from quantdock.weight.sharding import cut_inputs
from quantdock.weight.synthetic import random_weight
from tests.layers.dense_experts import expected_output

KINDS = [{}, {"bits": 2}, {"bits": 3, "act_order": True}, {"rotation": "butterfly"}, None]
FUNCTIONS = [*map(Activation, ACTIVATIONS), Activation("silu", 0.7, 1.702, 1.0)]


@given(st.data(), st.sampled_from(FUNCTIONS), st.booleans(), st.sampled_from([0, 1, 7]))
def test_experts_of_any_mix_of_layouts(data, activation, gated, tokens):
    generator, on_inputs = torch.Generator().manual_seed(tokens), data.draw(st.booleans())

    def matrix(*shape):
        kind, seed = data.draw(st.sampled_from(KINDS)), data.draw(st.integers(0, 3))
        weight = random_weight(*shape, **{"group_size": 32, "seed": seed, **(kind or {})})
        return weight.dequantize() if kind is None else weight

    def expert():
        biases = [
            torch.randn(size, generator=generator) if data.draw(st.booleans()) else None
            for size in (96, 96, 64)
        ]
        whole = Expert(matrix(96, 64), matrix(96, 64), matrix(64, 96), *biases)
        return whole if gated else whole._replace(gate=None, gate_bias=None)

    experts = [expert() for _ in range(3)]
    x = torch.randn(tokens, 64, generator=generator)
    weights = torch.rand(tokens, 2, generator=generator)
    ids = torch.randint(-1, 3, (tokens, 2), generator=generator)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTDOCK_KERNEL", "cpu-exact")
        module = QuantExperts(
            iter(experts), dtype=torch.float32, activation=activation, weights_on_inputs=on_inputs
        )
    expected = expected_output(experts, activation, x, ids, weights, on_inputs)
    torch.testing.assert_close(module(x, ids, weights).double(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (Activation(), [-0.2689 * 3, 2.8577 * -4]),
        (Activation("silu", 2.0, 1.702, 1.0), [-0.1542 * 3, 1.9357 * -1]),  # gpt-oss's form
        (Activation("silu_step", 2.0), [-0.2689 * 2, 2 * -2]),
        (Activation("situ", 2.0, 4.0), [-0.2635 * 1.8103, 2.4201 * -1.9281]),
        (Activation("gelu"), [-0.1587 * 3, 2.9960 * -4]),
        (Activation("relu2"), [0, 9 * -4]),
    ],
)
def test_activations_against_values_worked_by_hand(activation, expected):
    result = activation.apply(torch.tensor([-1.0, 3.0]), torch.tensor([3.0, -4.0]))
    assert result.tolist() == pytest.approx(expected, abs=1e-3)


def test_alike_experts_take_two_kernel_calls():
    expert = Expert(random_weight(128, 128), random_weight(128, 128), random_weight(128, 128))
    module = QuantExperts([expert] * 8, dtype=torch.float32)
    assert [len(group.products) for group in module.groups] == [2]


def test_an_unknown_activation_is_refused():
    with pytest.raises(QuantdockError, match="'mish'"):
        QuantExperts([], dtype=torch.float32, activation="mish")


@given(st.sampled_from([2, 3, 4, 8]), st.booleans(), st.integers(0, 100), st.sampled_from([40, 64]))
def test_an_embedding_decodes_bit_for_bit(bits, act_order, first_token, features):
    whole = random_weight(features, 160, bits, 64, act_order=act_order)
    table = QuantEmbedding(cut_inputs(whole, first_token, 160), dtype=torch.float16)
    ids = torch.arange(160 - first_token).flip(0)[None]
    assert torch.equal(table(ids), whole.dequantize(torch.float16).T[first_token:][ids])


def test_a_rotated_embedding_is_refused():
    with pytest.raises(QuantdockError, match="rotated embedding"):
        QuantEmbedding(random_weight(64, 128, rotation="butterfly"), dtype=torch.float32)
