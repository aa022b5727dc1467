"""The low-bit cache on the CPU."""

from typing import Any

from torch import Tensor

from quantdock.cache.state import CacheState
from quantdock.kernels.cpu.attention import Scoring
from quantdock.kernels.cpu.fields import Fields
from quantdock.kernels.cpu.low_bit import CpuCache
from vllm_plugin.attention.layer import LowBitAttention
from vllm_plugin.attention.metadata import Metadata
from vllm_plugin.cpu.attention import batch_of


class CpuAttention(LowBitAttention):
    def attach(self, state: CacheState, vllm_config: Any) -> None:
        super().attach(state, vllm_config)
        self.cache = CpuCache(state)

    def native_pages(self, pages: Tensor) -> Fields:
        return self.cache.pages(pages)

    def native_scoring(self) -> Scoring:
        return Scoring(*self.scoring)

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
        queries, new = query.flatten(1).contiguous(), None
        if key is not None and value is not None:
            new = key.flatten(1).contiguous(), value.flatten(1).contiguous(), metadata.slot_mapping
        batch, scoring = batch_of(metadata, layer), self.native_scoring()
        self.cache.attend(pages, batch, scoring, new, queries, output.view(queries.shape))
