"""GGUF's blocks as weights. Each reader takes uint8 [blocks, bytes] and moves only integers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantdock.weight import AFFINE, MXFP4, OFFSETS, WIDE_LEVELS, Weight, floats

SUPER_BLOCK = 256
_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

Parts = dict[str, Tensor]  # fields of a Weight


def fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Each run of bytes gives its lowest fields, then its next lowest, and so on."""
    runs, mask = data.unflatten(1, (-1, run)), (1 << bits) - 1
    return torch.stack([runs >> shift & mask for shift in range(0, 8, bits)], 2).flatten(1)


def half_at(block: Tensor, place: int) -> Tensor:
    return block[:, place : place + 2].contiguous().view(torch.float16)


def _scaled(name: str, integers: Tensor, above: Tensor) -> Parts:
    return {name: above.float() * integers, f"super_{name}": above}


def _nibbles(block: Tensor) -> Parts:
    return {"codes": fields(block[:, -16:], 4, 16), "scales": half_at(block, 0)}


def _q5_0(block: Tensor) -> Parts:
    parts = _nibbles(block)
    parts["codes"] |= fields(block[:, -20:-16], 1) << 4
    return parts


def _q8_0(block: Tensor) -> Parts:
    return {"codes": block[:, 2:] ^ 128, "scales": half_at(block, 0)}


def _with_offsets(read: Callable[[Tensor], Parts]) -> Callable[[Tensor], Parts]:
    return lambda block: read(block) | {"offsets": half_at(block, 2)}


def _mxfp4(block: Tensor) -> Parts:
    scales = floats.mxfp4_scales(block[:, :1].contiguous())
    return {"codes": fields(block[:, 1:], 4, 16), "scales": scales}


def _q2_k(block: Tensor) -> Parts:
    return {
        "codes": fields(block[:, 16:80], 2, 32),
        **_scaled("scales", block[:, :16] & 15, half_at(block, 80)),
        **_scaled("offsets", block[:, :16] >> 4, -half_at(block, 82)),
    }


def _q3_k(block: Tensor) -> Parts:
    scales = fields(block[:, 96:104], 4, 8) | fields(block[:, 104:108], 2, 4) << 4
    codes = fields(block[:, 32:96], 2, 32) | fields(block[:, :32], 1, 32) << 2
    return {"codes": codes, **_scaled("scales", scales.short() - 32, half_at(block, 108))}


def _q4_k(block: Tensor) -> Parts:
    """The last four scales and offsets keep their top two bits above those of the first four."""
    scales, offsets, rest = block[:, 4:16].chunk(3, 1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1)
    offsets = torch.cat([offsets & 63, rest >> 4 | offsets >> 6 << 4], 1)
    return {
        "codes": fields(block[:, -128:], 4, 32),
        **_scaled("scales", scales, half_at(block, 0)),
        **_scaled("offsets", offsets, -half_at(block, 2)),
    }


def _q5_k(block: Tensor) -> Parts:
    parts = _q4_k(block)
    parts["codes"] |= fields(block[:, 16:48], 1, 32) << 4
    return parts


def _q6_k(block: Tensor) -> Parts:
    codes = fields(block[:, :128], 4, 64) | fields(block[:, 128:192], 2, 32) << 4
    scales = block[:, 192:208].view(torch.int8)
    return {"codes": codes, **_scaled("scales", scales, half_at(block, 208))}


def _iq4_xs(block: Tensor) -> Parts:
    scales = fields(block[:, 4:8], 4) | fields(block[:, 2:4], 2) << 4
    codes = fields(block[:, 8:], 4, 16)
    return {"codes": codes, **_scaled("scales", scales.short() - 32, half_at(block, 0))}


class BlockType(NamedTuple):
    length: int  # weights
    nbytes: int
    bits: int
    group_size: int
    decoding: int
    read: Callable[[Tensor], Parts]


TYPES = {
    "Q4_0": BlockType(32, 18, 4, 32, AFFINE, _nibbles),
    "Q4_1": BlockType(32, 20, 4, 32, OFFSETS, _with_offsets(_nibbles)),
    "Q5_0": BlockType(32, 22, 5, 32, AFFINE, _q5_0),
    "Q5_1": BlockType(32, 24, 5, 32, OFFSETS, _with_offsets(_q5_0)),
    "Q8_0": BlockType(32, 34, 8, 32, AFFINE, _q8_0),
    "Q2_K": BlockType(SUPER_BLOCK, 84, 2, 16, OFFSETS, _q2_k),
    "Q3_K": BlockType(SUPER_BLOCK, 110, 3, 16, AFFINE, _q3_k),
    "Q4_K": BlockType(SUPER_BLOCK, 144, 4, 32, OFFSETS, _q4_k),
    "Q5_K": BlockType(SUPER_BLOCK, 176, 5, 32, OFFSETS, _q5_k),
    "Q6_K": BlockType(SUPER_BLOCK, 210, 6, 16, AFFINE, _q6_k),
    "IQ4_NL": BlockType(32, 18, 4, 32, WIDE_LEVELS, _nibbles),
    "IQ4_XS": BlockType(SUPER_BLOCK, 136, 4, 32, WIDE_LEVELS, _iq4_xs),
    "MXFP4": BlockType(32, 17, 4, 32, MXFP4, _mxfp4),
}


def from_blocks(kind: str, data: Tensor) -> Weight:
    """``data`` is uint8 [N, bytes of a row], on any device. Scales may be negative or zero."""
    length, nbytes, bits, group_size, decoding, read = TYPES[kind]
    blocks = data.reshape(-1, nbytes)
    parts: dict[str, Any] = {n: part.reshape(len(data), -1) for n, part in read(blocks).items()}
    if decoding == AFFINE:
        parts["zeros"] = torch.full_like(parts["scales"], 1 << bits - 1, dtype=torch.int16)
        parts["implies_zeros"] = True
    elif decoding == WIDE_LEVELS:
        parts["codebook"] = torch.tensor(_IQ4_LEVELS, dtype=torch.int16, device=data.device)
    elif decoding == MXFP4:
        parts["codebook"] = floats.float_codebook(bits, data.device)
    return Weight(bits, group_size, data.shape[1] // nbytes * length, **parts)
