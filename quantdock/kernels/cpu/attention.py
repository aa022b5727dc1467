"""Attention over a paged cache [blocks, cached heads, block size, 2 * head size].

The order inside a page is ours, so only ``write_cache`` may fill it. Queries, keys, values and
outputs are [tokens, heads * head size].
"""

import torch
from torch import Tensor

from quantdock.kernels.cpu import fields
from quantdock.kernels.cpu.fields import FLOAT_TYPES, Fields
from quantdock.kernels.cpu.library import library


class Batch:
    """Tokens ``starts[r]:starts[r + 1]`` are the last of request r's ``lengths[r]`` positions.

    The tokens of an image may see each other: ``ends`` (int32) then holds the position after the
    image for each of them, and 0 for every other token.
    """

    def __init__(
        self,
        starts: Tensor,
        lengths: Tensor,
        table: Tensor,
        causal: bool | Tensor,
        ends: Tensor | None = None,
    ) -> None:
        starts, lengths, table = (part.int().contiguous() for part in (starts, lengths, table))
        by_request = causal.int().contiguous() if isinstance(causal, Tensor) else None
        self._tensors = starts, lengths, table, by_request, ends
        self.fields = (
            *fields.array(starts, torch.int32),
            *fields.array(lengths, torch.int32),
            *(fields.array(table, torch.int32)[0], len(table), table.shape[1]),
            causal is True,
            *fields.array(by_request, torch.int32),
            *fields.array(ends, torch.int32),
        )


class Scoring:
    """From a dot product to a score. ``slopes`` (ALiBi) and ``sinks`` hold one value a head."""

    def __init__(
        self,
        scale: float,
        soft_cap: float = 0,
        window: int = 0,
        slopes: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self._tensors = [None if part is None else part.float() for part in (slopes, sinks)]
        vectors = (field for part in self._tensors for field in fields.array(part, torch.float32))
        self.fields = fields.double(scale), fields.double(soft_cap), window, *vectors


def pages(cache: Tensor) -> Fields:
    (blocks, heads, size, width), strides = cache.shape, cache.stride()
    if not cache.is_cpu or strides[2:] != (width, 1):
        raise fields.unusable(cache, "contiguous cache pages")
    kind = FLOAT_TYPES.get(cache.dtype, -1)
    return cache.data_ptr(), kind, blocks, heads, size, width // 2, strides[0], strides[1], 0


def write_cache(cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """A slot is ``block * block size + position``; a negative one is skipped."""
    places = *pages(cache), *fields.array(slots, torch.int64)
    library().call("write_cache", *places, *fields.rows(keys), *fields.rows(values))


def attend(cache: Tensor, batch: Batch, scoring: Scoring, queries: Tensor, output: Tensor) -> None:
    setting = *pages(cache), *batch.fields, *scoring.fields
    library().call("attend", *setting, *fields.rows(queries), *fields.rows(output))


def decode_latent(
    out: Tensor,
    query: Tensor,
    kv_cache: Tensor,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
) -> None:
    """All heads share one key for each token, whose first features are also the value."""
    kv_cache = kv_cache.view(len(kv_cache), -1, kv_cache.shape[-1])
    for i, length in enumerate(seq_lens.tolist()):
        blocks = block_tables[i, : -(-length // kv_cache.shape[1])]
        keys = kv_cache[blocks].flatten(0, 1)[:length].float()
        attention = torch.softmax(query[i].float() @ keys.T * scale, -1)
        out[i] = attention @ keys[:, : out.shape[-1]]
