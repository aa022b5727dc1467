"""The low-bit cache as one of vLLM's attention back ends."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.kv_cache_interface import KVCacheLayout

from quantdock.cache import CACHE_BITS
from quantdock.cache.layout import RowLayout
from vllm_plugin.attention.metadata import MetadataBuilder
from vllm_plugin.attention.support import refusal, tokens_together

NAME = "ROTORQUANT"


class RotorQuantBackend(AttentionBackend):
    bits: ClassVar[int]  # vLLM asks for a page's size without naming the dtype, hence subclasses
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = list(CACHE_BITS)

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type:
        if current_platform.is_cpu():
            from vllm_plugin.attention.cpu import CpuAttention

            return CpuAttention
        from vllm_plugin.attention.cuda import CudaAttention

        return CudaAttention

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(tokens_together())]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Those in which a head's tokens lie together."""
        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.dtype != torch.uint8:  # a layer that --kv-cache-dtype-skip-layers names
            return spec
        if spec.head_size_v != spec.head_size:
            raise refusal("keys and values of different sizes")
        return replace(spec, state_content_bytes=RowLayout.of(cls.bits, spec.head_size).row_bytes)

    @classmethod
    def _yes(cls) -> bool:
        return True

    supports_sink = supports_sliding_window = supports_non_causal = supports_mm_prefix = _yes
    supports_per_head_quant_scales = _yes  # a checkpoint's scales for FP8, which we do not need


class RotorQuant4Backend(RotorQuantBackend):
    bits = 4


class RotorQuant3Backend(RotorQuantBackend):
    bits = 3


class RotorQuant2Backend(RotorQuantBackend):
    bits = 2


def backend_for(layer_config: Any) -> type[RotorQuantBackend]:
    """``layer_config`` is what vLLM's selector knows of a layer."""
    bits = CACHE_BITS[layer_config.kv_cache_dtype]
    backend = next(each for each in RotorQuantBackend.__subclasses__() if each.bits == bits)
    if reasons := backend.validate_configuration(device_capability=None, **layer_config._asdict()):
        raise refusal(f"this model or these settings ({'; '.join(reasons)})")
    return backend
