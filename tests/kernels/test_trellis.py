"""RotorQuant's trellis: its specification, each kernel and instruction set, and the search."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quantdock.errors import QuantdockError
from quantdock.kernels import reference
from quantdock.kernels.cpu import EXACT, FAST
from quantdock.kernels.cuda import KERNEL as CUDA
from quantdock.kernels.search import search
from quantdock.layers.embedding import RowEmbedding
from quantdock.weight.rotation import ROTATION_KINDS
from quantdock.weight.sharding import cut_inputs, join_outputs, select_outputs
from quantdock.weight.synthetic import random_weight, with_trellis
from quantdock.weight.trellis import (
    LEVELS_PER_DEVIATION,
    levels_of_streams,
    levels_of_windows,
    trellis_codebook,
)
from tests.kernels import cpu_targets

isa = cpu_targets.isa
WIDTHS = (2, 3, 4)
LLOYD_MAX_ERROR = {2: 0.1175, 3: 0.0345, 4: 0.0095}


def trellis_weight(outputs, columns, bits=4, group_size=64, rotation="butterfly", **more):
    return with_trellis(
        random_weight(outputs, columns, bits, group_size, rotation=rotation, **more)
    )


def inputs(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def level_by_the_manual(row, k, tables, bits):
    """docs/rotorquant.md, word for word."""
    start, place = k // 64 * 64, k % 8 * 8 + k % 64 // 8

    def s(delay):
        t = (place - delay) % 64
        return row[start + t % 8 * 8 + t // 8]

    a, b = {
        2: (s(0) ^ s(2) << 1 ^ s(5) << 1, s(3) ^ s(4) ^ s(1) << 1),
        3: (s(0) ^ s(3) ^ s(2) >> 1, s(1)),
        4: (s(0) ^ s(2) ^ s(2) >> 1, (s(1) ^ s(1) >> 1) & 7),
    }[bits]
    return tables[0][a] + tables[1][b]


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_manual_is_enough_to_decode(bits):
    weight = trellis_weight(3, 192, bits)
    tables = weight.codebook.tolist()
    rows = weight.codes.tolist()
    levels = [[level_by_the_manual(row, k, tables, bits) for k in range(192)] for row in rows]
    assert torch.equal(weight.decode(), torch.tensor(levels) * weight.scales.float())


def assert_multiplies(weight, dense, x):
    wanted = x.double() @ dense.double().T
    for kernel, limit in (FAST, 2e-2), (EXACT, 1e-5), (reference.KERNEL, 1e-5):
        y = kernel.multiply(x, kernel.pack(weight, x.dtype), weight.layout, None)
        assert ((y - wanted).norm(dim=1) <= limit * wanted.norm(dim=1)).all(), kernel.name


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("columns", [64, 320])
def test_every_width_and_batch(isa, bits, columns):
    weight = trellis_weight(70, columns, bits)
    for tokens in 1, 3, 6, 40:
        assert_multiplies(weight, weight.dequantize(), inputs(tokens, columns))


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("column", [200, 250])
def test_an_outlier_in_either_half_of_a_stream(isa, bits, column):
    weight, x = trellis_weight(48, 512, bits, rotation="planar"), inputs(2, 512)
    x[:, column] = 300
    assert_multiplies(weight, weight.dequantize(), x)


@settings(max_examples=settings().max_examples // 2)
@given(
    bits=st.sampled_from(WIDTHS),
    group_size=st.sampled_from([64, 128]),
    rotation=st.sampled_from(ROTATION_KINDS),
    rows=st.lists(st.integers(0, 99), min_size=20, max_size=40, unique=True),
    start=st.integers(0, 300),
    width=st.integers(30, 84),
)
def test_any_cut_keeps_its_numbers(bits, group_size, rotation, rows, start, width):
    whole = trellis_weight(100, 384, bits, group_size, rotation)
    shard = cut_inputs(select_outputs(whole, torch.tensor(rows)), start, start + width)
    assert_multiplies(shard, whole.dequantize()[rows, start : start + width], inputs(2, width))
    for kernel in FAST, CUDA, reference.KERNEL:
        back = kernel.unpack(kernel.pack(shard, torch.float16), shard.layout)
        assert torch.equal(back["codes"], shard.codes) and torch.equal(back["scales"], shard.scales)


def test_only_alike_layers_join():
    plain = random_weight(16, 128, 4, 64, rotation="butterfly")
    joined, apart = join_outputs([trellis_weight(16, 128), trellis_weight(24, 128), plain])
    assert joined.out_features == 40 and apart is plain


def test_an_embedding_decodes_single_rows():
    weight, tokens = trellis_weight(50, 128, 3), torch.tensor([[7, 0, 49]])
    table = RowEmbedding(weight, dtype=torch.float32)
    torch.testing.assert_close(table(tokens), weight.dequantize()[tokens])


def test_tables_that_a_byte_cannot_hold_are_refused():
    weight = trellis_weight(16, 64)
    weight.codebook[1, 0] = 40
    with pytest.raises(QuantdockError, match="within 63"):
        FAST.multiply(inputs(1, 64), FAST.pack(weight, torch.float32), weight.layout, None)


def searched_error(bits, coupling, told_of, device="cpu"):
    """The mean square of what a unit Gaussian's targets are missed by, under ``coupling``."""
    unit, codebook = LEVELS_PER_DEVIATION[bits], trellis_codebook(bits)
    targets = inputs(96, 64) * unit
    given = targets, told_of, torch.ones(64), levels_of_windows(codebook, bits)
    codes = search(*(each.to(device) for each in given), bits).cpu()
    errors = targets - levels_of_streams(codes, codebook, bits)
    return float((errors @ (torch.eye(64) - coupling).inverse() / unit).square().mean())


def check_search(bits, device):
    none, coupling = torch.zeros(64, 64), 0.1 * inputs(64, 64, seed=1).triu(1)
    alone = searched_error(bits, none, none, device)
    assert 4.0**-bits < alone < 0.67 * LLOYD_MAX_ERROR[bits]
    assert searched_error(bits, coupling, coupling, device) < 1.2 * alone
    assert searched_error(bits, coupling, none, device) > 1.25 * alone


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_search_beats_any_scalar_codebook_and_feeds_errors_back(isa, bits):
    check_search(bits, "cpu")
