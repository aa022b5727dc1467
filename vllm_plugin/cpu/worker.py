"""vLLM's CPU worker, with threads shared between ranks and a modest KV cache."""

import os
from typing import Any

import torch
from vllm.config import CompilationMode
from vllm.logger import init_logger
from vllm.utils.cpu_resource_utils import get_memory_node_info
from vllm.utils.torch_utils import available_cpu_count
from vllm.v1.worker.cpu_worker import CPUWorker

from quantdock.kernels.cpu.library import library
from vllm_plugin import features, patches
from vllm_plugin.cpu.decoder import fuse_layers
from vllm_plugin.cpu.head import narrow_heads

_USUAL_CACHE_BYTES = 2 << 30
_SPARE_TOKENS = 512  # blocks are whole, and the first is reserved

logger = init_logger("vllm.quantdock")


def supply_layers() -> None:
    """Those for which vLLM has no operator in this wheel."""
    patches.install(*patches.ON_OUR_CPU_PLATFORM)
    with features.failing_safe(features.CPU_DENSE_EXPERTS):
        import vllm_plugin.cpu.experts  # noqa: F401 - registers itself


class WheelCpuWorker(CPUWorker):
    def init_device(self) -> None:
        if "OMP_NUM_THREADS" not in os.environ:
            cores = min(torch.get_num_threads(), available_cpu_count())
            torch.set_num_threads(max(1, cores // self.parallel_config.local_world_size))
        if self.compilation_config.mode == CompilationMode.NONE:
            torch.compiler.set_stance("force_eager")  # the sampler's helpers take seconds to trace
        supply_layers()
        is_recurrent = self.model_config.is_hybrid or self.model_config.is_attention_free
        if is_recurrent and self.cache_config.enable_prefix_caching:
            features.require(features.CPU_CACHED_STATES)
        super().init_device()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self._go_native()

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        self._go_native()

    def _go_native(self) -> None:
        if self.vllm_config.quant_config is None:
            return
        model, fused = self.get_model(), 0
        narrow_heads(model)
        is_eager = self.compilation_config.mode == CompilationMode.NONE
        if is_eager and self.parallel_config.tensor_parallel_size == 1 and not self.lora_config:
            fused = fuse_layers(model)
        setting = library().isa, torch.get_num_threads(), fused
        logger.info("CPU instruction set %s, %d threads, %d decoder layers fused", *setting)

    def determine_available_memory(self) -> int:
        """vLLM would fill 92% of the machine's memory, which is not ours alone."""
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            cache.kv_cache_memory_bytes = self._modest_cache_bytes()
        return int(super().determine_available_memory())

    def _modest_cache_bytes(self) -> int:
        model, parallel = self.model_config, self.parallel_config
        heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
        token = 2 * heads * model.get_head_size() * model.dtype.itemsize
        request = token * (model.max_model_len + _SPARE_TOKENS)
        wanted = min(
            request * self.scheduler_config.max_num_seqs, max(_USUAL_CACHE_BYTES, request * 5 // 4)
        )
        share = get_memory_node_info().available_memory // (2 * parallel.local_world_size)
        return int(min(wanted, share))
