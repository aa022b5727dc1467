"""TGI's embedding on a packed table. Imports no TGI."""

import torch
from torch import Tensor, nn

from quantdock.layers.embedding import QuantEmbedding, RowEmbedding


class ScaledEmbedding(nn.Module):
    """Each rank holds the whole table, which is small, and so needs no sum over the ranks."""

    def __init__(self, table: QuantEmbedding | RowEmbedding, device: torch.device) -> None:
        super().__init__()
        self.table = table
        # Stands in for the weight, which Gemma and Granite multiply in place.
        self.scale = nn.Parameter(torch.ones(1, dtype=table.dtype, device=device), False)

    def forward(self, token_ids: Tensor) -> Tensor:
        known = (token_ids >= 0) & (token_ids < self.table.num_embeddings)  # TGI zeroes the rest
        rows: Tensor = self.table(token_ids * known)
        return rows * (self.scale * known[..., None])
