"""EXL3's trellis codes: a window slides along a stream of bits, and its hash is a value.

Each tile of 16 x 16 weights is one circular stream, so a weight has no code of its own. Inputs and
outputs are both mixed by Hadamard transforms of 128. docs/formats.md specifies the layout.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor

from quantdock.weight import EXL3_3INST, EXL3_AND_A_HALF, EXL3_MCG, EXL3_MUL1, Weight
from quantdock.weight.rotation import Rotation, hadamard

TILE = 16
MIXED = 128  # inputs, or outputs, that one Hadamard transform mixes
RING = 256  # features of an embedding that one transform mixes, and one stream holds
MULTIPLIERS = {EXL3_3INST: 89226354, EXL3_MCG: 0xCBAC1FED, EXL3_MUL1: 0x83DCD12D}
_WINDOW_BITS = 16
_DECODED_AT_ONCE = 1 << 21  # weights; each takes some 30 bytes of scratch


@cache
def _values_of_windows(decoding: int, device: torch.device) -> Tensor:
    decoding = EXL3_MUL1 if decoding == EXL3_AND_A_HALF else decoding
    hashed = torch.arange(1 << _WINDOW_BITS, device=device) * MULTIPLIERS[decoding]
    if decoding == EXL3_MUL1:
        byte_sum = torch.stack([hashed >> shift & 255 for shift in (0, 8, 16, 24)]).sum(0)
        return (byte_sum + 1024).float() * 0.00676727294921875 - 10.3828125
    if decoding == EXL3_3INST:
        hashed += 64248484
    halves = ((hashed & 0x8FFF8FFF) ^ 0x3B603B60).int().view(torch.float16)
    return halves.view(-1, 2).float().sum(1)


def decode_tiles(streams: Tensor, decoding: int) -> Tensor:
    """From int32 [rows / 16, K / 16, 8 * width] to float32 [rows, K], before any transform."""
    axis = torch.arange(TILE, device=streams.device)
    row, column = axis[:, None], axis  # a stream runs in the order of a tensor core's fragments
    place = row % 8 * 32 + column % 8 // 2 * 8 + row // 8 * 4 + column // 8 * 2 + column % 2
    end = (place + 1) * streams.shape[2] // 8
    words = streams.long()
    pairs = words.roll(1, 2) << 32 | words & 0xFFFFFFFF
    windows = pairs[..., (end - 1) // 32] >> (-end % 32) & (1 << _WINDOW_BITS) - 1
    values = _values_of_windows(decoding, streams.device)[windows]
    return values.transpose(1, 2).flatten(2).flatten(0, 1)


def runs_of_tiles(streams: Tensor) -> tuple[Tensor, ...]:
    """Few enough rows at a time to decode."""
    return streams.split(max(1, _DECODED_AT_ONCE // (streams.shape[1] * TILE * TILE)))


def to_outputs(rows: Tensor, picks: Tensor, scales: Tensor) -> Tensor:
    """Mix, pick and scale along the last axis."""
    mixed = rows.unflatten(-1, (-1, MIXED)) @ hadamard(MIXED, rows.device)
    return mixed.flatten(-2)[..., picks] * (scales.float() / math.sqrt(MIXED))


def _mixing(input_scales: Tensor, size: int) -> Rotation:
    signs = input_scales.new_ones(len(input_scales) // size, size, dtype=torch.int8)
    return Rotation("butterfly", size, input_scales.float(), signs)


def embedding(codes: Tensor, bits: int, scales: Tensor, signs: Tensor) -> Weight:
    """A row for each token, made of rings. ExLlamaV3 rounds the levels, and so do we."""
    levels = _values_of_windows(EXL3_MUL1, codes.device).half().float()
    rotation = _mixing(signs, RING)
    return Weight(bits, RING, len(signs), codes, scales, codebook=levels, rotation=rotation)


@dataclass(frozen=True, eq=False, kw_only=True)
class Exl3Weight(Weight):
    """``codes`` stay packed, as ``decode_tiles`` takes them, and ``scales`` is float16 [N].

    Output n is row ``picks[n]`` of the mixed rows. That is how a layer is cut between any two
    outputs: each shard keeps the whole blocks of 128 that it reads from.
    """

    hashing: int  # one of EXL3_HASHES
    picks: Tensor  # int32 [N]

    @classmethod
    def of(cls, streams: Tensor, hashing: int, input_scales: Tensor, output_scales: Tensor) -> Self:
        """A half-bit width has only EXL3_MUL1."""
        return cls(
            streams.shape[2] // 8,
            MIXED,
            len(input_scales),
            streams,
            output_scales,
            rotation=_mixing(input_scales, MIXED),
            hashing=EXL3_AND_A_HALF if streams.shape[2] % 8 else hashing,
            picks=torch.arange(len(output_scales), dtype=torch.int32, device=streams.device),
        )

    @property
    def out_features(self) -> int:
        return len(self.picks)

    @property
    def columns(self) -> int:
        return self.codes.shape[1] * TILE

    @property
    def decoding(self) -> int:
        return self.hashing

    def decode(self) -> Tensor:
        rows = torch.cat([decode_tiles(run, self.hashing) for run in runs_of_tiles(self.codes)])
        return to_outputs(rows.T, self.picks, self.scales).T

    def with_outputs(self, outputs: Tensor) -> Self:
        picks = self.picks[outputs]
        blocks, places = (picks // MIXED).unique(return_inverse=True)
        codes = self.codes.unflatten(0, (-1, MIXED // TILE))[blocks].flatten(0, 1)
        picks = (places * MIXED + picks % MIXED).int()
        return replace(self, codes=codes, scales=self.scales[outputs], picks=picks)

    def with_groups(self, first: int, stop: int) -> Self:
        tiles = MIXED // TILE
        return replace(self, codes=self.codes[:, first * tiles : stop * tiles].clone())
