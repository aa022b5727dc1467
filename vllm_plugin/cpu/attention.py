"""vLLM's CPU attention backend, on our native kernel."""

from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.cpu_attn import (
    CPUAttentionBackend,
    CPUAttentionBackendImpl,
    CPUAttentionMetadata,
    CPUAttentionMetadataBuilder,
)

from quantdock.kernels.cpu.attention import Batch, Scoring, attend, pages, write_cache
from vllm_plugin.layers.images import image_ends

_WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


def batch_of(metadata: CPUAttentionMetadata, layer: Any = None) -> Batch:
    """Made once a step: the layers share their metadata. Some ``layer``s stay causal in images."""
    images = getattr(layer, "use_mm_prefix", True) and getattr(metadata, "mm_prefix_range", None)
    key = "native_batch_with_images" if images else "native_batch"
    if (batch := vars(metadata).get(key)) is None:
        starts, lengths = metadata.query_start_loc, metadata.seq_lens
        causal = metadata.causal if metadata.dynamic_causal is None else metadata.dynamic_causal
        ends = image_ends(images, starts.tolist(), lengths.tolist()) if images else None
        batch = vars(metadata)[key] = Batch(starts, lengths, metadata.block_table, causal, ends)
    return batch


class NativeMetadataBuilder(CPUAttentionMetadataBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any
    ) -> Any:
        metadata = super().build(common_prefix_len, common_attn_metadata, *args, **kwargs)
        metadata.mm_prefix_range = common_attn_metadata.mm_req_doc_ranges  # models know this name
        return metadata


class NativeAttention(CPUAttentionBackendImpl):
    native_pages = staticmethod(pages)

    def native_scoring(self) -> Scoring:
        """Made anew each time, because sinks are weights and can change."""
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
        batch, queries = batch_of(attn_metadata, layer), query.flatten(1).contiguous()
        attend(kv_cache, batch, self.native_scoring(), queries, output.view(queries.shape))
        return output


def _write(cache: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    keys, values = (part[: len(slots)].flatten(1).contiguous() for part in (key, value))
    write_cache(cache, slots, keys, values)


class NativeAttentionBackend(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[NativeAttention]:
        return NativeAttention

    @staticmethod
    def get_builder_cls() -> type[NativeMetadataBuilder]:
        return NativeMetadataBuilder

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True
