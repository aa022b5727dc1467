"""Rotations, cuts and joins, and the module around a kernel."""

import copy
import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantdock import QuantdockError
from quantdock.kernels import choose_kernel
from quantdock.layers import operators
from quantdock.layers.linear import QuantLinear
from quantdock.weight import gaussian_codebook
from quantdock.weight.rotation import ROTATION_KINDS, Rotation
from quantdock.weight.sharding import cut_inputs, cut_outputs, join_outputs
from quantdock.weight.synthetic import random_weight


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def rotation_of(kind, size=64):
    return Rotation.random(kind, size, seeded(2 * size).exp(), torch.Generator().manual_seed(1))


@st.composite
def weights(draw):
    rotation = draw(st.sampled_from([None, None, None, *ROTATION_KINDS]))
    size = draw(st.sampled_from([32, 64, 128] if rotation else [16, 32, 64, 128, -1]))
    inputs = draw(st.integers(1, 7)) * (size if rotation else 32)
    bits = draw(st.sampled_from([2, 3, 4] if rotation else [2, 3, 4, 8]))
    return random_weight(
        draw(st.integers(2, 20)),
        inputs,
        bits,
        size,
        act_order=draw(st.booleans()),
        rotation=rotation,
    )


@pytest.mark.parametrize("kind", ROTATION_KINDS)
def test_rotations_are_orthogonal_and_mix(kind):
    matrices = rotation_of(kind).matrices()
    torch.testing.assert_close(matrices @ matrices.mT, torch.eye(64).expand(2, -1, -1))
    width = {"butterfly": 64, "rotor": 3, "quaternion": 4, "planar": 2}[kind]
    assert int((matrices[0, 0] != 0).sum()) == width


def geometric_product(a, b):
    """In Cl(3,0), with each basis blade as the bit mask of its vectors."""
    result = [0.0] * 8
    for i, x in enumerate(a):
        for j, y in enumerate(b):
            swaps = sum(((i >> shift) & j).bit_count() for shift in (1, 2))
            result[i ^ j] += (-1) ** swaps * x * y
    return result


def test_the_3d_rotation_is_the_clifford_sandwich():
    rotation, x = rotation_of("rotor"), seeded(128)
    rotated = rotation.rotate(x)
    for triple, (r0, r12, r13, r23) in enumerate(rotation.parameters[0].tolist()):
        v1, v2, v3 = x[3 * triple : 3 * triple + 3].tolist()
        left = geometric_product([r0, 0, 0, r12, 0, r13, r23, 0], [0, v1, v2, 0, v3, 0, 0, 0])
        product = geometric_product(left, [r0, 0, 0, -r12, 0, -r13, -r23, 0])
        assert [product[1], product[2], product[4], product[7]] == pytest.approx(
            [*rotated[3 * triple : 3 * triple + 3].tolist(), 0], abs=1e-5
        )
    assert rotated[63] == x[63]


def test_the_butterfly_is_stages_of_45_degree_rotors():
    rotation, x = rotation_of("butterfly", 32), seeded(64)
    parity = torch.tensor([(-1) ** i.bit_count() for i in range(32)])
    values = x[:32] * rotation.parameters[0] * parity
    for stage in range(5):
        a, b = values.view(-1, 2, 1 << stage).unbind(1)
        values = torch.stack([a - b, a + b], 1).flatten() / math.sqrt(2)
    torch.testing.assert_close(rotation.rotate(x)[:32], values)


@pytest.mark.parametrize(("bits", "lloyd_max"), [(2, 0.11748), (3, 0.03455), (4, 0.00950)])
def test_integer_codebooks_are_within_one_percent_of_lloyd_max(bits, lloyd_max):
    quantiles = torch.special.ndtri((torch.arange(20_000) + 0.5) / 20_000)
    levels = gaussian_codebook(bits) / gaussian_codebook(bits)[-1]
    errors = [
        (quantiles[:, None] - levels * top).square().amin(1).mean()
        for top in torch.arange(1.4, 2.9, 0.02)
    ]
    assert min(errors) < 1.01 * lloyd_max


