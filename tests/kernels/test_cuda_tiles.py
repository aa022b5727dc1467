"""The GPU kernel's weight layout, checked without a GPU."""

from dataclasses import replace

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantdock.kernels.cpu import FAST
from quantdock.kernels.cuda import KERNEL
from quantdock.kernels.cuda.linear import tiles
from quantdock.kernels.cuda.linear.launches import Tiled
from quantdock.kernels.reference import apply_transform
from quantdock.weight import FP8, MXFP4, NVFP4, floats
from quantdock.weight.rotation import ROTATION_KINDS
from quantdock.weight.sharding import cut_inputs, select_outputs
from quantdock.weight.synthetic import random_exl3_weight, random_float_weight, random_weight
from tests import gguf_blocks


def assert_unpacked(unpacked, weight, *names):
    torch.testing.assert_close(unpacked, {n: getattr(weight, n) for n in names}, rtol=0, atol=0)


@given(
    outputs=st.integers(1, 70),
    columns=st.integers(1, 700),
    bits=st.sampled_from([2, 3, 4, 5, 6, 8]),
    symmetric=st.booleans(),
    group_size=st.sampled_from([16, 32, 48, 64, 96, 128, 256, -1]),
    scale_type=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
)
def test_packing_loses_nothing(outputs, columns, bits, symmetric, group_size, scale_type):
    weight = random_weight(outputs, columns, bits, group_size, symmetric=symmetric)
    weight = replace(weight, scales=weight.scales.to(scale_type), implies_zeros=symmetric)
    if not symmetric:
        weight.zeros[0, 0], weight.zeros[-1, -1] = 0, 1 << bits
    unpacked = KERNEL.unpack(KERNEL.pack(weight, torch.float16), weight.layout)
    assert_unpacked(unpacked, weight, "codes", "scales", "zeros")


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_codebook_weights_come_back_when_packed_in_pieces(bits, monkeypatch):
    monkeypatch.setattr(tiles, "_CODES_AT_ONCE", 1)
    weight = random_weight(40, 192, bits, 64, rotation="butterfly")
    unpacked = KERNEL.unpack(KERNEL.pack(weight, torch.float16), weight.layout)
    assert_unpacked(unpacked, weight, "codes", "scales")


@given(
    outputs=st.integers(1, 70),
    columns=st.integers(1, 700),
    decoding=st.sampled_from([FP8, NVFP4, MXFP4]),
)
def test_floats_come_back_with_any_scales_that_a_file_can_hold(outputs, columns, decoding):
    weight = random_float_weight(outputs, columns, decoding, 128)
    draws = torch.rand(weight.scales.shape, generator=torch.Generator().manual_seed(columns))
    if decoding == NVFP4:
        weight = replace(weight, scales=floats.nvfp4_scales((draws * 127).byte(), weight.divisors))
    elif decoding == MXFP4:
        weight = replace(weight, scales=floats.mxfp4_scales((draws * 255).byte()))
    unpacked = KERNEL.unpack(KERNEL.pack(weight, torch.float16), weight.layout)
    assert_unpacked(unpacked, weight, "codes", "scales")


