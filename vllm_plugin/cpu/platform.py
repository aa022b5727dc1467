"""vLLM's CPU platform, without the native operators that only its CPU builds have."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from quantdock.cache import CACHE_BITS
from quantdock.errors import QuantdockError
from vllm_plugin.cpu.start_up import START_METHOD, start_method

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# vLLM takes an empty value for a GPU that is yet to be assigned, and then expects Triton to work.
if not os.environ.get("CUDA_VISIBLE_DEVICES", "unset").strip():
    del os.environ["CUDA_VISIBLE_DEVICES"]


class WheelCpuPlatform(CpuPlatform):
    # Ray schedules vLLM's ranks by accelerator, so a CPU cluster declares one logical GPU a rank.
    ray_device_key = "GPU"
    simple_compile_backend = "eager"  # inductor needs a C++ compiler and stalls a first request

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        if torch.cpu._is_avx512_bf16_supported():
            return [torch.bfloat16, torch.float32, torch.float16]
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        """Each named architecture selects native operators, and x86 also needs Triton."""
        return CpuArchEnum.OTHER

    @classmethod
    def get_compile_backend(cls) -> str:
        return "inductor"

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any
    ) -> str:
        wanted = attn_selector_config
        if wanted.use_rswa or (wanted.use_mm_prefix and wanted.use_mla):
            raise _refusal("this model's attention mask")
        chosen = str(super().get_attn_backend_cls(selected_backend, wanted, *args, **kwargs))
        return chosen if "MLA" in chosen else "vllm_plugin.cpu.attention.NativeAttentionBackend"

    @classmethod
    def import_kernels(cls) -> None:
        from vllm_plugin.cpu.operators import install

        install()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode

        compilation = vllm_config.compilation_config
        if not isinstance(compilation.mode, int):  # inductor takes minutes; -cc.mode=3 asks for it
            compilation.mode = CompilationMode.NONE
        if compilation.mode == CompilationMode.NONE:
            vllm_config.kernel_config.enable_jit_warmup = False
        if not {"all", "none"} & set(compilation.custom_ops):
            compilation.custom_ops.append("none")  # selects each layer's torch version

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        _check_supported(vllm_config)
        if vllm_config.speculative_config is not None:
            _allow_speculation(vllm_config)
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_plugin.cpu.worker.WheelCpuWorker"
        if vllm_config.model_config is not None and vllm_config.model_config.is_mm_prefix_lm:
            vllm_config.scheduler_config.disable_chunked_mm_input = True  # its tokens see ahead
        executor = parallel.distributed_executor_backend
        method = start_method(vllm_config)
        super().check_and_update_config(vllm_config)
        # vLLM adds a worker process only to bind its threads, which our worker does not do.
        parallel.distributed_executor_backend = executor
        os.environ[START_METHOD] = method
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")


def _check_supported(config: VllmConfig) -> None:
    cache = config.cache_config.cache_dtype
    if cache not in ("auto", "float16", "bfloat16", *CACHE_BITS):
        raise _refusal(f"--kv-cache-dtype {cache}")
    if config.parallel_config.decode_context_parallel_size > 1:
        raise _refusal("decode context parallelism")
    if config.kv_transfer_config is not None:
        raise _refusal("KV cache transfer")
    if type(config.quant_config).__module__.startswith("vllm."):
        raise _refusal(f"vLLM's own {config.model_config.quantization!r} quantization")


def _allow_speculation(config: VllmConfig) -> None:
    from vllm_plugin import features, patches
    from vllm_plugin.cpu import speculation

    if obstacle := speculation.obstacle(config):
        raise _refusal(f"speculative decoding with {obstacle}")
    patches.install(speculation.allow)
    features.require(features.CPU_SPECULATION)


def _refusal(feature: str) -> QuantdockError:
    return QuantdockError(
        f"quantdock's CPU platform cannot run {feature}: use a GPU or vLLM's CPU build"
    )
