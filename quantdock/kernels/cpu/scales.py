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
        if factors := weight.factors():
            return _as_multiples(*factors)
        terms = [weight.scales] if weight.offsets is None else [weight.scales, weight.offsets]
        plain = cls.of_floats(torch.stack(terms, 2))
        if weight.decoding != MXFP4:
            return plain
        powers = plain._replace(type=POWERS_OF_TWO, numbers=mxfp4_scale_bytes(plain.numbers))
        return powers if torch.equal(powers.values(), plain.numbers) else plain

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


def _as_multiples(multiples: Tensor, supers: Tensor) -> HeldScales:
    """A shard that cuts a super-block has them in short pieces, which are joined again here."""
    groups = multiples.shape[1]
    piece = groups // supers.shape[1]
    changes = (supers[:, 1:] != supers[:, :-1]).any(0).any(1)
    starts = (changes.nonzero()[:, 0] + 1) * piece
    length = math.gcd(_LONGEST_SUPER_BLOCK, *starts.diff().tolist())
    start = -int(starts[0]) % length if len(starts) else 0
    firsts = torch.arange(-start, groups, length, device=supers.device).clamp_(min=0)
    joined, stored = supers[:, firsts // piece], multiples.view(torch.uint8)
    if multiples.shape[2] == 2 and stored.max() < 16:
        kind, numbers = NIBBLE_MULTIPLES, stored[..., :1] | stored[..., 1:] << 4
    else:
        kind, numbers = MULTIPLES, stored ^ 128
    return HeldScales(kind, numbers, joined, start, length.bit_length() - 1)
