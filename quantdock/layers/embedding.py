"""Embedding tables that stay packed, and decode only the tokens that they are asked for."""

import torch
from torch import Tensor, nn

from quantdock.errors import QuantdockError
from quantdock.kernels import kernel_named, reference
from quantdock.layers.linear import KernelWeight, QuantLinear
from quantdock.weight import Layout, Weight
from quantdock.weight.packing import pack_bits, unpack_bits

ROW_KERNEL = reference.KERNEL.name  # it looks up the rows of any layout


def serves_as_table(head: QuantLinear) -> bool:
    """Whether the embedding that is tied to ``head`` can read its packing, or needs a second."""
    (part,) = head.parts
    return kernel_named(part.kernel).looks_up(part.layout)


def look_up_rows(table: KernelWeight, token_ids: Tensor) -> Tensor:
    ids, packed, layout = token_ids.flatten().long().contiguous(), table.packed, table.layout
    if table.kernel == ROW_KERNEL:  # in the compiler's sight, so that it fuses the many steps
        rows = reference.KERNEL.look_up(ids, packed, layout, table.dtype)
    else:
        rows = _look_up(ids, packed, table.kernel, list(layout), table.dtype)
    return rows.view(*token_ids.shape, layout.in_features)


@torch.library.custom_op("quantdock::look_up", mutates_args=())
def _look_up(
    ids: Tensor, packed: list[Tensor], kernel: str, layout: list[int], dtype: torch.dtype
) -> Tensor:
    return kernel_named(kernel).look_up(ids, packed, Layout(*layout), dtype)


@_look_up.register_fake
def _(
    ids: Tensor, packed: list[Tensor], kernel: str, layout: list[int], dtype: torch.dtype
) -> Tensor:
    return ids.new_empty(ids.shape[0], Layout(*layout).in_features, dtype=dtype)


class RowEmbedding(nn.Module):
    """``weight`` has a row for each token. ``head`` is tied to it."""

    def __init__(self, weight: Weight, head: QuantLinear | None = None, *, dtype: torch.dtype):
        super().__init__()
        self.dtype, self.num_embeddings, self.head = dtype, weight.out_features, head
        if head is not None and serves_as_table(head):
            self.rows = head.parts[0]
        else:
            self.rows = KernelWeight(weight, dtype, ROW_KERNEL)

    def forward(self, token_ids: Tensor) -> Tensor:
        return look_up_rows(self.rows, token_ids)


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