@given(weights(), st.data())
def test_row_shards_hold_exactly_their_inputs(weight, data):
    inner = data.draw(st.sets(st.integers(1, weight.in_features // 8 - 1), min_size=1, max_size=3))
    dense = weight.dequantize()
    for start, stop in pairwise([0, *(8 * cut for cut in sorted(inner)), weight.in_features]):
        shard, x = cut_inputs(weight, start, stop), seeded(3, stop - start)
        torch.testing.assert_close(shard.dequantize(), dense[:, start:stop], atol=1e-6, rtol=0)
        layer = QuantLinear([shard], dtype=torch.float32, kernel="reference")
        torch.testing.assert_close(layer(x), x @ dense[:, start:stop].T, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("group_size", "expected"), [(128, 64), (-1, 448), (64, 64)])
def test_a_group_that_spans_two_ranks_is_split_not_padded(group_size, expected):
    layout = cut_inputs(random_weight(8, 896, 3, group_size), 448, 896).layout
    assert (layout.group_size, layout.columns, layout.has_gather) == (expected, 448, 0)


@given(weights())
def test_column_shards_join_again(weight):
    halves = [cut_outputs(weight, 0, 1), cut_outputs(weight, 1, weight.out_features)]
    (joined,) = join_outputs(halves)
    assert torch.equal(joined.dequantize(), weight.dequantize())


def mixed_layer():
    parts = [
        random_weight(32, 128, 4, 32),
        random_weight(16, 128, 4, 32),
        random_weight(8, 128, 3, 32, act_order=True),
        random_weight(8, 128, 3, 32, act_order=True, seed=1),
        random_weight(8, 128, 2, 64, rotation="butterfly"),
        random_weight(8, 128, 2, 64, rotation="butterfly", seed=1),
    ]
    layer = QuantLinear(parts, seeded(80), dtype=torch.float32, kernel="cpu-exact")
    return layer, torch.cat([part.dequantize() for part in parts])


def test_only_parts_that_agree_share_a_kernel_call():
    (layer, dense), x = mixed_layer(), seeded(2, 3, 128)
    assert [part.layout.out_features for part in layer.parts] == [48, 8, 8, 8, 8]
    torch.testing.assert_close(layer(x), x @ dense.T + seeded(80), atol=1e-4, rtol=0)
    assert layer(x[:0]).shape == (0, 3, 80)
    with pytest.raises(ValueError, match="128 input features, got 64"):
        layer(x[..., :64])


def test_casting_and_copying_lose_nothing():
    layer, dense = mixed_layer()
    layer = copy.deepcopy(layer.bfloat16())
    assert layer(seeded(2, 128).bfloat16()).dtype == torch.bfloat16
    assert torch.equal(
        torch.cat([part.unpack().dequantize() for part in layer.float().parts]), dense
    )


def test_the_operator_compiles_into_one_graph_for_every_batch_size():
    layer, graphs = mixed_layer()[0], []

    def record(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(layer, backend=record, fullgraph=True, dynamic=True)
    for tokens in 2, 70:
        assert torch.equal(compiled(seeded(tokens, 128)), layer(seeded(tokens, 128)))
    (graph,) = graphs
    assert sum(node.target is operators.linear for node in graph.graph.nodes) == 5


@pytest.mark.parametrize(
    ("name", "message"),
    [("fast", "unknown kernel 'fast'.*reference"), ("cuda", "runs on cuda, not cpu")],
)
def test_a_forced_kernel_is_never_swapped_silently(name, message, monkeypatch):
    monkeypatch.setenv("QUANTDOCK_KERNEL", name)
    with pytest.raises(QuantdockError, match=message):
        choose_kernel(random_weight(8, 32).layout, torch.device("cpu"), torch.float32)
