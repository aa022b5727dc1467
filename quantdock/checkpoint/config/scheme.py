"""How one layer is quantized, as far as a config says."""

from typing import NamedTuple

from quantdock.weight.floats import MXFP4_GROUP

WHOLE = -1  # as a group size, all inputs; as a number of rows, all outputs
UNSTATED = 0  # as bits or a group size: left to the tensors


class Scheme(NamedTuple):
    bits: int
    group_size: int = WHOLE
    is_float: bool = False
    rows: int = 1  # outputs that share a scale
    has_zeros: bool = False
    act_order: bool = False
    codebook: str = ""  # in a format that has several

    @property
    def has_exponents(self) -> bool:
        """Whether its scales are powers of two, stored as a byte each: MXFP4 and MXFP8."""
        return self.is_float and (self.rows, self.group_size) == (1, MXFP4_GROUP)

    def __str__(self) -> str:
        kind = f"FP{self.bits}" if self.is_float else f"{self.bits}-bit integers"
        if UNSTATED in (self.bits, self.group_size):
            return "integers"
        if self.group_size == WHOLE:
            return f"{kind} by {'tensor' if self.rows == WHOLE else 'channel'}"
        if self.rows == 1:
            return f"{kind} in groups of {self.group_size}"
        return f"{kind} in blocks of {self.rows} x {self.group_size}"


USUAL_FP8_BLOCK = 128, 128
FP8_BY_CHANNEL = Scheme(8, is_float=True)
FP8_BY_TENSOR = Scheme(8, is_float=True, rows=WHOLE)


def fp8_by_block(rows: int, columns: int) -> Scheme:
    return Scheme(8, columns, is_float=True, rows=rows)


def usual_fp8(block: tuple[int, int] | None = None) -> list[Scheme]:
    return [fp8_by_block(*block or USUAL_FP8_BLOCK), FP8_BY_CHANNEL, FP8_BY_TENSOR]
