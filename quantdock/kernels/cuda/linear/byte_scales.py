"""The scales of four-bit floats as group.cuh reads them: a byte each, and a divisor for each row.

The kernel's codes are 2^-14 of their value in float16, so it takes scales of up to 2^16 that stand
for up to 4. NVFP4's are the bits 7 to 14 of such a float16. MXFP4's are the exponent of a bfloat16,
with the largest of a row at the top. A tile holds them by pair of rows, then group, then row.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantdock.errors import QuantdockError
from quantdock.kernels.cuda.linear.tiles import TILE_ROWS, stored_group, stored_sources, tile_counts
from quantdock.weight import NVFP4, Layout, Weight, floats

_E4M3_SHIFT = 7  # both from its bits to a float16's, and from its range to at most 4
_TOP = 254  # the highest exponent of a finite bfloat16
_EXPONENT_OF_TWO = 128
_LOWEST_TOP = 16  # keeps the divisor of a row of zeros finite


def pack(weight: Weight) -> tuple[Tensor, Tensor]:
    """uint8 [tile rows, tile columns, group_bytes], and float32 [tile rows, 16]."""
    stored, divisors = _from_nvfp4(weight) if weight.decoding == NVFP4 else _from_mxfp4(weight)
    (rows, units), spare = tile_counts(weight.layout), -len(stored) % TILE_ROWS
    stored = pad(stored.byte()[:, stored_sources(weight.layout, stored.device)], (0, 0, 0, spare))
    groups = stored.view(rows, 2, 8, units, -1).permute(0, 3, 2, 4, 1).flatten(2).contiguous()
    return groups, pad(divisors, (0, spare), value=1).view(rows, TILE_ROWS)


def unpack(groups: Tensor, divisors: Tensor, layout: Layout) -> Tensor:
    """Exactly the scales that were packed."""
    rows, units, _ = groups.shape
    stored = groups.view(rows, units, 8, -1, 2).permute(0, 4, 2, 1, 3).reshape(rows * TILE_ROWS, -1)
    starts = torch.arange(0, layout.columns, layout.group_size, device=groups.device)
    stored = stored[: layout.out_features, starts // stored_group(layout)].short()
    divisors = divisors.flatten()[: layout.out_features, None]
    if layout.decoding == NVFP4:
        values = (stored << _E4M3_SHIFT).view(torch.float16).float() / 2**_E4M3_SHIFT
        return values / (divisors * 2**_E4M3_SHIFT)
    tops = _EXPONENT_OF_TWO - (divisors.frexp().exponent - 1)
    return floats.mxfp4_scales((stored - _TOP + tops).byte())


def _from_nvfp4(weight: Weight) -> tuple[Tensor, Tensor]:
    assert weight.divisors is not None
    values = floats.nvfp4_scale_bytes(weight.scales, weight.divisors).view(floats.E4M3).half()
    if not (values >= 0).all():
        raise QuantdockError("NVFP4 scales must not be negative or NaN")
    stored = (values.abs() * 2**_E4M3_SHIFT).view(torch.int16) >> _E4M3_SHIFT
    return stored, weight.divisors / 2**_E4M3_SHIFT


def _from_mxfp4(weight: Weight) -> tuple[Tensor, Tensor]:
    exponents = floats.mxfp4_scale_bytes(weight.scales).int()
    tops = exponents.amax(1).clamp(_LOWEST_TOP, _TOP)
    divisors = ((_EXPONENT_OF_TWO + 127 - tops) << 23).view(torch.float32)
    return exponents - tops[:, None] + _TOP, divisors
