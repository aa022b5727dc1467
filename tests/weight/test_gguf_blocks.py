"""Offsets, 5 and 6 bits and super-blocks, against how ``gguf`` decodes random blocks."""

from dataclasses import replace

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quantdock.checkpoint.formats import TARGETS, read_layer, write_layer
from quantdock.checkpoint.formats.compressed_tensors import scheme_of
from quantdock.errors import QuantdockError
from quantdock.kernels import choose_kernel, cuda
from quantdock.kernels.cuda.linear.checks import layout_refusal
from quantdock.layers.embedding import RowEmbedding
from quantdock.layers.linear import QuantLinear
from quantdock.weight.sharding import cut_inputs, cut_outputs, join_outputs, select_outputs
from tests.gguf_blocks import TYPES, random_blocks

ROWS, COLUMNS = 6, 768


def on_reference(weight):
    return QuantLinear([weight], dtype=torch.float32, kernel="reference")


@pytest.mark.parametrize("kind", TYPES)
def test_it_decodes_bit_for_bit_and_stays_near_the_files_size(kind):
    weight, dense = random_blocks(kind)
    layer = on_reference(weight)
    assert torch.equal(weight.dequantize(), dense)
    assert torch.equal(layer(torch.eye(COLUMNS)).T, dense)
    assert torch.equal(layer.parts[0].unpack().dequantize(), dense)
    length, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    limit = 1.25 if weight.group_size == 16 else 1.06  # whole bytes for a group's numbers
    held = sum(tensor.nbytes for tensor in layer.buffers())
    held -= 0 if weight.codebook is None else weight.codebook.nbytes  # once for any number of rows
    assert held <= limit * dense.numel() / length * block_bytes


@pytest.mark.parametrize("kind", TYPES)
@settings(max_examples=12)
@given(
    cut=st.lists(st.integers(0, 48), min_size=2, max_size=2, unique=True).map(sorted),
    step=st.sampled_from([16, 16, 5]),
    rows=st.lists(st.integers(0, ROWS - 1), min_size=1, max_size=4),
)
def test_any_shard_keeps_its_numbers_and_its_super_blocks(kind, cut, step, rows):
    (weight, dense), (start, stop) = random_blocks(kind), (step * place for place in cut)
    shard = cut_inputs(select_outputs(weight, torch.tensor(rows)), start, stop)
    assert torch.equal(shard.dequantize(), dense[rows, start:stop])
    layer = on_reference(shard)
    assert torch.equal(layer(torch.eye(stop - start)).T, dense[rows, start:stop])
    assert (layer.parts[0].packed[1].dtype == torch.int8) == kind.endswith(("K", "XS"))


def test_only_parts_of_one_type_join():
    pairs = [
        random_blocks(kind, seed=seed) for seed, kind in enumerate(["Q4_K", "Q4_K", "Q4_1", "Q6_K"])
    ]
    joined = join_outputs([weight for weight, _ in pairs])
    assert [weight.out_features for weight in joined] == [2 * ROWS, ROWS, ROWS]
    dense = torch.cat([weight.dequantize() for weight in joined])
    assert torch.equal(dense, torch.cat([matrix for _, matrix in pairs]))
    assert torch.equal(
        cut_outputs(joined[0], ROWS, 2 * ROWS).super_offsets, pairs[1][0].super_offsets
    )


def test_super_scales_that_do_not_divide_the_scales_change_no_number():
    weight, dense = random_blocks("Q4_K")
    weight = replace(weight, super_scales=weight.super_scales * 1.5)
    assert torch.equal(on_reference(weight)(torch.eye(COLUMNS)).T, dense)


def test_looking_up_no_rows():
    weight, _ = random_blocks("Q4_K")
    assert RowEmbedding(weight, dtype=torch.float32)(torch.arange(0)).shape == (0, COLUMNS)


@pytest.mark.parametrize("kind", TYPES)
def test_a_fast_kernel_runs_it_or_says_why_not(kind):
    weight, dense = random_blocks(kind)
    layer = QuantLinear([weight], dtype=torch.float32, kernel="cpu-exact")
    assert torch.equal(layer(torch.eye(COLUMNS)).T, dense)
    assert torch.equal(layer.half().parts[0].unpack().dequantize(), dense)
    assert layout_refusal(weight.layout, torch.float16) is None
    if kind not in ("Q3_K", "Q4_0", "Q8_0", "MXFP4"):
        with pytest.raises(QuantdockError, match="only 4-bit weights with zero points"):
            choose_kernel(weight.layout, torch.device("cpu"), torch.float32, "ipex")


@pytest.mark.parametrize("kind", TYPES)
def test_no_writer_drops_offsets_or_rounds_scales(kind):
    weight, _ = random_blocks(kind)
    weight = select_outputs(weight, torch.arange(256) % ROWS)
    for name, target in TARGETS.items():
        for candidate in weight, weight.widened(8):
            if not target.refusals(candidate):
                tensors, scheme = write_layer(name, candidate), scheme_of(candidate)
                read = read_layer(name, tensors, scheme=scheme)
                assert torch.equal(read.dequantize(), weight.dequantize()), name


def test_a_codebook_that_the_fast_kernels_would_misread_is_refused():
    weight, _ = random_blocks("Q4_1")
    levels = torch.tensor(gguf.quants.IQ4_NL.kvalues, dtype=torch.int8)
    with pytest.raises(ValueError, match="only one of"):
        replace(weight, codebook=levels)
    weight = replace(weight, offsets=None, codebook=levels)
    assert torch.equal(on_reference(weight)(torch.eye(COLUMNS)).T, weight.dequantize())
    for kernel in (
        cuda.KERNEL,
        choose_kernel(weight.layout, torch.device("cpu"), torch.float16, "cpu"),
    ):
        with pytest.raises(QuantdockError, match="not ascending, symmetric, odd"):
            kernel.pack(weight, torch.float16)
