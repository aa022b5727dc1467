"""The one in-memory weight that every format is read into and every kernel is packed from.

Shapes throughout the project: M tokens, N outputs, K columns of codes, G groups. Matrices are
[N, K], like ``nn.Linear.weight``. A layer computes::

    y = rotation(gather(x)) @ decode(codes).T

Codes take a byte each here, so a ``Weight`` lives only between a file and a kernel.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.weight.rotation import Rotation
from quantdock.weight.trellis import decode_streams

NO_ROTATION, BUTTERFLY, SMALL_BLOCKS = range(3)
# How codes decode. See ``Weight``.
AFFINE, INTEGER_LEVELS, FP8, NVFP4, MXFP4 = range(5)
EXL3_3INST, EXL3_MCG, EXL3_MUL1 = range(5, 8)  # see ``exl3``
TRELLIS = 8  # RotorQuant's; see ``trellis``
OFFSETS = 9
EXL3_AND_A_HALF = 10  # EXL3_MUL1, where every second weight takes one more than ``bits``
EXL3_HASHES = EXL3_3INST, EXL3_MCG, EXL3_MUL1, EXL3_AND_A_HALF
RINGS = 11  # EXL3's embeddings
WIDE_LEVELS = 12  # GGUF's IQ4
GRIDS = range(13, 20)  # GGUF's IQ1 to IQ3; see ``grids``
RING_WINDOWS = 1 << 16
FLOAT_NAMES = {FP8: "FP8", NVFP4: "NVFP4", MXFP4: "MXFP4"}

# Gaussian Lloyd-Max levels moved to odd integers, which int8, fp16 and bf16 all hold exactly.
_POSITIVE_LEVELS = {2: (5, 17), 3: (3, 9, 17, 27), 4: (3, 9, 15, 21, 29, 37, 47, 63)}
MAX_LEVEL = 63


def held_bits(bits: int) -> int:
    """The narrowest width that the fast kernels have, of those that hold ``bits``."""
    return min(width for width in (2, 3, 4, 5, 6, 8) if width >= bits)


def gaussian_codebook(bits: int) -> Tensor:
    positive = _POSITIVE_LEVELS[bits]
    levels = [-level for level in reversed(positive)] + list(positive)
    return torch.tensor(levels, dtype=torch.int8, device="cpu")


def check_levels(codebook: Tensor) -> None:
    """The fast kernels rely on this of an int8 codebook, and no layout shows it."""
    levels = codebook.tolist()
    is_narrow = all(level % 2 and abs(level) <= MAX_LEVEL for level in levels)
    if not is_narrow or levels != sorted({-level for level in levels}):
        raise QuantdockError(
            f"codebook {levels} is not ascending, symmetric, odd and within {MAX_LEVEL}"
        )


class Layout(NamedTuple):
    """A weight without its numbers. All integers, so that it can pass through an operator."""

    bits: int
    group_size: int
    out_features: int
    in_features: int
    columns: int  # K: more than in_features where a gather pads
    decoding: int  # one of those above
    has_gather: int
    rotation: int  # NO_ROTATION, BUTTERFLY or SMALL_BLOCKS

    @property
    def groups(self) -> int:
        return -(-self.columns // self.group_size)

    @property
    def width(self) -> float:
        """Bits that a weight's code takes."""
        return self.bits + 0.5 if self.decoding == EXL3_AND_A_HALF else self.bits

    @property
    def has_codebook(self) -> int:
        return int(self.decoding not in (AFFINE, OFFSETS))

    @property
    def has_floats(self) -> bool:
        return self.decoding in FLOAT_NAMES

    @property
    def is_exl3(self) -> bool:
        return self.decoding in EXL3_HASHES

    @property
    def has_trellis(self) -> bool:
        """Of either kind. Such a weight has one scale for each output, whatever its groups."""
        return self.decoding == TRELLIS or self.is_exl3


def gather_inputs(x: Tensor, gather: Tensor) -> Tensor:
    """Index the last axis, where -1 stands for a zero."""
    return torch.nn.functional.pad(x, (0, 1))[..., gather]


def _ring_windows(codes: Tensor, bits: int) -> Tensor:
    """Each code with those before it on the circle of the last axis above it."""
    windows, count = codes.int(), 1
    while 1 << count * bits < RING_WINDOWS:
        windows |= windows.roll(count, -1).bitwise_left_shift_(count * bits)
        count *= 2
    return windows.bitwise_and_(RING_WINDOWS - 1)


