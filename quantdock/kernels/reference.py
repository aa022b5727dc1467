"""Plain torch on any device: slow, packed, and what every other kernel is tested against."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantdock.kernels.base import DENSE_BITS, Kernel
from quantdock.weight import (
    AFFINE,
    BUTTERFLY,
    GRIDS,
    OFFSETS,
    SMALL_BLOCKS,
    Layout,
    Weight,
    exl3,
    gather_inputs,
    grids,
)
from quantdock.weight.packing import pack_bits, unpack_bits
from quantdock.weight.rotation import TAPS, hadamard

_DECODED_AT_ONCE = 1 << 22  # weights; bounds the float32 scratch


def pack_transform(weight: Weight) -> list[Tensor]:
    """The gather, the rotation's float32 factors and its first taps; empty where absent."""
    absent = weight.codes.new_empty(0, dtype=torch.int32)
    factors, first = absent.float(), absent
    if weight.rotation is not None and weight.rotation.kind == "butterfly":
        factors = weight.rotation.multipliers()
    elif weight.rotation is not None:
        first, factors = weight.rotation.taps()
    return [absent if weight.gather is None else weight.gather, factors, first]


def apply_transform(x: Tensor, transform: Sequence[Tensor], layout: Layout) -> Tensor:
    """Apply what ``pack_transform`` made. A rotation gives float32."""
    gather, factors, first = transform
    if layout.has_gather:
        x = gather_inputs(x, gather)
    if layout.rotation == BUTTERFLY:
        groups = (x * factors).unflatten(-1, (-1, layout.group_size))
        return (groups @ hadamard(layout.group_size, x.device)).flatten(-2)
    if layout.rotation == SMALL_BLOCKS:
        return (x[..., first[:, None] + torch.arange(TAPS, device=x.device)] * factors).sum(-1)
    return x


def to_input_basis(rows: Tensor, transform: Sequence[Tensor], layout: Layout) -> Tensor:
    """The transpose of ``apply_transform``: from decoded rows to rows of the dense weight."""
    gather, factors, first = transform
    if layout.rotation == BUTTERFLY:
        groups = rows.unflatten(-1, (-1, layout.group_size))
        rows = (groups @ hadamard(layout.group_size, rows.device)).flatten(-2) * factors
    if layout.rotation == SMALL_BLOCKS:
        taps = (first[:, None] + torch.arange(TAPS, device=rows.device)).flatten()
        rows = torch.zeros_like(rows).index_add_(-1, taps, (rows[..., None] * factors).flatten(-2))
    if layout.has_gather:
        rows = rows[..., gather.argsort()[layout.columns - layout.in_features :]]
    return rows


def _factored(values: Tensor, above: Tensor | None) -> Tensor:
    """Where there are super-blocks, rows of bytes: an int8 for each group, then their float16."""
    if above is None:
        return values
    multiples = values.unflatten(1, (above.shape[1], -1)) / above[..., None]
    integers = multiples.nan_to_num(0).round().flatten(1).to(torch.int8)
    factored = torch.cat([integers, above.half().contiguous().view(torch.int8)], 1)
    return factored if torch.equal(_multiplied(factored, values.shape[1]), values) else values


