"""Plain torch on any device: slow, packed, and what every other kernel is tested against."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantdock.kernels.base import DENSE_BITS, Kernel, Unpacked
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


def _factored(weight: Weight) -> list[Tensor]:
    """The scales and any offsets. With super-blocks: an int8 for each group, then their float16."""
    if not (factors := weight.factors()):
        return [each for each in (weight.scales, weight.offsets) if each is not None]
    terms = zip(*(each.unbind(2) for each in factors), strict=True)
    copies = ((each, above.clone(memory_format=torch.contiguous_format)) for each, above in terms)
    return [torch.cat([integers, above.view(torch.int8)], 1) for integers, above in copies]


def _multiplied(name: str, factored: Tensor, groups: int) -> dict[str, Tensor]:
    if factored.is_floating_point():
        return {name: factored}
    above = factored[:, groups:].flatten().clone().view(torch.float16)
    above = above.view(len(factored), (factored.shape[1] - groups) // 2)
    values = factored[:, :groups].unflatten(1, (above.shape[1], -1)) * above.float()[..., None]
    return {name: values.flatten(1), f"super_{name}": above}


class ReferenceKernel(Kernel):
    name = "reference"
    cached_tensors = 3

    def refusal(self, layout: Layout, device: torch.device, dtype: torch.dtype) -> str | None:
        return None

    def pack(self, weight: Weight, dtype: torch.dtype) -> list[Tensor]:
        if isinstance(weight, exl3.Exl3Weight):
            return [weight.codes, weight.scales, weight.picks, *pack_transform(weight)]
        if isinstance(weight, grids.GridWeight):
            assert weight.codebook is not None
            return [weight.codes, weight.scales[:, :0], weight.codebook, *pack_transform(weight)]
        numbers = _factored(weight)
        if weight.zeros is not None:
            zeros = weight.zeros[:, :1].clone() if weight.needs_no_zeros else weight.zeros
            numbers.append(zeros.to(torch.uint8 if weight.bits < 8 else torch.int16))
        elif weight.codebook is not None:
            numbers.append(weight.codebook)
        return [pack_bits(weight.codes, weight.bits), *numbers, *pack_transform(weight)]

    def pack_dense(self, matrix: Tensor) -> list[Tensor]:
        return [matrix]

    def unpack(self, packed: Sequence[Tensor], layout: Layout) -> Unpacked:
        words, scales, levels = packed[:3]
        if layout.is_exl3:
            return {"codes": words, "scales": scales}
        if layout.decoding in GRIDS:
            return {"codes": words, "scales": grids.block_scales(words, layout.decoding)}
        found = {"codes": unpack_bits(words, layout.bits)[:, : layout.columns]}
        found |= _multiplied("scales", scales, layout.groups)
        if layout.decoding == OFFSETS:
            found |= _multiplied("offsets", levels, layout.groups)
        elif layout.decoding == AFFINE:
            found["zeros"] = levels.short().expand(-1, layout.groups)
        return found

    def _decode(self, packed: Sequence[Tensor], layout: Layout, rows: Tensor | slice) -> Tensor:
        """Float32 [rows, K], in the basis of the transformed input."""
        words, scales, levels = packed[:3]
        if layout.decoding in GRIDS:
            return grids.decode_blocks(words[rows], levels, layout.decoding)
        codebook, own = (levels, levels) if layout.has_codebook else (None, levels[rows])
        found = self.unpack((words[rows], scales[rows], own), layout)
        sizes = layout.bits, layout.group_size, layout.columns
        return Weight(*sizes, **found, codebook=codebook).decode()

    def looks_up(self, layout: Layout) -> bool:
        return not layout.is_exl3

    def look_up(
        self, token_ids: Tensor, packed: Sequence[Tensor], layout: Layout, dtype: torch.dtype
    ) -> Tensor:
        return to_input_basis(self._decode(packed, layout, token_ids), packed[3:], layout).to(dtype)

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
            result[:, rows] = inputs @ self._decode(packed, layout, rows).T
        return result


def _exl3_matmul(inputs: Tensor, packed: Sequence[Tensor], layout: Layout) -> Tensor:
    streams, scales, picks = packed[:3]
    runs = exl3.runs_of_tiles(streams)
    rows = torch.cat([inputs @ exl3.decode_tiles(run, layout.decoding).T for run in runs], 1)
    return exl3.to_outputs(rows, picks, scales)


KERNEL = ReferenceKernel()
