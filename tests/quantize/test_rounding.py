import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantdock import QuantdockError
from quantdock.checkpoint.formats import write_layer
from quantdock.quantize.rounding import data_free
from quantdock.quantize.rounding.data_free import quantize_uncalibrated
from quantdock.quantize.rounding.gptq import Rounder
from quantdock.quantize.rounding.grid import (
    affine_grid,
    group_range,
    nearest_level,
    search_affine,
    split_groups,
)
from quantdock.quantize.rounding.hessian import SecondMoment, damped
from quantdock.weight import gaussian_codebook
from quantdock.weight.rotation import ROTATION_KINDS


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def min_max(weight, bits, size, symmetric=False):
    return affine_grid(*group_range(split_groups(weight, size), symmetric), bits, size, symmetric)


@given(
    bits=st.sampled_from([2, 3, 4, 8]),
    size=st.sampled_from([32, 64, 96]),
    symmetric=st.booleans(),
    shift=st.sampled_from([-5.0, 0.0, 5.0]),
    magnitude=st.sampled_from([0.0, 1e-9, 0.02, 1e3]),
    searched=st.booleans(),
)
def test_any_weights_give_a_layer_that_gptq_v1_can_store(
    bits, size, symmetric, shift, magnitude, searched
):
    weight = (randn(32, 96) + shift) * magnitude
    grid = min_max(weight, bits, size, symmetric)
    if searched:
        grid = search_affine(weight, torch.ones(96), bits, size, symmetric)
    levels = grid.round(weight)
    packed = grid.to_weight(levels)
    write_layer("gptq", packed)
    assert packed.zeros.min() >= 1 and packed.zeros.max() < 1 << bits
    assert not symmetric or (packed.zeros == 1 << (bits - 1)).all()
    assert torch.equal(packed.dequantize(), grid.values(levels))
    if not searched:
        steps = grid.values(torch.ones_like(weight))
        assert ((packed.dequantize() - weight).abs() <= 0.65 * steps).all()


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_codebook_rounding_finds_the_nearest_level(bits):
    values, levels = randn(4000) * 50, gaussian_codebook(bits).float()
    nearest = levels[(values[:, None] - levels).abs().argmin(1)]
    assert torch.equal(nearest_level(values, bits, None), nearest)


def test_the_first_sweep_is_gptq():
    x = randn(512, 96) @ (randn(96, 96, seed=1) / 8 + torch.eye(96))
    hessian, weight = damped(x.T @ x, 0.01), randn(32, 96, seed=2)
    grid, rounder = min_max(weight, 3, 32), Rounder(hessian)
    _, levels = rounder.round(weight, grid, sweeps=0)

    remaining, inverse, expected = weight.double(), hessian.double().inverse(), levels * 0
    for k in hessian.diagonal().argsort(descending=True):
        expected[:, k] = grid.round(remaining.float())[:, k]
        error = (remaining - grid.values(expected))[:, k]
        remaining = remaining - error[:, None] * inverse[k] / inverse[k, k]
        inverse = inverse - inverse[:, k, None] * inverse[k] / inverse[k, k]
    assert (levels == expected).float().mean() > 0.995


def test_each_refinement_lowers_the_output_error():
    x = randn(512, 160) @ (randn(160, 160, seed=1) / 8 + torch.eye(160))
    weight, rounder = randn(64, 160, seed=2), Rounder(damped(x.T @ x, 0.01))
    plain = min_max(weight, 2, 64)
    searched = search_affine(weight, rounder.importance, 2, 64, False)
    results = [(plain, plain.round(weight)), (searched, searched.round(weight))]
    results += [rounder.round(weight, searched, sweeps) for sweeps in (0, 2)]
    errors = [((grid.values(levels) - weight) @ x.T).norm() for grid, levels in results]
    assert errors[0] > errors[1] > errors[2] > errors[3]


def test_the_second_moment_is_whole_though_half_is_computed():
    x, moment = randn(64, 500), SecondMoment(500, torch.device("cpu"))
    moment.add(x[:40])
    moment.add(x[40:])
    torch.testing.assert_close(moment.total(), x.T @ x, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("rotation", ROTATION_KINDS)
@pytest.mark.parametrize(("bits", "lloyd_max"), [(2, 0.11748), (3, 0.03455), (4, 0.0095)])
def test_uncalibrated_rotorquant_beats_the_fixed_scale_codebook(rotation, bits, lloyd_max):
    weight = randn(256, 192).bfloat16()
    packed = quantize_uncalibrated(weight, bits, 128, rotation)
    assert packed.group_size == 64
    assert (packed.dequantize() - weight).square().mean() < lloyd_max
    write_layer("rotorquant", packed)


def test_uncalibrated_rows_do_not_depend_on_their_neighbours(monkeypatch):
    weight = randn(96, 128)
    whole = quantize_uncalibrated(weight, 4, 64)
    monkeypatch.setattr(data_free, "_SCRATCH_ELEMENTS", 1000)
    part = quantize_uncalibrated(weight[32:], 4, 64)
    assert part.rotation.equals(whole.rotation)
    assert (part.codes == whole.codes[32:]).float().mean() > 0.999
    assert not quantize_uncalibrated(weight, 4, 64, seed=1).rotation.equals(whole.rotation)


def test_uncalibrated_zeros_stay_near_zero():
    assert quantize_uncalibrated(torch.zeros(8, 64), 4, 64).dequantize().abs().max() < 1e-5


@pytest.mark.parametrize(
    ("weight", "bits", "size", "message"),
    [
        (torch.ones(8, 64), 8, 64, "8-bit"),
        (torch.ones(8, 64), 4, 48, "group size 48"),
        (torch.ones(8, 48), 4, 64, "48 inputs"),
        (torch.full((8, 64), torch.nan), 4, 64, "NaN"),
    ],
)
def test_uncalibrated_refusals(weight, bits, size, message):
    with pytest.raises(QuantdockError, match=message):
        quantize_uncalibrated(weight, bits, size)
