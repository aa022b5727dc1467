"""EXL3 on each kernel and instruction set, whole and cut, against the decoded matrix."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quantdock.errors import QuantdockError
from quantdock.kernels import choose_kernel, reference
from quantdock.kernels.cpu import EXACT, FAST
from quantdock.kernels.cpu.tiling import Sections
from quantdock.layers.linear import KernelWeight
from quantdock.weight import EXL3_3INST, EXL3_MCG, EXL3_MUL1, Layout
from quantdock.weight.exl3 import MULTIPLIERS, decode_tiles
from quantdock.weight.sharding import cut_inputs, select_outputs
from quantdock.weight.synthetic import random_exl3_weight
from tests.exl3_files import HALF_WIDTHS
from tests.kernels import cpu_targets

isa = cpu_targets.isa


def inputs(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_multiplies(kernel, weight, dense, x, bias=None):
    y = kernel.multiply(x, kernel.pack(weight, x.dtype), weight.layout, bias)
    wanted = x.double() @ dense.double().T + (0 if bias is None else bias.double())
    assert y.dtype == x.dtype
    # FAST rounds a group's activations to 16 bits, or to fewer where the levels take more.
    rounding = (kernel is FAST) * (1e-3 if weight.decoding in (EXL3_3INST, EXL3_MCG) else 6e-5)
    typical = x.double().square().mean(1, keepdim=True).sqrt() * dense.norm(dim=1)
    bound = 5e-5 + 3 * rounding * typical + torch.finfo(x.dtype).eps * wanted.abs()
    assert y.shape == wanted.shape and ((y - wanted).abs() <= bound).all()


@pytest.mark.parametrize("hashing", MULTIPLIERS)
def test_every_width(isa, hashing):
    for bits in *range(1, 9), *HALF_WIDTHS * (hashing == EXL3_MUL1):
        weight = random_exl3_weight(256, 384, bits, hashing)
        for kernel in FAST, EXACT, reference.KERNEL:
            assert_multiplies(kernel, weight, weight.dequantize(), inputs(6, 384))


@settings(max_examples=settings().max_examples // 2)
@given(
    bits=st.sampled_from([*range(1, 9), *HALF_WIDTHS]),
    rows=st.lists(st.integers(0, 399), min_size=1, max_size=40),
    cut=st.lists(st.integers(0, 300), min_size=2, max_size=2, unique=True).map(sorted),
    tokens=st.sampled_from([0, 1, 5, 70, 260]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_any_cut_keeps_its_numbers(isa, bits, rows, cut, tokens, dtype):
    whole = random_exl3_weight(400, 300, bits)
    shard = cut_inputs(select_outputs(whole, torch.tensor(rows)), *cut)
    dense = whole.dequantize()[rows, slice(*cut)]
    torch.testing.assert_close(shard.dequantize(), dense)
    x, bias = inputs(tokens, shard.in_features).to(dtype), inputs(len(rows), seed=1).to(dtype)
    for kernel in FAST, EXACT, reference.KERNEL:
        assert_multiplies(kernel, shard, dense, x, bias)
        unpacked = KernelWeight(shard, dtype, kernel.name).unpack()
        assert torch.equal(unpacked.dequantize(), shard.dequantize())


@pytest.mark.parametrize("hashing", MULTIPLIERS)
def test_sums_do_not_overflow_where_a_row_matches_the_token(isa, hashing):
    """Every window is the same, so the largest level meets activations that all agree with it."""
    whole = random_exl3_weight(128, 128, 8, hashing)
    streams = torch.arange(256).to(torch.uint8).view(-1, 1, 1).expand(-1, 1, 256).contiguous()
    byte = decode_tiles(streams.view(torch.int32), hashing)[::16, 0].abs().argmax()
    weight = replace(
        whole, codes=torch.full_like(whole.codes.view(torch.uint8), byte).view(torch.int)
    )
    x, dense = torch.eye(128)[:1] * 1e20, weight.dequantize()
    y = FAST.multiply(x, FAST.pack(weight, x.dtype), weight.layout, None)
    assert ((y - x @ dense.T) / 1e20).norm() < 2e-3 * dense[:, 0].norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_spoils_only_itself(isa, value):
    weight, x = random_exl3_weight(128, 256, 3), inputs(3, 256)
    x[1, 200], x[2] = value, 0
    y = FAST.multiply(x, FAST.pack(weight, x.dtype), weight.layout, None)
    assert y[0].isfinite().all() and not y[1].isfinite().any() and not y[2].any()


@pytest.mark.parametrize("hashing", MULTIPLIERS)
def test_a_token_does_not_depend_on_its_batch(isa, hashing):
    weight, x = random_exl3_weight(128, 256, 3, hashing), inputs(6, 256)
    packed = FAST.pack(weight, x.dtype)
    alone = [FAST.multiply(token[None], packed, weight.layout, None) for token in x]
    assert torch.equal(FAST.multiply(x, packed, weight.layout, None), torch.cat(alone))


def test_a_shard_holds_only_the_blocks_that_it_reads():
    whole = random_exl3_weight(512, 512, 3)
    shard = cut_inputs(select_outputs(whole, torch.arange(120, 256)), 384, 500)
    assert shard.codes.nbytes == 256 * 128 * 3 // 8


def test_routed(isa):
    weights = [random_exl3_weight(150, 128, 2, seed=seed) for seed in range(3)]
    stacked = [torch.stack([FAST.pack(weight, torch.float32)[0] for weight in weights])]
    x, experts = inputs(3, 128), torch.tensor([[2, 0], [-1, 2], [0, 1]])
    dense = torch.stack([*(weight.dequantize() for weight in weights), torch.zeros(150, 128)])
    wanted = torch.einsum("mk,mtnk->mtn", x, dense[experts])
    for kernel, tolerance in (EXACT, 1e-5), (FAST, 5e-4):
        y = kernel.multiply_routed(x, experts, stacked, weights[0].layout)
        torch.testing.assert_close(y, wanted, atol=tolerance, rtol=1e-6)


@pytest.mark.parametrize(("rows", "cause"), [(96, "whole Hadamard"), (1024, "shorter than")])
def test_a_damaged_header_is_refused(isa, rows, cause):
    weight = random_exl3_weight(128, 128)
    (packed,) = FAST.pack(weight, torch.float32)
    packed.view(torch.int64)[len(Layout._fields) + Sections._fields.index("rows")] = rows
    with pytest.raises(QuantdockError, match=cause):
        FAST.multiply(inputs(1, 128), [packed], weight.layout, None)


def test_no_kernel_for_plain_codes_gets_one():
    layout, cpu = random_exl3_weight(128, 128).layout, torch.device("cpu")
    assert choose_kernel(layout, cpu, torch.float32) is FAST
    with pytest.raises(QuantdockError, match="IPEX takes only 4-bit weights with zero points"):
        choose_kernel(layout, cpu, torch.float32, "ipex")
