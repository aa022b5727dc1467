"""Embedding tables that stay packed, and decode only the tokens that they are asked for."""

import torch
from torch import Tensor, nn

from quantdock.errors import QuantdockError
from quantdock.kernels import cpu, kernel_named, reference
from quantdock.layers.linear import KernelWeight, QuantLinear
from quantdock.weight import Layout, Weight
from quantdock.weight.packing import pack_bits, unpack_bits

ROW_KERNEL = reference.KERNEL.name  # the fast ones interleave their rows


def look_up_rows(table: KernelWeight, token_ids: Tensor) -> Tensor:
    """``table`` is packed for ROW_KERNEL."""
    packed, layout = table.packed, table.layout
    rows = reference.KERNEL.decode_rows(packed, layout, token_ids.flatten())
    rows = reference.to_input_basis(rows, packed[3:], layout)
    return rows.to(table.dtype).view(*token_ids.shape, layout.in_features)


@torch.library.custom_op("quantdock::look_up_on_cpu", mutates_args=())
def _look_up_on_cpu(token_ids: Tensor, packed: list[Tensor], layout: list[int]) -> Tensor:
    return cpu.EXACT.look_up(token_ids, packed, Layout(*layout))


@_look_up_on_cpu.register_fake
def _(token_ids: Tensor, packed: list[Tensor], layout: list[int]) -> Tensor:
    return token_ids.new_empty(token_ids.shape[0], Layout(*layout).in_features, dtype=torch.float32)


class RowEmbedding(nn.Module):
    """``weight`` has a row for each token.

    A ``head`` that is tied to it is a second packing, unless its kernel can look rows up.
    """

    def __init__(self, weight: Weight, head: QuantLinear | None = None, *, dtype: torch.dtype):
        super().__init__()
        self.dtype, self.num_embeddings, self.head = dtype, weight.out_features, head
        kernel = None if head is None else kernel_named(head.parts[0].kernel)
        is_shared = isinstance(kernel, cpu.CpuKernel) and kernel.looks_up(weight.layout)
        self.rows = None if is_shared else KernelWeight(weight, dtype, ROW_KERNEL)

    def forward(self, token_ids: Tensor) -> Tensor:
        if self.rows is not None:
            return look_up_rows(self.rows, token_ids)
        assert self.head is not None
        (table,) = self.head.parts
        rows: Tensor = _look_up_on_cpu(token_ids.flatten(), table.packed, list(table.layout))
        return rows.to(table.dtype).view(*token_ids.shape, table.layout.in_features)


class QuantEmbedding(nn.Module):
    """``weight`` is as GPTQModel packs a table: its inputs are the vocabulary."""

    words: Tensor  # int32 [vocabulary, packed features]
    groups: Tensor  # int32 [vocabulary]
    scales: Tensor  # [G, features]
    zeros: Tensor  # int16 [G, features]

    def __init__(self, weight: Weight, *, dtype: torch.dtype) -> None:
        super().__init__()
        if weight.zeros is None or weight.rotation is not None:
            raise QuantdockError("a rotated embedding mixes tokens, so it cannot stay packed")
        self.bits, self.dtype = weight.bits, dtype
        self.num_embeddings, self.embedding_dim = weight.in_features, weight.out_features
        columns = weight.column_of_input()
        tensors = {
            "words": pack_bits(weight.codes.T[columns].contiguous(), weight.bits),
            "groups": (columns // weight.group_size).int(),
            "scales": weight.scales.T.contiguous(),
            "zeros": weight.zeros.T.contiguous(),
        }
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, token_ids: Tensor) -> Tensor:
        codes = unpack_bits(self.words[token_ids], self.bits)[..., : self.embedding_dim]
        groups = self.groups[token_ids]
        return ((codes.float() - self.zeros[groups]) * self.scales[groups]).to(self.dtype)
