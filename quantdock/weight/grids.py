"""GGUF's IQ1 to IQ3, where an index picks 4 or 8 weights from a table. They stay as stored.

Each reader takes uint8 [blocks, bytes] and the table. It gives every weight's level, and the step
of each group: a weight is its level times its step times its block's float16.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from quantdock.weight import GRIDS, Weight
from quantdock.weight.blocks import SUPER_BLOCK, fields, from_blocks, half_at

Levels = tuple[Tensor, Tensor]


def _words(data: Tensor, size: int) -> Tensor:
    places = 8 * torch.arange(size, device=data.device)
    return (data.unflatten(1, (-1, size)).long() << places).sum(2)


def _split(words: Tensor, bits: int) -> Tensor:
    """The four lowest fields of each."""
    places = bits * torch.arange(4, device=words.device)
    return (words[..., None] >> places & (1 << bits) - 1).flatten(1)


def _with_parity(signs: Tensor) -> Tensor:
    """Seven are stored, and the eighth makes the count even."""
    parity = signs ^ signs >> 4
    parity = parity ^ parity >> 2
    return (signs | ((parity ^ parity >> 1) & 1) << 7).to(torch.uint8)


def _signed(table: Tensor, index: Tensor, signs: Tensor) -> Tensor:
    return table[index.long()].flatten(1) * (1 - 2 * fields(signs, 1).to(torch.int8))


def _shifted(table: Tensor, index: Tensor, is_down: Tensor) -> Tensor:
    """In eighths: IQ1 moves each entry up or down by one."""
    return (8 * table[index.long()] + (1 - 2 * is_down.to(torch.int8))[..., None]).flatten(1)


def _iq1_s(block: Tensor, table: Tensor) -> Levels:
    words = _words(block[:, 34:], 2)
    index, is_down = block[:, 2:34] | _split(words, 3) << 8, (words >> 15).repeat_interleave(4, 1)
    return _shifted(table, index, is_down), (2 * (words >> 12 & 7) + 1) / 8


def _iq1_m(block: Tensor, table: Tensor) -> Levels:
    high, steps = fields(block[:, 32:48], 4).long(), _split(_words(block[:, 48:], 2), 3)
    return _shifted(table, block[:, :32] | (high & 7) << 8, high >> 3), (2 * steps + 1) / 8


def _iq2_xxs(block: Tensor, table: Tensor) -> Levels:
    index, rest = (part.flatten(1) for part in block[:, 2:].unflatten(1, (8, 8)).chunk(2, 2))
    words = _words(rest, 4)
    return _signed(table, index, _with_parity(_split(words, 7))), (2 * (words >> 28) + 1) / 8


def _iq2_xs(block: Tensor, table: Tensor) -> Levels:
    words, steps = _words(block[:, 2:66], 2), fields(block[:, 66:], 4)
    return _signed(table, words & 511, _with_parity(words >> 9)), (2 * steps + 1) / 8


def _iq2_s(block: Tensor, table: Tensor) -> Levels:
    index = block[:, 2:34] | fields(block[:, 66:74], 2).long() << 8
    return _signed(table, index, block[:, 34:66]), (2 * fields(block[:, 74:], 4) + 1) / 8


def _iq3_xxs(block: Tensor, table: Tensor) -> Levels:
    words = _words(block[:, 66:], 4)
    levels = _signed(table, block[:, 2:66], _with_parity(_split(words, 7)))
    return levels, (2 * (words >> 28) + 1) / 4


def _iq3_s(block: Tensor, table: Tensor) -> Levels:
    index = block[:, 2:66] | fields(block[:, 66:74], 1).long() << 8
    return _signed(table, index, block[:, 74:106]), 2.0 * fields(block[:, 106:], 4) + 1


class GridType(NamedTuple):
    name: str
    nbytes: int  # of a block
    read: Callable[[Tensor, Tensor], Levels]

    @property
    def bits(self) -> int:
        return 8 * self.nbytes // SUPER_BLOCK


_TYPES = (
    GridType("IQ1_S", 50, _iq1_s),
    GridType("IQ1_M", 56, _iq1_m),
    GridType("IQ2_XXS", 66, _iq2_xxs),
    GridType("IQ2_XS", 74, _iq2_xs),
    GridType("IQ2_S", 82, _iq2_s),
    GridType("IQ3_XXS", 98, _iq3_xxs),
    GridType("IQ3_S", 110, _iq3_s),
)
TYPES = {each.name: each for each in _TYPES}


def _type_of(decoding: int) -> GridType:
    return _TYPES[decoding - GRIDS.start]


def block_scales(data: Tensor, decoding: int) -> Tensor:
    """float16 [N, blocks], of uint8 [N, bytes of a row]."""
    name, nbytes, _ = _type_of(decoding)
    blocks = data.reshape(-1, nbytes)
    if name == "IQ1_M":  # its float16 lies in the top four bits of the last four words
        nibbles = blocks[:, 49::2] >> 4
        blocks = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    return half_at(blocks, 0).view(len(data), data.shape[1] // nbytes)


def decode_blocks(data: Tensor, table: Tensor, decoding: int) -> Tensor:
    """float32 [N, K]."""
    _, nbytes, read = _type_of(decoding)
    levels, steps = read(data.reshape(-1, nbytes), table)
    scales = block_scales(data, decoding).view(-1, 1) * steps.float()
    values = levels.unflatten(1, (steps.shape[1], -1)) * scales[..., None]
    return values.view(len(data), data.shape[1] // nbytes * SUPER_BLOCK)


@dataclass(frozen=True, eq=False)
class GridWeight(Weight):
    """``codes`` are the blocks' bytes, ``codebook`` the table, and a group is a block."""

    grid: int = GRIDS.start

    @classmethod
    def of(cls, kind: str, data: Tensor) -> Self:
        import gguf  # slow to import

        (tables := getattr(gguf.quants, kind)).init_grid()
        table = torch.from_numpy(tables.grid[0, 0]).to(data.device, torch.int8)
        scales = block_scales(data, grid := GRIDS[list(TYPES).index(kind)])
        inputs = scales.shape[1] * SUPER_BLOCK
        return cls(TYPES[kind].bits, SUPER_BLOCK, inputs, data, scales, codebook=table, grid=grid)

    @property
    def columns(self) -> int:
        return self.scales.shape[1] * SUPER_BLOCK

    @property
    def decoding(self) -> int:
        return self.grid

    def decode(self) -> Tensor:
        assert self.codebook is not None
        return decode_blocks(self.codes, self.codebook, self.grid)

    def with_inputs(self, columns: Tensor) -> Self:
        """Input i is column ``columns[i]``. Every block that holds one of them stays whole."""
        kept, block = (columns // SUPER_BLOCK).unique(return_inverse=True)
        inputs = torch.arange(len(columns), device=columns.device)
        gather = columns.new_full((len(kept) * SUPER_BLOCK,), -1)
        gather[block * SUPER_BLOCK + columns % SUPER_BLOCK] = inputs
        return replace(
            self,
            in_features=len(columns),
            codes=self.codes.unflatten(1, (self.scales.shape[1], -1))[:, kept].flatten(1),
            scales=self.scales[:, kept],
            gather=None if torch.equal(gather, inputs) else gather.int(),
        )


def from_any_blocks(kind: str, data: Tensor) -> Weight:
    return GridWeight.of(kind, data) if kind in TYPES else from_blocks(kind, data)
