"""Long chunks of prompts, where arithmetic is the limit and FlashAttention is the faster kernel.

It gets a chunk's own keys and values as they came, after the earlier ones from the pages.
"""

from __future__ import annotations

from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantdock.cache import reference
from quantdock.kernels.cuda.attention.launches import Batch, CudaCache, NewRows
from vllm_plugin.attention.layer import LowBitAttention
from vllm_plugin.attention.metadata import Metadata
from vllm_plugin.features import logger

LONGEST_DIRECT_QUERY = 64  # tokens; up to here, expanding the earlier keys costs more than it saves


class Group(NamedTuple):
    """Requests whose keys fit the scratch together."""

    requests: slice
    tokens: slice
    query_starts: Tensor
    key_starts: Tensor
    longest_query: int
    longest_keys: int
    keys: int


class Split(NamedTuple):
    """The first requests and tokens, which are read straight from the pages, and the others."""

    requests: int
    tokens: int
    longest_query: int
    groups: list[Group]


class LongPrompts:
    def __init__(self, layer: LowBitAttention, version: int, scratch: Tensor) -> None:
        self.layer, self.version, self.scratch = layer, version, scratch

    @classmethod
    def if_possible(cls, layer: LowBitAttention, vllm_config: Any) -> LongPrompts | None:
        """None where FlashAttention is missing, or does not give this layer's results."""
        from vllm.v1.attention.backends.fa_utils import get_flash_attn_version

        model, scoring = vllm_config.model_config, layer.scoring
        chunk = vllm_config.scheduler_config.max_num_batched_tokens
        room = min(model.max_model_len, scoring.window or model.max_model_len) + chunk
        shape = 2, room, layer.num_kv_heads, layer.head_size
        try:
            version = get_flash_attn_version(
                requires_alibi=scoring.slopes is not None,
                head_size=layer.head_size,
                has_sinks=scoring.sinks is not None,
            )
            prompts = cls(layer, version, _scratch(shape, model.dtype, layer.state.copies.device))
            prompts._probe()
        except Exception as error:
            _say_slower(f"{type(error).__name__}: {error}".splitlines()[0])
            return None
        return prompts

    def _probe(self) -> None:
        layer, generator = self.layer, torch.Generator().manual_seed(0)
        # Scores large enough to meet a soft cap.
        size = (max(layer.scoring.soft_cap, 1) / layer.scale / layer.head_size**0.5) ** 0.5
        queries, keys, values = (
            (size * torch.randn(tokens, heads, layer.head_size, generator=generator)).to(
                self.scratch
            )
            for tokens, heads in ((5, layer.num_heads), *[(9, layer.num_kv_heads)] * 2)
        )
        starts = torch.tensor([[0, 5], [0, 9]], dtype=torch.int32, device=keys.device)
        output = torch.empty_like(queries)
        group = Group(slice(1), slice(5), starts[0], starts[1], 5, 9, 9)
        self._flash(group, queries, keys, values, output)
        cached = keys.transpose(0, 1), values.transpose(0, 1)
        expected = reference.attend(queries.transpose(0, 1), cached, layer.scoring).transpose(0, 1)
        if not (output - expected).norm() <= 0.02 * expected.norm():
            raise ValueError("its results differ")

    def split(self, metadata: Metadata) -> Split | None:
        """None if all is best read straight from the pages. vLLM puts short queries first."""
        starts, lengths = metadata.query_start_loc_cpu, metadata.seq_lens_cpu_upper_bound
        if metadata.max_query_len <= LONGEST_DIRECT_QUERY or not metadata.causal:
            return None
        if starts is None or lengths is None:
            return None
        window, room = self.layer.scoring.window, self.scratch.shape[1]
        if (window, room) not in metadata.derived:
            found = split_batch(
                starts.tolist(), lengths.tolist(), window, room, self.scratch.device
            )
            metadata.derived[window, room] = found
        return metadata.derived[window, room]

    def attend(
        self,
        cache: CudaCache,
        pages: Tensor,
        batch: Batch,
        new: NewRows | None,
        group: Group,
        queries: Tensor,
        output: Tensor,
    ) -> None:
        if new and group.keys == group.tokens.stop - group.tokens.start:
            keys, values = new.keys[group.tokens], new.values[group.tokens]
        else:
            first = group.requests.start
            own = Batch(batch.starts[first:], batch.lengths[group.requests], batch.table[first:], 0)
            cache.expand(pages, own, new, group.key_starts, group.keys, self.scratch)
            keys, values = self.scratch[:, : group.keys]
        self._flash(group, queries[group.tokens], keys, values, output[group.tokens])

    def _flash(
        self, group: Group, queries: Tensor, keys: Tensor, values: Tensor, output: Tensor
    ) -> None:
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        scoring = self.layer.scoring
        flash_attn_varlen_func(
            *(queries, keys, values),
            max_seqlen_q=group.longest_query,
            cu_seqlens_q=group.query_starts,
            max_seqlen_k=group.longest_keys,
            cu_seqlens_k=group.key_starts,
            softmax_scale=scoring.scale,
            causal=True,
            window_size=[scoring.window - 1, 0] if scoring.window else None,
            softcap=scoring.soft_cap,
            alibi_slopes=scoring.slopes,
            s_aux=self.layer.sinks,
            out=output,
            fa_version=self.version,
        )


def split_batch(
    starts: list[int], lengths: list[int], window: int, room: int, device: torch.device
) -> Split:
    counts = [stop - start for start, stop in pairwise(starts)]
    while counts and not counts[-1]:  # padding
        counts.pop()
    first = len(counts)
    while first and counts[first - 1] > LONGEST_DIRECT_QUERY:
        first -= 1
    keys = [
        min(length, count + window - 1) if window else length
        for count, length in zip(counts, lengths, strict=False)
    ]
    split = Split(first, starts[first], max(counts[:first], default=0), [])
    while first < len(counts):
        stop = first + max(1, sum(total <= room for total in accumulate(keys[first:])))
        sizes = counts[first:stop], keys[first:stop]
        offsets = torch.tensor([[0, *accumulate(each)] for each in sizes], dtype=torch.int32)
        if device.type == "cuda":
            offsets = offsets.pin_memory().to(device, non_blocking=True)
        requests, tokens = slice(first, stop), slice(starts[first], starts[stop])
        longest = [max(each) for each in sizes]
        split.groups.append(
            Group(requests, tokens, offsets[0], offsets[1], longest[0], longest[1], sum(sizes[1]))
        )
        first = stop
    return split


@cache
def _scratch(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Shared by the layers, and taken at start-up so that vLLM counts it."""
    return torch.empty(shape, dtype=dtype, device=device)


@cache
def _say_slower(reason: str) -> None:
    logger.info("quantdock: long prompts run slower, without FlashAttention (%s)", reason)
