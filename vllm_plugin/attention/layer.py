"""One attention layer on a low-bit cache: what is the same on every device."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from quantdock.cache import CACHE_BITS
from quantdock.cache.layout import RowLayout
from quantdock.cache.reference import Scoring
from quantdock.cache.state import CacheState
from vllm_plugin.attention.metadata import Metadata
from vllm_plugin.attention.support import refusal

Observer = Callable[[Tensor, Tensor | None, Tensor | None, Metadata], Tensor]


class LowBitAttention(AttentionImpl):
    state: CacheState
    observer: Observer | None = None  # attends in our place during calibration

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **unknown: Any,
    ) -> None:
        for name, value in unknown.items():
            if value is not None:
                raise refusal(f"attention that takes {name}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.logits_soft_cap = float(scale), logits_soft_cap
        self.alibi_slopes, self.sliding_window, self.sinks = alibi_slopes, sliding_window, sinks
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.layout = RowLayout.of(CACHE_BITS[kv_cache_dtype], head_size)
        slopes = None if alibi_slopes is None else torch.as_tensor(alibi_slopes).float()
        soft_cap = float(logits_soft_cap or 0)
        self.scoring = Scoring(self.scale, soft_cap, sliding_window or 0, slopes, sinks)

    def attach(self, state: CacheState, vllm_config: Any) -> None:
        """Once the model has loaded. A layer that reads another's pages gets that one's state."""
        self.state = state

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # a warm-up run
            return output.zero_()
        if self.kv_sharing_target_layer_name is not None:
            key = value = None
        if self.observer is not None:
            result = self.observer(query, key, value, attn_metadata)
            output.zero_()[: len(result)] = result
        else:
            self.attend(layer, query, key, value, kv_cache, attn_metadata, output)
        return output

    @abstractmethod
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
        """Store the keys and values, if there are any, and fill ``output``."""
