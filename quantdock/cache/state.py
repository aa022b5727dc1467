"""What one layer's cache holds outside its pages: the maps, and 8-bit copies of recent tokens.

The pages are the truth. Each head gives out its copies in turn, by tickets, and a copy is tagged
with its row's ticket and scales. A reader that finds another tag reads the row. So a copy can be
lost at any time, and whatever rewrites a row, be it a new request, the token after a rejected draft
or a connector, leaves the old copy out of reach.
"""

import secrets

import torch
from torch import Tensor

from quantdock.cache import RECENT_TOKENS
from quantdock.cache.layout import RowLayout
from quantdock.cache.maps import CacheMaps
from quantdock.errors import QuantdockError


class CacheState:
    """The maps are filled in place, since CUDA graphs hold their addresses."""

    def __init__(self, layout: RowLayout, heads: int, head_size: int, device: torch.device) -> None:
        self.layout, self.heads, self.head_size = layout, heads, head_size
        width = layout.width
        # For keys, values and queries, and back to keys and values. Each is stored over its gain.
        self.matrices = torch.zeros(heads, 5, width, width, dtype=torch.float16, device=device)
        # The keys' and the values' means, then their anchors, then the gains.
        self.offsets = torch.zeros(heads, 4 * width + 8, dtype=torch.float32, device=device)
        # Unlike those in the pages that another process sends.
        self.tickets = torch.full((heads,), secrets.randbits(30), dtype=torch.int32, device=device)
        self.keep_copies(1)

    def keep_copies(self, capacity: int) -> None:
        self.capacity = capacity
        shape = self.heads, capacity, self.layout.copy_bytes
        self.copies = torch.zeros(shape, dtype=torch.uint8, device=self.matrices.device)

    def kept_for(self, requests: int) -> int:
        """Copies for each request in a step: no two writers in one step may share a place."""
        return min(RECENT_TOKENS, self.capacity // max(requests, 1))

    def load(self, maps: CacheMaps) -> None:
        keys, values = maps
        width = self.layout.width
        matrices = keys.forward, values.forward, keys.inverse.mT, keys.inverse, values.inverse
        for index, matrix in enumerate(matrices):
            gain = matrix.abs().amax((1, 2))
            rows, columns = matrix.shape[1:]
            self.matrices[:, index, :rows, :columns] = matrix / gain[:, None, None]
            self.offsets[:, 4 * width + index] = gain
        for index, vector in enumerate((keys.mean, values.mean, keys.anchor, values.anchor)):
            self.offsets[:, index * width :][:, : vector.shape[1]] = vector

    def check_pages(self, pages: Tensor) -> None:
        """[blocks, heads, tokens, bytes], where a head's tokens in a block lie together."""
        (_, heads, tokens, size), strides = pages.shape, pages.stride()
        wanted = torch.uint8, self.heads, self.layout.row_bytes, (self.layout.row_bytes, 1)
        is_aligned = not (
            tokens % 16 or strides[0] % 16 or strides[1] % 16 or pages.data_ptr() % 16
        )
        if (pages.dtype, heads, size, strides[2:]) != wanted or not is_aligned:
            raise QuantdockError(
                f"a RotorQuant KV cache cannot use pages of shape {tuple(pages.shape)} and strides "
                f"{strides}: it needs {self.heads} heads, each with a multiple of 16 rows of "
                f"{self.layout.row_bytes} bytes together"
            )
