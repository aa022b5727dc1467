"""What a step tells the low-bit cache's layers. On a GPU it only points at vLLM's own buffers."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)


@dataclass
class Metadata:
    """The names are those of vLLM's own back ends."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    max_query_len: int
    num_actual_tokens: int
    mm_prefix_range: dict[int, list[tuple[int, int]]] | None
    # On the host, and exact for prompts. None while a CUDA graph is captured.
    query_start_loc_cpu: Tensor | None
    seq_lens_cpu_upper_bound: Tensor | None
    dynamic_causal = None
    derived: dict[Any, Any] = field(default_factory=dict)  # by one layer, for the others


class MetadataBuilder(AttentionMetadataBuilder):
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        has_images = vllm_config.model_config.is_mm_prefix_lm  # their places come from the host
        return AttentionCGSupport.UNIFORM_BATCH if has_images else AttentionCGSupport.ALWAYS

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        common, requests = common_attn_metadata, common_attn_metadata.num_reqs
        return Metadata(
            common.query_start_loc[: requests + 1],
            common.seq_lens[:requests],
            common.block_table_tensor,
            common.slot_mapping,
            bool(common.causal),
            common.max_query_len,
            common.num_actual_tokens,
            common.mm_req_doc_ranges,
            common.query_start_loc_cpu[: requests + 1],
            common.seq_lens_cpu_upper_bound,
        )

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> Metadata:
        metadata = self.build(0, common_attn_metadata)
        metadata.query_start_loc_cpu = metadata.seq_lens_cpu_upper_bound = None
        return metadata

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Nothing is derived from the buffers that a speculator updates."""
