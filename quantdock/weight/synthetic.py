"""Random weights, for ``--load-format dummy``, benchmarks and tests."""

from dataclasses import replace

import torch

from quantdock.weight import EXL3_MUL1, FP8, NVFP4, Weight, floats, gaussian_codebook
from quantdock.weight.exl3 import MIXED, TILE, Exl3Weight
from quantdock.weight.packing import round_up
from quantdock.weight.rotation import Rotation, RotationKind
from quantdock.weight.sharding import cut_inputs, cut_outputs
from quantdock.weight.trellis import trellis_codebook


def random_weight(
    out_features: int,
    in_features: int,
    bits: int = 4,
    group_size: int = 128,
    *,
    act_order: bool = False,
    symmetric: bool = False,
    rotation: RotationKind | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> Weight:
    """An affine weight, or a codebook one if rotated, that keeps activations near unit size.

    The transform depends on the seed and the inputs alone, so the parts of a fused layer join.
    """
    size = in_features if group_size == -1 else min(group_size, in_features)
    groups = (out_features, -(-in_features // size))
    shared = torch.Generator().manual_seed(seed)
    own = torch.Generator(device).manual_seed(seed + out_features)

    def integers(shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        return torch.randint(1 << bits, shape, generator=own, dtype=dtype, device=device)

    codes = integers((out_features, in_features), torch.uint8)
    scales = torch.rand(groups, generator=own, dtype=torch.float32, device=device)
    scales = (scales + 0.5) / in_features**0.5
    if rotation is not None:
        codebook = gaussian_codebook(bits)
        input_scales = torch.rand(in_features, generator=shared, dtype=torch.float32, device="cpu")
        return Weight(
            bits,
            size,
            in_features,
            codes,
            (scales / int(codebook[-1])).half(),
            codebook=codebook.to(device),
            rotation=Rotation.random(rotation, size, input_scales + 0.5, shared).to(device),
        )
    zeros = integers(groups, torch.int16)
    if symmetric:
        zeros.fill_(1 << (bits - 1))
    gather = None
    if act_order:
        gather = torch.randperm(in_features, generator=shared, device="cpu").int().to(device)
    return Weight(
        bits, size, in_features, codes, (scales / (1 << (bits - 1))).half(), zeros, gather=gather
    )


def with_trellis(weight: Weight) -> Weight:
    """A rotated ``random_weight``'s codes as a trellis, in which any codes are valid."""
    codebook = trellis_codebook(weight.bits).to(weight.codes.device)
    scales = torch.full_like(weight.scales[:, :1], 0.04 / weight.in_features**0.5)
    variety = weight.scales[:, :1] / weight.scales.max()
    return replace(weight, codebook=codebook, scales=scales * variety)


def random_float_weight(
    out_features: int,
    in_features: int,
    decoding: int,
    group_size: int = -1,
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> Weight:
    """FP8, NVFP4 or MXFP4, likewise. Only FP8 has a choice of ``group_size``."""
    own = torch.Generator(device).manual_seed(seed + out_features)
    bits, size = 4, floats.NVFP4_GROUP if decoding == NVFP4 else floats.MXFP4_GROUP
    if decoding == FP8:
        bits, size = 8, in_features if group_size == -1 else group_size
    size = min(size, in_features)
    groups, codebook = (out_features, -(-in_features // size)), floats.float_codebook(bits, device)

    def integers(low: int, stop: int, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randint(low, stop, shape, generator=own, dtype=torch.uint8, device=device)

    codes, divisors = integers(0, 1 << bits, (out_features, in_features)), None
    if decoding == FP8:
        codes -= (codes & 127 == 127).to(torch.uint8)  # no NaN
        scales = (integers(64, 192, groups).float() + 0.3) / (128 * 128 * in_features**0.5)
    elif decoding == NVFP4:
        divisors = (integers(200, 255, (out_features,)).float() + 0.3) * 3 * in_features**0.5
        scales = floats.nvfp4_scales(integers(104, 127, groups), divisors)
    else:
        middle = 125 - in_features.bit_length() // 2
        scales = floats.mxfp4_scales(integers(middle - 1, middle + 2, groups))
    return Weight(bits, size, in_features, codes, scales, codebook=codebook, divisors=divisors)


def random_exl3_weight(
    out_features: int,
    in_features: int,
    bits: float = 4,
    hashing: int = EXL3_MUL1,
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> Weight:
    """EXL3, likewise. Any bits are a valid stream."""
    own = torch.Generator(device).manual_seed(seed + out_features)
    rows, columns = round_up(out_features, MIXED), round_up(in_features, MIXED)
    shape = rows // TILE, columns // TILE, int(32 * bits)
    streams = torch.randint(256, shape, generator=own, dtype=torch.uint8, device=device)
    scales = torch.randn(columns + rows, generator=own, dtype=torch.float32, device=device)
    of_inputs, of_outputs = scales[:columns] / in_features**0.5, scales[columns:].half()
    whole = Exl3Weight.of(streams.view(torch.int32), hashing, of_inputs, of_outputs)
    return cut_inputs(cut_outputs(whole, 0, out_features), 0, in_features)
