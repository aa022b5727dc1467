"""The native kernel against float64 on the dequantized weight, on every instruction set here."""

import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quantdock.errors import QuantdockError
from quantdock.kernels import choose_kernel
from quantdock.kernels.cpu import EXACT, FAST
from quantdock.kernels.cpu.library import ISA_VARIABLE, library
from quantdock.kernels.cpu.tiling import Sections
from quantdock.weight import FP8, MXFP4, NVFP4
from quantdock.weight.rotation import ROTATION_KINDS
from quantdock.weight.sharding import cut_inputs
from quantdock.weight.synthetic import random_float_weight, random_weight
from tests.gguf_blocks import TYPES, random_blocks
from tests.kernels import cpu_targets

isa = cpu_targets.isa
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
WIDTHS = [2, 3, 4, 5, 6, 8]
BOTH = pytest.mark.parametrize("kernel", [FAST, EXACT], ids=["fast", "exact"])


def run(kernel, weight, x, bias=None):
    return kernel.multiply(x, kernel.pack(weight, x.dtype), weight.layout, bias)


def expected(weight, x, bias=None):
    return x.double() @ weight.dequantize().double().T + (0 if bias is None else bias.double())


def inputs(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_close(kernel, weight, x, bias=None):
    """Each output within a bound that follows the norms of its own token and row."""
    y, wanted = run(kernel, weight, x, bias), expected(weight, x, bias)
    assert (y.dtype, y.shape) == (x.dtype, wanted.shape)
    norms = x.double().norm(dim=1)[:, None] * weight.dequantize().double().norm(dim=1)
    noise = (0.04 if kernel is FAST else 5e-6) * norms / weight.in_features**0.5
    assert ((y - wanted).abs() <= noise + torch.finfo(x.dtype).eps * wanted.abs() + 1e-6).all()


@st.composite
def weights(draw):
    outputs, seed = draw(st.integers(1, 70)), draw(st.integers(0, 99))
    rotation = draw(st.sampled_from([None, None, None, *ROTATION_KINDS]))
    if rotation:
        size, bits = draw(st.sampled_from([32, 64, 256])), draw(st.sampled_from([2, 3, 4]))
        columns = size * draw(st.integers(1, 3))
        weight = random_weight(outputs, columns, bits, size, rotation=rotation, seed=seed)
    elif decoding := draw(st.sampled_from([None, None, None, FP8, NVFP4, MXFP4])):
        size, columns = draw(st.sampled_from([-1, 32, 128])), 16 * draw(st.integers(1, 25))
        weight = random_float_weight(outputs, columns, decoding, size, seed=seed)
    else:
        size = draw(st.sampled_from([-1, 8, 16, 32, 48, 64, 96, 128]))
        columns, bits = draw(st.integers(8, 400)), draw(st.sampled_from(WIDTHS))
        act_order = draw(st.booleans())
        weight = random_weight(outputs, columns, bits, size, act_order=act_order, seed=seed)
        weight.zeros[0, 0] = 1 << bits
        kind = draw(st.sampled_from(["zeros", "zeros", "symmetric", "offsets", "levels"]))
        if kind == "symmetric":
            weight = replace(weight, zeros=weight.zeros.fill_(1 << bits - 1), implies_zeros=True)
        elif kind == "offsets":
            weight = replace(weight, zeros=None, offsets=(0.3 - weight.zeros) * weight.scales)
        elif kind == "levels" and bits == 4:
            levels = draw(st.permutations([-128, 127, *range(-99, 99, 15)]))
            weight = replace(weight, zeros=None, codebook=torch.tensor(levels, dtype=torch.int16))
    if draw(st.booleans()):
        weight = cut_inputs(weight, columns // 4, columns)
    return replace(weight, scales=weight.scales.to(draw(st.sampled_from(DTYPES))))


@settings(max_examples=max(100, settings().max_examples))
@given(
    weight=weights(),
    tokens=st.sampled_from([0, 1, 1, 2, 5, 33, 70]),
    dtype=st.sampled_from(DTYPES),
    bias_dtype=st.sampled_from([None, *DTYPES]),
)
def test_any_layer_matches_and_unpacks(isa, weight, tokens, dtype, bias_dtype):
    x = inputs(tokens, weight.in_features).to(dtype)
    bias = bias_dtype and inputs(weight.out_features, seed=1).to(bias_dtype)
    assert_close(FAST, weight, x, bias)
    assert_close(EXACT, weight, x, bias)
    unpacked = FAST.unpack(FAST.pack(weight, dtype), weight.layout)
    codes, scales, zeros = map(unpacked.get, ("codes", "scales", "zeros"))
    assert torch.equal(codes, weight.codes)
    assert torch.equal(scales, weight.scales)
    assert zeros is weight.zeros or torch.equal(zeros, weight.zeros)
    packed, ids = FAST.pack(weight, dtype), torch.arange(tokens) * 7 % weight.out_features
    if FAST.looks_up(weight.layout):
        rows = FAST.look_up(ids, packed, weight.layout, dtype)
        assert torch.equal(rows, weight.dequantize(dtype)[ids])
    else:
        with pytest.raises(QuantdockError, match="can be looked up"):
            FAST.look_up(ids, packed, weight.layout, dtype)


@pytest.mark.parametrize("bits", WIDTHS)
def test_fast_mode_error_on_gaussian_inputs(isa, bits):
    weight, x = random_weight(64, 1024, bits), inputs(16, 1024)
    wanted = expected(weight, x)
    assert (run(FAST, weight, x) - wanted).norm() < 6e-3 * wanted.norm()


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("group_size", [16, 64])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_codes_and_activations_do_not_overflow(isa, bits, group_size, sign):
    rotations = [None] if bits > 4 else [None, "planar"]
    for rotation in rotations:
        weight = random_weight(2, 128, bits, group_size, rotation=rotation, symmetric=True)
        weight = replace(weight, rotation=None)
        weight.codes[0], weight.codes[1] = 0, (1 << bits) - 1
        x = torch.full((1, 128), 3.0 * sign)
        torch.testing.assert_close(
            run(FAST, weight, x).double(), expected(weight, x), rtol=0.01, atol=0
        )


@pytest.mark.parametrize(
    ("bits", "rotation"), [(2, None), (4, None), (6, None), (8, None), (3, "planar")]
)
@pytest.mark.parametrize("group_size", [16, 128])
def test_outliers_do_not_blur_their_neighbours(isa, bits, rotation, group_size):
    weight = random_weight(32, 512, bits, group_size, rotation=rotation, symmetric=True)
    weight, x = replace(weight, rotation=None), inputs(6, 512)
    outliers = torch.zeros_like(x)
    outliers[range(5), [5, 200, 511, 200, 64]] = torch.tensor([300, -300, 300, 50.0, 500])
    error = run(FAST, weight, x + outliers) - expected(weight, x + outliers)
    assert (error.norm(dim=1) < 0.012 * expected(weight, x).norm(dim=1)).all()


@BOTH
@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30])
def test_activations_of_any_size(isa, kernel, size):
    weight, x = random_weight(32, 128), inputs(2, 128) * size
    wanted = expected(weight, x)
    assert (run(kernel, weight, x) - wanted).norm() <= 0.01 * wanted.norm()


