"""Offsets, 5 and 6 bits and super-blocks, against how ``gguf`` decodes random blocks."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quantdock.checkpoint.formats import TARGETS, read_layer, write_layer
from quantdock.checkpoint.formats.compressed_tensors import scheme_of
from quantdock.errors import QuantdockError
from quantdock.kernels import choose_kernel, cuda, reference
from quantdock.kernels.cuda.linear.checks import layout_refusal
from quantdock.layers.linear import QuantLinear
from quantdock.weight import Weight
from quantdock.weight.sharding import cut_inputs, cut_outputs, join_outputs, select_outputs

# Bits, the size of a group, and the places of a block's float16 numbers.
TYPES = {
    "Q4_1": (4, 32, (0, 2)),
    "Q5_0": (5, 32, (0,)),
    "Q5_1": (5, 32, (0, 2)),
    "Q2_K": (2, 16, (80, 82)),
    "Q3_K": (3, 16, (108,)),
    "Q4_K": (4, 32, (0, 2)),
    "Q5_K": (5, 32, (0, 2)),
    "Q6_K": (6, 16, (208,)),
}
ROWS, COLUMNS = 6, 768


def fields(data, bits, run):
    """Each run of bytes gives its lowest fields, then its next lowest, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (data.unflatten(1, (-1, 1, run)) >> shifts & (1 << bits) - 1).flatten(1)


def integers(kind, block):
    """The codes and, for K types, the integer scales and offsets."""
    if kind == "Q4_1":
        return [fields(block[:, 4:], 4, 16)]
    if kind in ("Q5_0", "Q5_1"):
        return [fields(block[:, -16:], 4, 16) | fields(block[:, -20:-16], 1, 1) << 4]
    if kind == "Q2_K":
        return fields(block[:, 16:80], 2, 32), block[:, :16] & 15, block[:, :16] >> 4
    if kind == "Q3_K":
        scales = fields(block[:, 96:104], 4, 8) | fields(block[:, 104:108], 2, 4) << 4
        return fields(block[:, 32:96], 2, 32) | fields(block[:, :32], 1, 32) << 2, scales.int() - 32
    if kind == "Q6_K":
        codes = fields(block[:, :128], 4, 64) | fields(block[:, 128:192], 2, 32) << 4
        return codes, block[:, 192:208].view(torch.int8)
    codes = fields(block[:, -128:], 4, 32)
    if kind == "Q5_K":
        codes |= fields(block[:, 16:48], 1, 32) << 4
    return codes, *map(torch.from_numpy, gguf.quants.Q4_K.get_scale_min(block[:, 4:16].numpy()))


def random_blocks(kind, seed=0):
    """A weight, and the matrix that ``gguf`` makes of the same bytes."""
    (bits, size, places), rng = TYPES[kind], np.random.default_rng(seed)
    length, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = rng.integers(256, size=(ROWS * COLUMNS // length, block_bytes), dtype=np.uint8)
    halves = (rng.normal(size=(len(places), len(data), 1)) / 1000).astype(np.float16)
    halves[:, 1] = 0
    for place, half in zip(places, halves, strict=True):
        data[:, place : place + 2] = half.view(np.uint8)
    dense = gguf.dequantize(data.reshape(ROWS, -1), gguf.GGMLQuantizationType[kind])

    codes, *multiples = integers(kind, torch.from_numpy(data))
    parts = dict(zip(("scales", "offsets"), torch.from_numpy(halves), strict=False))
    for (name, above), multiple in zip(list(parts.items()), multiples, strict=False):
        above = -above if name == "offsets" else above
        parts |= {name: above.float() * multiple, f"super_{name}": above}
    if "offsets" not in parts:
        parts["zeros"] = torch.full_like(parts["scales"], 1 << bits - 1, dtype=torch.int16)
    parts = {name: part.reshape(ROWS, -1) for name, part in (parts | {"codes": codes}).items()}
    return Weight(bits, size, COLUMNS, **parts), torch.from_numpy(dense)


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
    limit = 1.25 if weight.group_size == 16 else 1.05  # a byte for each integer of a group
    held = sum(tensor.nbytes for tensor in layer.buffers())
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
    assert (layer.parts[0].packed[1].dtype == torch.int8) == kind.endswith("K")


def test_only_parts_of_one_type_join():
    pairs = [
        random_blocks(kind, seed) for seed, kind in enumerate(["Q4_K", "Q4_K", "Q4_1", "Q6_K"])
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
    packed = reference.KERNEL.pack(weight, torch.float32)
    assert reference.KERNEL.decode_rows(packed, weight.layout, slice(0)).shape == (0, COLUMNS)


@pytest.mark.parametrize("kind", TYPES)
def test_a_fast_kernel_runs_it_or_says_why_not(kind, monkeypatch):
    monkeypatch.delenv("QUANTDOCK_KERNEL", raising=False)
    (weight, dense), cpu = random_blocks(kind), torch.device("cpu")
    if kind != "Q3_K":
        cause = "real offsets" if weight.zeros is None else f"no {weight.bits}-bit decoder"
        assert cause in layout_refusal(weight.layout, torch.float16)
        with pytest.raises(QuantdockError, match=cause):
            choose_kernel(weight.layout, cpu, torch.float32, "cpu")
        with pytest.raises(QuantdockError, match="only 4-bit weights with zero points"):
            choose_kernel(weight.layout, cpu, torch.float32, "ipex")
        assert choose_kernel(weight.layout, cpu, torch.float32).name == "reference"
    if weight.zeros is not None:
        wide = weight.widened()
        layer = QuantLinear([wide], dtype=torch.float32, kernel="cpu-exact")
        assert torch.equal(layer(torch.eye(COLUMNS)).T, dense)
        assert layout_refusal(wide.layout, torch.float16) is None
        packed = cuda.KERNEL.pack(wide, torch.float16)
        unpacked = Weight(
            wide.bits, wide.group_size, COLUMNS, *cuda.KERNEL.unpack(packed, wide.layout)
        )
        assert torch.equal(unpacked.dequantize(), dense)


@pytest.mark.parametrize("kind", TYPES)
def test_no_writer_drops_offsets_or_rounds_scales(kind):
    weight, _ = random_blocks(kind)
    weight = select_outputs(weight, torch.arange(256) % ROWS)
    for name, target in TARGETS.items():
        for candidate in weight, weight.widened():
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
        with pytest.raises(QuantdockError, match="QUANTDOCK_KERNEL=reference"):
            kernel.pack(weight, torch.float16)
