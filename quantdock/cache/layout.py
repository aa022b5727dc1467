"""The room that rows and their copies take. It does not import torch."""

from typing import NamedTuple

from quantdock.cache import RECENT_TOKENS
from quantdock.errors import QuantdockError

WIDTHS = 64, 128, 256
_TOKENS_FOR_A_COPY = 40  # keeps rows and copies together under half a bit more than the codes


class RowLayout(NamedTuple):
    bits: int
    width: int  # codes for a key, or for a value

    @classmethod
    def of(cls, bits: int, head_size: int) -> "RowLayout":
        if head_size % 8 or head_size > WIDTHS[-1]:
            raise QuantdockError(
                f"a RotorQuant KV cache takes head sizes up to {WIDTHS[-1]} that 8 divides, and "
                f"this model has {head_size}: "
                "leave --kv-cache-dtype out, or name those layers in --kv-cache-dtype-skip-layers"
            )
        return cls(bits, min(width for width in WIDTHS if width >= head_size))

    @property
    def row_bytes(self) -> int:
        return self.width * self.bits // 4 + 8

    @property
    def copy_bytes(self) -> int:
        """A copy is a row of 8 bits, and then the last 8 bytes of the row that it copies."""
        return 2 * self.width + 16


def copies_for(
    requests: int, step_tokens: int, memory: int, row_bytes: int, copy_bytes: int
) -> int:
    """Enough to outlast ``RECENT_TOKENS`` steps, in which prompts arrive too, if there is room."""
    wanted = 2 * RECENT_TOKENS * (requests * step_tokens + RECENT_TOKENS)
    return max(1, min(wanted, memory // (_TOKENS_FOR_A_COPY * row_bytes + copy_bytes)))