def code_as_the_kernel_reads_it(words, bits, step, nibble):
    def field(word, offset, width):
        return words[word] >> (4 * nibble + offset) & ((1 << width) - 1)

    if bits == 2:
        return field(step // 2, step % 2 * 2, 2)
    if bits == 3 and step % 4 == 3:
        return sum(field(step // 4 * 3 + i, 3, 1) << i for i in range(3))
    if bits == 3:
        return field(step // 4 * 3 + step % 4, 0, 3)
    if bits in (5, 6):
        word, bit = divmod((2 * step + nibble % 2) * (bits - 4), 8)
        return field(step, 0, 4) + 16 * field(8 + word, bit - nibble % 2 * 4, bits - 4)
    return field(step, 0, 4) + (16 * field(8 + step, 0, 4) if bits == 8 else 0)


@pytest.mark.parametrize(
    ("bits", "rotation"), [*((bits, None) for bits in (2, 3, 4, 5, 6, 8)), (3, "butterfly")]
)
def test_each_lane_finds_its_tensor_core_fragment(bits, rotation):
    """In mma.m16n8k16, register r of a lane holds two neighbouring columns of one row."""
    weight = random_weight(32, 256, bits, rotation=rotation)
    tile = tiles.pack_codes(weight)[1, 1].view(torch.int32)
    lanes = tile.view(-1, 32, 2 if bits % 2 else 4).transpose(0, 1).flatten(1).tolist()
    codes = weight.codes[16:, 128:].tolist()
    for lane, words in enumerate(lanes):
        for step, register, odd in torch.cartesian_prod(*map(torch.arange, (8, 4, 2))).tolist():
            row = lane // 4 + register % 2 * 8
            column = 16 * step + register // 2 * 8 + lane % 4 * 2 + odd
            nibble = 2 * register + odd if rotation else 4 * odd + register
            assert code_as_the_kernel_reads_it(words, bits, step, nibble) == codes[row][column]


@pytest.mark.parametrize("group_size", [32, 64, 128, -1])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_a_layer_is_at_most_a_tenth_larger_than_in_its_file(bits, group_size):
    weight = random_weight(64, 4096, bits, group_size)
    in_file = (weight.codes.numel() * bits + weight.scales.numel() * (16 + bits)) / 8
    assert sum(tensor.nbytes for tensor in KERNEL.pack(weight, torch.float16)) <= 1.1 * in_file


@pytest.mark.parametrize("size", [1e-4, 1, 300])
@pytest.mark.parametrize("kind", ROTATION_KINDS)
def test_rotated_outliers_fit_float16_whatever_the_input_scales(kind, size):
    weight = random_weight(16, 256, rotation=kind)
    weight.rotation.input_scales.mul_(size)
    layer = Tiled(*KERNEL.pack(weight, torch.float16))
    x = torch.randn(4, 256, generator=torch.Generator().manual_seed(0))
    x[:, 4:8] = 65000
    rotated = apply_transform(x, (layer.gather, layer.factors, layer.first), weight.layout)
    assert 5000 < rotated.abs().max() < 65504
    gain = layer.constants[24:28].view(torch.float32)
    torch.testing.assert_close(
        rotated * gain, weight.rotation.apply(x), rtol=1e-3, atol=0.05 * size
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: replace(
            random_weight(32, 200, 3), codes=random_weight(32, 200, 3, seed=seed).codes
        ),
        lambda seed: random_weight(24, 128, seed=seed),
        lambda seed: random_weight(32, 128, rotation="butterfly", seed=seed),
        lambda seed: random_float_weight(32, 128, NVFP4, seed=seed),
        lambda seed: random_float_weight(32, 128, MXFP4, seed=seed),
        lambda seed: random_exl3_weight(128, 128, seed=seed),
    ],
    ids=["plain", "ragged", "rotated", "NVFP4", "MXFP4", "EXL3"],
)
def test_packing_together_gives_what_packing_alone_does(make):
    weights = [make(seed) for seed in range(3)]
    alone = [KERNEL.pack(weight, torch.float16) for weight in weights]
    torch.testing.assert_close(KERNEL.pack_several(weights, torch.float16), alone, rtol=0, atol=0)


@pytest.mark.parametrize("bits", [*range(1, 9), 1.5, 2.5, 3.5])
def test_exl3_comes_back_whole(bits):
    weight = select_outputs(random_exl3_weight(384, 256, bits), torch.tensor([300, 5, 7, 5]))
    unpacked = KERNEL.unpack(KERNEL.pack(weight, torch.float16), weight.layout)
    assert_unpacked(unpacked | {"scales": unpacked["scales"].half()}, weight, "codes", "scales")


@pytest.mark.parametrize("kind", gguf_blocks.TYPES)
def test_a_gguf_type_comes_back_whole_from_about_its_files_size(kind):
    weight, dense = gguf_blocks.random_blocks(kind, 48, 768)
    length, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    held = sum(tensor.nbytes for tensor in KERNEL.pack(weight, torch.float16))
    assert held <= 1.06 * dense.numel() / length * block_bytes
    for start, stop in (0, 768), (128, 512), (64, 320), (0, 96):
        shard = cut_inputs(select_outputs(weight, torch.arange(21)), start, stop)
        packed = KERNEL.pack(shard, torch.float16), shard.layout
        bare = replace(shard, offsets=None, super_scales=None, super_offsets=None)
        back = replace(bare, **KERNEL.unpack(*packed))
        assert torch.equal(back.dequantize(), dense[:21, start:stop])
        torch.testing.assert_close(KERNEL.pack(back, torch.float16), packed[0], rtol=0, atol=0)


@pytest.mark.parametrize("kernel", [KERNEL, FAST], ids=lambda kernel: kernel.name)
def test_symmetric_values_can_be_reloaded_over_any_others(kernel):
    both = (random_weight(32, 256, symmetric=symmetric) for symmetric in (False, True))
    first, second = ([t.shape for t in kernel.pack(weight, torch.float16)] for weight in both)
    assert first == second