def _above(factored: Tensor, groups: int) -> Tensor:
    above = factored[:, groups:].flatten().clone().view(torch.float16)
    return above.view(len(factored), (factored.shape[1] - groups) // 2)


def _multiplied(factored: Tensor, groups: int) -> Tensor:
    if factored.is_floating_point():
        return factored
    above = _above(factored, groups).float()[..., None]
    return (factored[:, :groups].unflatten(1, (above.shape[1], -1)) * above).flatten(1)


class ReferenceKernel(Kernel):
    name = "reference"
    decodes_trellis = True
    unpacks_blocks = True

    def refusal(self, layout: Layout, device: torch.device, dtype: torch.dtype) -> str | None:
        return None

    def pack(self, weight: Weight, dtype: torch.dtype) -> list[Tensor]:
        if isinstance(weight, exl3.Exl3Weight):
            return [weight.codes, weight.scales, weight.picks, *pack_transform(weight)]
        if isinstance(weight, grids.GridWeight):
            assert weight.codebook is not None
            return [weight.codes, weight.scales[:, :0], weight.codebook, *pack_transform(weight)]
        if weight.zeros is not None:
            levels = weight.zeros.to(torch.uint8 if weight.bits < 8 else torch.int16)
            if weight.super_scales is not None and weight.is_symmetric:
                levels = levels[:, :1].clone()
        elif weight.offsets is not None:
            levels = _factored(weight.offsets, weight.super_offsets)
        else:
            assert weight.codebook is not None
            levels = weight.codebook
        return [
            pack_bits(weight.codes, weight.bits),
            _factored(weight.scales, weight.super_scales),
            levels,
            *pack_transform(weight),
        ]

    def pack_dense(self, matrix: Tensor) -> list[Tensor]:
        return [matrix]

    def unpack(
        self, packed: Sequence[Tensor], layout: Layout
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        words, scales, levels = packed[:3]
        if layout.is_exl3:
            return words, scales, None
        if layout.decoding in GRIDS:
            return words, grids.block_scales(words, layout.decoding), None
        codes = unpack_bits(words, layout.bits)[:, : layout.columns]
        zeros = levels.short().expand(-1, layout.groups) if layout.decoding == AFFINE else None
        return codes, _multiplied(scales, layout.groups), zeros

    def unpack_blocks(self, packed: Sequence[Tensor], layout: Layout) -> dict[str, Tensor]:
        parts, names = {}, ("scales", "offsets")[: 1 + (layout.decoding == OFFSETS)]
        for name, held in zip(names, packed[1:], strict=False):
            parts[name] = _multiplied(held, layout.groups)
            if not held.is_floating_point():
                parts[f"super_{name}"] = _above(held, layout.groups)
        return parts

    def decode_rows(self, packed: Sequence[Tensor], layout: Layout, rows: Tensor | slice) -> Tensor:
        """Float32 [rows, K], in the basis of the transformed input."""
        words, scales, levels = packed[:3]
        if layout.decoding in GRIDS:
            return grids.decode_blocks(words[rows], levels, layout.decoding)
        levels = levels if layout.has_codebook else levels[rows]
        return Weight(
            layout.bits,
            layout.group_size,
            layout.columns,
            *self.unpack((words[rows], scales[rows], levels), layout),
            codebook=levels if layout.has_codebook else None,
            offsets=_multiplied(levels, layout.groups) if layout.decoding == OFFSETS else None,
        ).decode()

    def multiply(
        self, x: Tensor, packed: Sequence[Tensor], layout: Layout, bias: Tensor | None
    ) -> Tensor:
        if layout.bits == DENSE_BITS:
            return torch.nn.functional.linear(x, packed[0], bias)
        inputs = apply_transform(x.float(), packed[3:], layout)
        matmul = _exl3_matmul if layout.is_exl3 else self._matmul
        result = matmul(inputs, packed, layout)
        return (result if bias is None else result + bias).to(x.dtype)

    def _matmul(self, inputs: Tensor, packed: Sequence[Tensor], layout: Layout) -> Tensor:
        result = inputs.new_empty(len(inputs), layout.out_features)
        step = max(1, _DECODED_AT_ONCE // layout.columns)
        for start in range(0, layout.out_features, step):
            rows = slice(start, start + step)
            result[:, rows] = inputs @ self.decode_rows(packed, layout, rows).T
        return result


def _exl3_matmul(inputs: Tensor, packed: Sequence[Tensor], layout: Layout) -> Tensor:
    streams, scales, picks = packed[:3]
    runs = exl3.runs_of_tiles(streams)
    rows = torch.cat([inputs @ exl3.decode_tiles(run, layout.decoding).T for run in runs], 1)
    return exl3.to_outputs(rows, picks, scales)


KERNEL = ReferenceKernel()
