"""A weight's scales and offsets in the fewest bytes that change no number, and back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.kernels.cpu.fields import FLOAT_TYPES
from quantdock.weight import MXFP4, Weight
from quantdock.weight.floats import mxfp4_scale_bytes, mxfp4_scales

POWERS_OF_TWO, MULTIPLES, NIBBLE_MULTIPLES = range(3, 6)  # after FLOAT_TYPES, as in layer.h
_LONGEST_SUPER_BLOCK = 256  # groups


class HeldScales(NamedTuple):
    """Group g lies in the super-block ``(g + super_start) >> super_shift``."""

    type: int
    numbers: Tensor  # [N, G, terms]: the scale, then any offset that has no nibble beside it
    supers: Tensor  # float16 [N, super-blocks, terms]
    super_start: int = 0
    super_shift: int = 0

    @classmethod
    def of_floats(cls, numbers: Tensor) -> "HeldScales":
        numbers = numbers if numbers.dtype in FLOAT_TYPES else numbers.float()
        return cls(FLOAT_TYPES[numbers.dtype], numbers, numbers.new_empty(len(numbers), 0, 1))

    @classmethod
    def of(cls, weight: Weight) -> "HeldScales":
        terms = [weight.scales] if weight.offsets is None else [weight.scales, weight.offsets]
        smaller = plain = cls.of_floats(torch.stack(terms, 2))
        supers = [each for each in (weight.super_scales, weight.super_offsets) if each is not None]
        if weight.decoding == MXFP4:
            smaller = plain._replace(type=POWERS_OF_TWO, numbers=mxfp4_scale_bytes(plain.numbers))
        elif len(supers) == len(terms):
            smaller = _as_multiples(plain.numbers, torch.stack(supers, 2).half())
        return (
            smaller if smaller is plain or torch.equal(smaller.values(), plain.numbers) else plain
        )

    def values(self) -> Tensor:
        """Floats [N, G, terms]."""
        numbers = self.numbers
        if self.type == POWERS_OF_TWO:
            return mxfp4_scales(numbers)
        if self.type == MULTIPLES:
            return (numbers.float() - 128).mul_(self.above())
        if self.type == NIBBLE_MULTIPLES:
            return torch.cat([numbers & 15, numbers >> 4], 2).float().mul_(self.above())
        return numbers

    def as_fields(self) -> dict[str, Tensor]:
        """Those of a ``Weight``, whose super-blocks are all of one length."""
        parts = dict(zip(("scales", "offsets"), self.values().unbind(2), strict=False))
        if self.type >= MULTIPLES:
            piece = math.gcd(1 << self.super_shift, self.super_start, self.numbers.shape[1])
            supers = self.above()[:, ::piece].unbind(2)
            parts |= {f"super_{name}": each for name, each in zip(parts, supers, strict=True)}
        return {name: part.contiguous() for name, part in parts.items()}

    def above(self) -> Tensor:
        """``supers`` for each group."""
        spread = self.supers.repeat_interleave(1 << self.super_shift, 1)
        return spread[:, self.super_start :][:, : self.numbers.shape[1]]


def _as_multiples(numbers: Tensor, supers: Tensor) -> HeldScales:
    """A shard that cuts a super-block has them in short pieces, which are joined again here."""
    groups = numbers.shape[1]
    piece = groups // supers.shape[1]
    changes = (supers[:, 1:] != supers[:, :-1]).any(0).any(1)
    starts = (changes.nonzero()[:, 0] + 1) * piece
    length = math.gcd(_LONGEST_SUPER_BLOCK, *starts.diff().tolist())
    start = -int(starts[0]) % length if len(starts) else 0
    firsts = torch.arange(-start, groups, length, device=supers.device).clamp_(min=0)
    held = HeldScales(
        MULTIPLES, numbers, supers[:, firsts // piece], start, length.bit_length() - 1
    )
    multiples = (numbers.float() / held.above()).nan_to_num_(0).round_().clamp_(-128, 127)
    if numbers.shape[2] == 2 and 0 <= multiples.min() <= multiples.max() < 16:
        nibbles = multiples.to(torch.uint8)
        return held._replace(
            type=NIBBLE_MULTIPLES, numbers=nibbles[..., :1] | nibbles[..., 1:] << 4
        )
    return held._replace(numbers=multiples.add_(128).to(torch.uint8))
