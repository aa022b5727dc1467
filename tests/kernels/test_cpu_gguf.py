"""GGUF's types on the native kernel, against what the ``gguf`` package makes of random blocks."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quantdock.errors import QuantdockError
from quantdock.kernels import choose_kernel
from quantdock.kernels.cpu import EXACT, FAST
from quantdock.layers.embedding import RowEmbedding
from quantdock.layers.linear import QuantLinear
from quantdock.weight import GRIDS
from quantdock.weight.floats import mxfp4_scales
from quantdock.weight.sharding import cut_inputs
from tests.gguf_blocks import TYPES, random_blocks, random_bytes
from tests.kernels import cpu_targets
from tests.kernels.test_cpu_kernel import BOTH, assert_close, inputs, run

isa = cpu_targets.isa
EACH_TYPE = pytest.mark.parametrize("kind", TYPES)


def assert_exact(weight, dense):
    assert torch.equal(run(EXACT, weight, torch.eye(weight.in_features)).T, dense)
    packed = EXACT.pack(weight, torch.float32)
    if weight.gather is None:
        rows = EXACT.look_up(torch.arange(len(dense)), packed, weight.layout, torch.float32)
        assert torch.equal(rows, dense)
    numbers = dict.fromkeys(["zeros", "scales", "offsets", "super_scales", "super_offsets"])
    unpacked = replace(weight, **numbers | EXACT.unpack(packed, weight.layout))
    assert torch.equal(unpacked.dequantize(), dense)
    assert EXACT.pack(unpacked, torch.float32)[0].nbytes == packed[0].nbytes


@EACH_TYPE
def test_it_decodes_bit_for_bit(isa, kind):
    assert_exact(*random_blocks(kind, 19, 512))


@EACH_TYPE
def test_every_batch_gives_the_same_bits_and_outliers_blur_nothing(isa, kind):
    (weight, dense), x = random_blocks(kind, 40, 512), inputs(41, 512)
    usual = (x @ dense.T).norm()
    x[range(5), [5, 200, 511, 216, 64]] = 300
    packed = FAST.pack(weight, x.dtype)
    alone = torch.cat([FAST.multiply(row[None], packed, weight.layout, None) for row in x])
    assert (alone - x @ dense.T).norm() < 7e-3 * usual
    for tokens in 3, 7, 8, 17, 41:
        assert torch.equal(FAST.multiply(x[:tokens], packed, weight.layout, None), alone[:tokens])


@settings(max_examples=40)
@given(
    kind=st.sampled_from(TYPES),
    cut=st.lists(st.integers(0, 24), min_size=2, max_size=2, unique=True).map(sorted),
    step=st.sampled_from([32, 32, 16, 5]),
)
def test_any_shard_keeps_its_numbers(isa, kind, cut, step):
    (weight, dense), (start, stop) = random_blocks(kind, 18), (step * place for place in cut)
    shard = cut_inputs(weight, start, stop)
    assert_exact(shard, dense[:, start:stop])
    assert_close(FAST, shard, inputs(9, stop - start))


@EACH_TYPE
@pytest.mark.parametrize("span", [(0, 2048), (224, 2016)], ids=["whole", "cut"])
def test_it_is_held_at_the_size_of_its_file(kind, span, monkeypatch):
    monkeypatch.delenv("QUANTDOCK_KERNEL", raising=False)
    weight = cut_inputs(random_blocks(kind, 128, 2048)[0], *span)
    assert choose_kernel(weight.layout, torch.device("cpu"), torch.float32) is FAST
    in_file = random_bytes(kind, 128, 2048).nbytes * weight.columns / 2048
    assert FAST.pack(weight, torch.float32)[0].nbytes <= 1.05 * in_file


@BOTH
@pytest.mark.parametrize("kind", ["Q2_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4"])
def test_routed_rows_meet_their_own_experts(isa, kernel, kind):
    experts = [random_blocks(kind, 24, 512, seed)[0] for seed in range(3)]
    stacked = [torch.stack([kernel.pack(weight, torch.float32)[0] for weight in experts])]
    x, routing = inputs(20, 512), torch.arange(40, dtype=torch.int32).view(20, 2) % 3
    every = torch.stack([run(kernel, weight, x) for weight in experts])
    y = kernel.multiply_routed(x, routing, stacked, experts[0].layout)
    assert torch.equal(y, every[routing, torch.arange(20)[:, None]])


@pytest.mark.parametrize(
    ("kind", "name"), [("Q4_K", "super_offsets"), ("Q6_K", "super_scales"), ("MXFP4", "scales")]
)
def test_scales_that_no_byte_holds_change_no_number(kind, name):
    weight, _ = random_blocks(kind)
    weight = replace(weight, **{name: getattr(weight, name) * 1.5})
    assert_exact(weight, weight.dequantize())


def test_the_least_and_the_greatest_power_of_two(isa):
    weight, _ = random_blocks("MXFP4", 2, 64)
    scales = mxfp4_scales(torch.tensor([[0, 1], [2, 252]], dtype=torch.uint8))
    weight = replace(weight, scales=scales)
    assert_exact(weight, weight.dequantize())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_embedding_reads_the_head_that_is_tied_to_it(dtype):
    weight, dense = random_blocks("Q6_K", 50)
    head = QuantLinear([weight], dtype=dtype, kernel="cpu")
    table, ids = RowEmbedding(weight, head, dtype=dtype), torch.tensor([[49, 0], [17, 17]]).int()
    assert sum(part.nbytes for part in table.buffers()) == head.parts[0].packed[0].nbytes
    for look_up in table, torch.compile(table, backend="aot_eager", fullgraph=True):
        assert torch.equal(look_up(ids), dense[ids].to(dtype))
    for token in -1, 50:
        with pytest.raises(QuantdockError, match="outside the vocabulary"):
            table(torch.tensor([token]))


def test_what_it_cannot_decode_is_refused():
    weight, _ = random_blocks("IQ4_NL")
    with pytest.raises(QuantdockError, match="fit in an int8"):
        FAST.pack(replace(weight, codebook=weight.codebook * 2), torch.float32)
    for layout in weight.layout._replace(bits=3), weight.layout._replace(decoding=GRIDS[0]):
        with pytest.raises(QuantdockError, match="bit decoder"):
            choose_kernel(layout, torch.device("cpu"), torch.float32, "cpu")
