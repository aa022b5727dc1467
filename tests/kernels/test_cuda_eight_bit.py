"""How ``cuda-8bit`` mixes and scales what it rounds, checked without a GPU."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from quantdock.kernels.cuda.linear import eight_bit
from quantdock.kernels.cuda.linear.eight_bit import mixed, row_divisors
from quantdock.weight.sharding import cut_inputs
from quantdock.weight.synthetic import random_weight


@given(columns=st.integers(1, 700))
def test_mixing_keeps_a_product(columns):
    x, weights = torch.randn(2, 5, columns, generator=torch.Generator().manual_seed(columns))
    torch.testing.assert_close(mixed(x) @ mixed(weights).T / 128, x @ weights.T, atol=1e-3, rtol=0)


def test_mixing_spreads_an_outlier_and_a_groups_offset():
    assert (mixed(torch.eye(128)).abs() == 1).all()
    for group in 16, 32, 64, 128:
        offsets = torch.eye(128 // group).repeat_interleave(group, 1)
        assert mixed(offsets).abs().max() <= (2 * group) ** 0.5


def test_padding_costs_no_range():
    wide = random_weight(40, 640, 4, 64)
    narrow = cut_inputs(wide, 0, 576)
    wide.scales[:, -1] = 0
    torch.testing.assert_close(row_divisors(narrow), row_divisors(wide))


def test_every_row_fills_int8_when_scaled_in_pieces(monkeypatch):
    monkeypatch.setattr(eight_bit, "_WEIGHTS_AT_ONCE", 7 * 192)
    weight = random_weight(40, 192, 3, 64, rotation="butterfly")
    largest = mixed(weight.decode()).abs().amax(1) * row_divisors(weight).flatten()[:40]
    torch.testing.assert_close(largest, torch.full((40,), 126.0))
