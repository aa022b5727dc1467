"""vLLM's CPU attention backend, on our native kernel."""

from functools import cached_property
from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.cpu_attn import (
    CPUAttentionBackend,
    CPUAttentionBackendImpl,
    CPUAttentionMetadata,
)

from quantdock.kernels.cpu.attention import Batch, Scoring, attend, write_cache

_WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


def batch_of(metadata: CPUAttentionMetadata) -> Batch:
    """Made once a step: the layers share their metadata."""
    if (batch := vars(metadata).get("native_batch")) is None:
        causal = metadata.causal if metadata.dynamic_causal is None else metadata.dynamic_causal
        batch = Batch(metadata.query_start_loc, metadata.seq_lens, metadata.block_table, causal)
        metadata.native_batch = batch
    return batch


class NativeAttention(CPUAttentionBackendImpl):
    @cached_property
    def scoring(self) -> Scoring:
        """Not made in ``__init__``, because sinks are weights that load later."""
        return Scoring(
            self.scale, self.logits_soft_cap, self.sliding_window, self.alibi_slopes, self.sinks
        )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type not in _WITHOUT_CACHE:
            _write(kv_cache, slot_mapping, key, value)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: CPUAttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("attention on the CPU cannot quantize its output")
        if attn_metadata is None:  # a warm-up run
            return output.zero_()
        if self.attn_type in _WITHOUT_CACHE:
            kv_cache = attn_metadata.encoder_cache
            _write(kv_cache, attn_metadata.slot_mapping, key, value)
        batch, queries = batch_of(attn_metadata), query.flatten(1).contiguous()
        attend(kv_cache, batch, self.scoring, queries, output.view(queries.shape))
        return output


def _write(cache: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    keys, values = (part[: len(slots)].flatten(1).contiguous() for part in (key, value))
    write_cache(cache, slots, keys, values)


class NativeAttentionBackend(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[NativeAttention]:
        return NativeAttention
