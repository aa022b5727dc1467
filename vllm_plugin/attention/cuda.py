"""The low-bit cache on a GPU: our kernels, and FlashAttention for long chunks of prompts."""

from typing import Any

import torch
from torch import Tensor

from quantdock.cache.state import CacheState
from quantdock.kernels.cuda.attention.launches import Batch, CudaCache, NewRows, is_readable
from quantdock.kernels.cuda.runtime.driver import gpu_at
from vllm_plugin.attention.layer import LowBitAttention
from vllm_plugin.attention.metadata import Metadata
from vllm_plugin.attention.prompts import LongPrompts
from vllm_plugin.attention.support import refusal
from vllm_plugin.layers.images import image_ends


class CudaAttention(LowBitAttention):
    def attach(self, state: CacheState, vllm_config: Any) -> None:
        super().attach(state, vllm_config)
        device, dtype = state.copies.device, vllm_config.model_config.dtype
        if self.sinks is not None and self.sinks.dtype not in (dtype, torch.float32):
            raise refusal(f"attention sinks in {self.sinks.dtype} in a {dtype} model")
        self.cache = CudaCache(state, gpu_at(device.index))
        self.cache.compile(self.num_heads // self.num_kv_heads, dtype)
        self.long_prompts = LongPrompts.if_possible(self, vllm_config)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """For drafts that fill their cache apart from attention."""
        self.cache.write(kv_cache, NewRows(_readable(key), _readable(value), slot_mapping))

    def attend(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        pages: Tensor,
        metadata: Metadata,
        output: Tensor,
    ) -> None:
        tokens, query, new = metadata.num_actual_tokens, _readable(query), None
        if key is not None and value is not None:
            new = NewRows(_readable(key), _readable(value), metadata.slot_mapping[:tokens])
        batch = Batch(
            metadata.query_start_loc,
            metadata.seq_lens,
            metadata.block_table,
            metadata.max_query_len,
            metadata.causal,
            _image_ends(layer, metadata),
        )
        prompts = self.long_prompts if batch.ends is None else None
        split = prompts.split(metadata) if prompts else None
        if prompts is None or split is None:
            self.cache.attend(pages, batch, self.scoring, new, query[:tokens], output)
            return
        short = batch._replace(longest_query=split.longest_query)
        self.cache.attend(
            pages, short, self.scoring, new, query[: split.tokens], output, split.requests
        )
        for group in split.groups:
            prompts.attend(self.cache, pages, batch, new, group, query, output)


def _readable(vectors: Tensor) -> Tensor:
    return vectors if is_readable(vectors) else vectors.clone(memory_format=torch.contiguous_format)


def _image_ends(layer: Any, metadata: Metadata) -> Tensor | None:
    starts, lengths = metadata.query_start_loc_cpu, metadata.seq_lens_cpu_upper_bound
    if not (metadata.mm_prefix_range and layer.use_mm_prefix) or starts is None or lengths is None:
        return None
    if "ends" not in metadata.derived:
        ends = image_ends(metadata.mm_prefix_range, starts.tolist(), lengths.tolist())
        metadata.derived["ends"] = ends.to(metadata.seq_lens.device) if ends.any() else None
    return metadata.derived["ends"]