@dataclass(frozen=True, eq=False)
class Weight:
    """A code decodes, with its group's numbers, in one of three ways::

        (code - zero) * scale      codebook[code] * scale      code * scale + offset

    A codebook of int8 is ascending, symmetric, odd and within MAX_LEVEL. One of int16 has any 16
    levels that fit in an int8. One of float32 is ``floats.float_codebook``.

    Four-bit floats have scales that a kernel can hold in a byte each: NVFP4's are E4M3 numbers over
    ``divisors``, and MXFP4's are powers of two. A codebook with two rows makes the codes a trellis:
    then ``scales`` is [N, 1], and groups are only the rotation's. One with a level for each of the
    RING_WINDOWS makes each group a ring.

    ``divisors``, ``super_scales`` and ``super_offsets`` change no number. They say how ``scales``
    and ``offsets`` factor, so that a kernel can hold those in a byte each.
    """

    bits: int
    group_size: int  # at most K; the last group may be short
    in_features: int
    codes: Tensor  # uint8 [N, K]
    scales: Tensor  # [N, G]; float16 unless the file's values need bfloat16 or float32
    zeros: Tensor | None = None  # int16 [N, G]: true zero points, 0 to 2**bits inclusive
    codebook: Tensor | None = None  # [2**bits], or as above
    gather: Tensor | None = None  # int32 [K]: the input that each column reads; -1 reads zero
    rotation: Rotation | None = None  # shares group_size
    divisors: Tensor | None = None  # float32 [N], for NVFP4; ``scales`` are divided already
    offsets: Tensor | None = None  # [N, G], as ``scales``
    # float16 [N, S], where S divides G: each scale or offset is an int8 times the one above it.
    super_scales: Tensor | None = None
    super_offsets: Tensor | None = None
    rounds_inputs: bool = False  # its file asks for activations of 8 bits or fewer
    implies_zeros: bool = False  # its format can hold no other zero point than the middle code

    def __post_init__(self) -> None:
        if sum(part is not None for part in (self.zeros, self.codebook, self.offsets)) > 1:
            raise ValueError("a weight has only one of zero points, a codebook and offsets")

    @property
    def out_features(self) -> int:
        return self.codes.shape[0]

    @property
    def columns(self) -> int:
        return self.codes.shape[1]

    @property
    def decoding(self) -> int:
        if self.codebook is None:
            return AFFINE if self.offsets is None else OFFSETS
        if self.codebook.dtype == torch.int16:
            return WIDE_LEVELS
        if not self.codebook.is_floating_point():
            return TRELLIS if self.codebook.ndim == 2 else INTEGER_LEVELS
        if len(self.codebook) == RING_WINDOWS:
            return RINGS
        if self.bits == 8:
            return FP8
        return MXFP4 if self.divisors is None else NVFP4

    @property
    def needs_no_zeros(self) -> bool:
        """By its format and not by its values, or reloaded weights might be packed another way."""
        return self.implies_zeros and self.is_symmetric

    @property
    def is_symmetric(self) -> bool:
        return self.zeros is not None and bool((self.zeros == 1 << (self.bits - 1)).all())

    @property
    def layout(self) -> Layout:
        rotation = NO_ROTATION
        if self.rotation is not None:
            rotation = BUTTERFLY if self.rotation.kind == "butterfly" else SMALL_BLOCKS
        return Layout(
            self.bits,
            self.group_size,
            self.out_features,
            self.in_features,
            self.columns,
            self.decoding,
            int(self.gather is not None),
            rotation,
        )

    def factors(self) -> tuple[Tensor, Tensor] | None:
        """int8 [N, G, terms] and float16 [N, S, terms], if their products are exactly the terms.

        The terms are the scale, and then any offset.
        """
        terms = [each for each in (self.scales, self.offsets) if each is not None]
        supers = [each for each in (self.super_scales, self.super_offsets) if each is not None]
        if len(supers) != len(terms):
            return None
        above = torch.stack(supers, 2).half()[:, :, None]
        values = torch.stack(terms, 2).float().unflatten(1, (above.shape[1], -1))
        integers = (values / above).nan_to_num_(0).round_().clamp_(-128, 127)
        is_exact = torch.equal(integers * above, values)
        return (integers.flatten(1, 2).to(torch.int8), above[:, :, 0]) if is_exact else None

    def widened(self, bits: int) -> Self:
        """The same numbers in wider codes, and still symmetric if they were."""
        if bits == self.bits or self.zeros is None:
            return self
        shift = (1 << (bits - 1)) - (1 << (self.bits - 1))
        return replace(self, bits=bits, codes=self.codes + shift, zeros=self.zeros + shift)

    def decode(self) -> Tensor:
        """The float32 [N, K] matrix that multiplies the transformed input."""
        codes = self.codes
        if self.codebook is not None and self.decoding == TRELLIS:
            return decode_streams(codes, self.codebook, self.bits).mul_(self.scales)
        if short := -self.columns % self.group_size:
            codes = torch.nn.functional.pad(codes, (0, short))
        codes = codes.unflatten(1, (-1, self.group_size))
        if self.decoding == RINGS:
            codes = _ring_windows(codes, self.bits)
        levels = codes.float() if self.codebook is None else self.codebook.float()[codes.int()]
        if self.decoding == AFFINE:
            assert self.zeros is not None
            levels.sub_(self.zeros[..., None])
        levels.mul_(self.scales[..., None])
        if self.offsets is not None:
            levels.add_(self.offsets[..., None])
        return levels.flatten(1)[:, : self.columns]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The equivalent dense [N, in_features] weight, rounded once."""
        dense = self.decode()
        if self.rotation is not None:
            dense = self.rotation.to_input_basis(dense)
        if self.gather is not None:
            dense = dense[:, self.column_of_input()]
        return dense.to(dtype).contiguous()

    def column_of_input(self) -> Tensor:
        """The inverse of ``gather``, int64 [in_features]."""
        if self.gather is None:
            return torch.arange(self.in_features, device=self.codes.device)
        return self.gather.argsort()[self.columns - self.in_features :]

    def to(self, device: torch.device | str) -> Self:
        parts = {name: part for name, part in vars(self).items() if hasattr(part, "to")}
        return replace(self, **{name: part.to(device) for name, part in parts.items()})