@BOTH
@pytest.mark.parametrize("rotation", [None, "butterfly", "rotor"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_broken_token_stays_visibly_broken(isa, kernel, rotation, value):
    weight = random_weight(20, 128, 3, 64, rotation=rotation)
    for dtype in DTYPES:
        x = inputs(3, 128).to(dtype)
        x[1, 77] = value
        finite = run(kernel, weight, x).isfinite()
        assert finite[[0, 2]].all()
        assert not finite[1].any()


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_sixteen_bit_outputs_round_like_torch(isa, dtype):
    every = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    between = (every[1:].float() / 2 + every[:-1].float() / 2)[::3]
    weight = random_weight(1 << 16, 32)
    x = torch.zeros(1, 32, dtype=dtype)
    for bias in every, torch.cat([between, between * 1.0001, between * 0.9999, every[:1]]):
        y = run(EXACT, weight, x, bias)[0]
        torch.testing.assert_close(y, bias.to(dtype), rtol=0, atol=0, equal_nan=True)


@BOTH
def test_results_depend_on_neither_batch_nor_threads(isa, kernel):
    weight, x = random_weight(200, 256, 4, 64), inputs(300, 256) ** 5
    packed, threads = kernel.pack(weight, x.dtype), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        together = kernel.multiply(x, packed, weight.layout, None)
    finally:
        torch.set_num_threads(threads)
    alone = [kernel.multiply(row[None], packed, weight.layout, None) for row in x]
    assert torch.equal(together, torch.cat(alone))


@pytest.mark.parametrize(
    ("bits", "group_size", "rotation"), [(8, 128, None), (2, 48, None), (3, 32, "butterfly")]
)
def test_every_size_of_batch_gives_the_same_bits(isa, bits, group_size, rotation):
    weight, x = random_weight(40, 384, bits, group_size, rotation=rotation), inputs(41, 384) ** 3
    packed = FAST.pack(weight, x.dtype)
    alone = torch.cat([FAST.multiply(row[None], packed, weight.layout, None) for row in x])
    for tokens in 7, 8, 15, 16, 17, 32, 33, 41:
        assert torch.equal(FAST.multiply(x[:tokens], packed, weight.layout, None), alone[:tokens])


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="reads /proc/cpuinfo"
)
def test_the_widest_instructions_are_chosen_with_no_setting(monkeypatch):
    monkeypatch.delenv(ISA_VARIABLE, raising=False)
    before = library().isa
    flags = Path("/proc/cpuinfo").read_text().split()
    needs = {"amx": "amx_int8", "avx512": "avx512_vnni", "avx2": "avx2", "portable": "sse2"}
    if not library().supports("amx"):  # an old compiler or kernel
        del needs["amx"]
    assert library.__wrapped__().isa == next(isa for isa, flag in needs.items() if flag in flags)
    library().select(before)


@BOTH
@pytest.mark.parametrize("tokens", [0, 1, 900])
def test_routed_rows_meet_their_own_experts(isa, kernel, tokens):
    experts = [random_weight(24, 64, 3, 32, act_order=True, seed=seed) for seed in range(3)]
    stacked = [torch.stack([kernel.pack(weight, torch.float32)[0] for weight in experts])]
    x, generator = inputs(tokens, 64), torch.Generator().manual_seed(0)
    routing = torch.randint(-1, 3, (tokens, 3), generator=generator, dtype=torch.int32)
    every = torch.stack([*(run(kernel, weight, x) for weight in experts), x.new_zeros(tokens, 24)])
    y = kernel.multiply_routed(x, routing, stacked, experts[0].layout)
    assert torch.equal(y, every[routing, torch.arange(tokens)[:, None]])


def test_wrong_shapes_are_refused(isa):
    weight, x = random_weight(32, 64), inputs(2, 64)
    (layer,), layout = FAST.pack(weight, x.dtype), weight.layout
    for message, arguments in {
        "number of inputs": (inputs(2, 32), [layer], layout, None),
        "number of outputs": (x, [layer], layout._replace(out_features=16), None),
        "shorter than its shape": (x, [layer[:-64]], layout, None),
        "no header": (x, [layer[:8]], layout, None),
        "float32, float16 or bfloat16": (x.double(), [layer], layout, None),
        "one float for each output": (x, [layer], layout, inputs(31)),
        "contiguous rows": (inputs(64, 2).T, [layer], layout, None),
        "on meta": (x.to("meta"), [layer], layout, None),
    }.items():
        with pytest.raises(QuantdockError, match=message):
            FAST.multiply(*arguments)
    with pytest.raises(QuantdockError, match="missing expert"):
        FAST.multiply_routed(x, torch.tensor([[0], [1]]), [layer[None]], layout)
    with pytest.raises(QuantdockError, match="one row for each token"):
        FAST.multiply_routed(x, torch.tensor([[0]]), [layer[None]], layout)


@BOTH
@pytest.mark.parametrize("kind", [None, "butterfly", "planar", "Q2_K", "Q5_K"])
def test_no_damaged_header_reads_outside_the_layer(isa, kernel, kind):
    """Run under the sanitizer, this also covers the damage that still describes a layer."""
    if kind in TYPES:
        weight = random_blocks(kind, 20, 256)[0]
    else:
        weight = random_weight(20, 128, 3, 64, rotation=kind, act_order=True)
    weight = cut_inputs(weight, 8, 128)
    (layer,), x = kernel.pack(weight, torch.float32), inputs(5, 120)
    values = 0, 1, 2, 3, 5, 8, 9, 12, 33, 128, len(layer) - 4, -1, 1 << 40
    for field in range(len(weight.layout) + len(Sections._fields)):
        for value in *values, -(1 << 63), (1 << 63) - 1:
            damaged = layer.clone()
            damaged.view(torch.int64)[field] = value
            is_flag = (*weight.layout._fields, *Sections._fields)[field] in ("has_gather", "rows")
            try:
                kernel.multiply(x, [damaged], weight.layout, None)
            except QuantdockError:
                continue
            assert is_flag or 0 <= value < len(layer)


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("group_size", [32, 128])
def test_a_loaded_layer_is_about_the_size_of_its_file(bits, group_size):
    weight = random_weight(576, 576, bits, group_size, act_order=True)
    on_disk = weight.codes.numel() * bits / 8 + weight.scales.numel() * (2 + bits / 8) + 576 * 4
    assert FAST.pack(weight, torch.float32)[0].nbytes <= 1.1 * on_disk


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("threads", [1, 5])
def test_a_new_thread_gets_a_team_of_torchs_size(threads):
    weight, x, before = random_weight(256, 256), inputs(64, 256), torch.get_num_threads()
    packed = FAST.pack(weight, x.dtype)

    def helpers_started():
        known = set(os.listdir("/proc/self/task"))
        FAST.multiply(x, packed, weight.layout, None)
        return len(set(os.listdir("/proc/self/task")) - known)

    torch.set_num_threads(threads)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(helpers_started).result() == threads - 1
    finally:
        torch.set_num_threads(before)


def test_the_fast_mode_is_the_default(monkeypatch):
    monkeypatch.delenv("QUANTDOCK_KERNEL", raising=False)
    assert choose_kernel(random_weight(8, 32).layout, torch.device("cpu"), torch.bfloat16) is FAST


def test_an_unusable_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, "sse9")
    with pytest.raises(QuantdockError, match=r"'sse9': on this CPU choose auto, portable"):
        library.__wrapped__()


@pytest.mark.slow
def test_the_sanitizer_notices_a_read_past_the_end(capfd):
    weight, x = random_weight(16, 64), inputs(1, 64)
    with cpu_targets.hosted("sanitized") as process:
        (layer,), y = FAST.pack(weight, x.dtype), inputs(1, 16)
        two_rows = x.data_ptr(), 0, 2, 64, 64, y.data_ptr(), 0, 2, 16, 16
        with pytest.raises(AssertionError, match="died in multiply"):
            library().call("multiply", *FAST.linear_fields(layer, None), *two_rows)
    assert process.returncode != 0
    assert "heap-buffer-overflow" in capfd.readouterr().err
