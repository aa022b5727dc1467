"""Scales and offsets that are small integers times a float16, as group.cuh reads them.

Each tile repeats its rows' float16, so a super-block must be made of whole tiles.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantdock.kernels.cuda.linear.tiles import TILE_COLUMNS, TILE_ROWS, Encoding, tile_counts
from quantdock.weight import Layout, Weight

_NAMES = "scales", "offsets"
_WIDEST_GROUP = 32  # wider ones gain little, and would not fill a load


def pack(weight: Weight) -> tuple[Tensor, int] | None:
    """uint8 [tile rows, tile columns, group_bytes] and the factors' width, if they factor so."""
    rows, units = tile_counts(weight.layout)
    is_tiled = weight.columns % TILE_COLUMNS == 0 and _WIDEST_GROUP % weight.group_size == 0
    if not (is_tiled and (found := weight.factors())) or units % found[1].shape[1]:
        return None
    factors, above = found
    factors = factors.short().unflatten(1, (units, -1))  # [N, tile columns, groups, fields]
    above = above.repeat_interleave(units // above.shape[1], 1)
    # Only two-bit codes are so small that a byte for each factor would matter.
    bits = 4 if weight.bits == 2 and above.shape[2] == 2 and factors.equal(factors % 16) else 8

    def by_pair_of_rows(parts: Tensor) -> Tensor:
        parts = pad(parts.flatten(2), (0, 0, 0, 0, 0, -len(parts) % TILE_ROWS))
        return parts.view(rows, 2, 8, units, -1).permute(0, 3, 2, 4, 1).flatten(2).contiguous()

    stored = by_pair_of_rows((factors + 128 * (bits == 8)).byte())
    if bits == 4:
        stored = stored[..., 0::2] | stored[..., 1::2] << 4
    return torch.cat([stored, by_pair_of_rows(above).view(torch.uint8)], 2), bits


def unpack(groups: Tensor, layout: Layout, encoding: Encoding) -> dict[str, Tensor]:
    """The fields of a ``Weight``, with a super-block for each tile."""
    (rows, units, _), count = groups.shape, encoding.fields
    stored, above = groups.tensor_split([-2 * TILE_ROWS * count], 2)
    if encoding.factor_bits == 4:
        factors = torch.stack([stored & 15, stored >> 4], 3).float()
    else:
        factors = stored.float() - 128

    def by_row(parts: Tensor) -> Tensor:
        parts = parts.reshape(rows, units, 8, -1, count, 2).permute(4, 0, 5, 2, 1, 3)
        return parts.flatten(1, 3)[:, : layout.out_features]

    supers = by_row(above.contiguous().view(torch.float16))
    values = dict(zip(_NAMES, (by_row(factors) * supers).flatten(2), strict=False))
    return values | {f"super_{name}": supers[i].flatten(1) for i, name in enumerate(values)}
