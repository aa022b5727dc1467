"""vLLM's CPU worker, with threads shared between ranks and a modest KV cache."""

import os
from typing import Any

import torch
from vllm.config import CompilationMode
from vllm.logger import init_logger
from vllm.utils.cpu_resource_utils import get_memory_node_info
from vllm.utils.torch_utils import available_cpu_count
from vllm.v1.worker.cpu_worker import CPUWorker

from quantdock.hosting.patching import Original, wrap
from quantdock.kernels.cpu.library import library
from vllm_plugin import features, patches
from vllm_plugin.cpu import operators
from vllm_plugin.cpu.decoder import fuse_layers
from vllm_plugin.cpu.head import narrow_heads
from vllm_plugin.cpu.patches import CPU_PATCHES
from vllm_plugin.cpu.start_up import end_with_the_server
from vllm_plugin.speed import draft_heads

_USUAL_CACHE_BYTES = 2 << 30
_SPARE_TOKENS = 512  # blocks are whole, and the first is reserved

logger = init_logger("vllm.quantdock")


def supply_layers() -> None:
    """Those for which vLLM has no operator in this wheel."""
    operators.probe()
    patches.install(*CPU_PATCHES)
    with features.failing_safe(features.CPU_DENSE_EXPERTS):
        import vllm_plugin.cpu.experts  # noqa: F401 - registers itself


class WheelCpuWorker(CPUWorker):
    _has_stale_copies = False

    def init_device(self) -> None:
        end_with_the_server()
        if "OMP_NUM_THREADS" not in os.environ:
            cores = min(torch.get_num_threads(), available_cpu_count())
            torch.set_num_threads(max(1, cores // self.parallel_config.local_world_size))
        if self.compilation_config.mode == CompilationMode.NONE:
            torch.compiler.set_stance("force_eager")  # the sampler's helpers take seconds to trace
        supply_layers()
        self._require_features()
        super().init_device()
        if self.speculative_config is not None:
            from vllm_plugin.cpu.speculation.runner import SpeculatingRunner

            self.model_runner = SpeculatingRunner(self.vllm_config, self.device)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self._copy_weights()
        # Native code holds copies of some weights, and each of these can change the originals.
        for owner, name in (
            (self.get_model(), "load_weights"),
            (self, "reload_weights"),
            (self, "finish_weight_update"),
            (self, "apply_model"),
        ):
            wrap(owner, name, self._outdating_copies)

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_stale_copies:
            self._copy_weights()
        return super().execute_model(*args, **kwargs)

    def _require_features(self) -> None:
        model = self.model_config
        features.require(features.CPU_RUNNER)
        if model.use_mla:
            features.require(features.CPU_LATENT_ATTENTION)
        if model.is_hybrid or model.is_attention_free:
            features.require(features.CPU_RECURRENT)
            if self.cache_config.enable_prefix_caching:
                features.require(features.CPU_CACHED_STATES)

    def _outdating_copies(self, method: Original, *args: Any, **kwargs: Any) -> Any:
        self._has_stale_copies = True
        return method(*args, **kwargs)

    def _copy_weights(self) -> None:
        drafter, fused = getattr(self.model_runner, "drafter", None), 0
        if drafter and self._has_stale_copies:
            draft_heads.refresh(drafter.speculator)
        self._has_stale_copies = False
        models = [self.get_model()] if self.vllm_config.quant_config is not None else []
        models += [drafter.model] if drafter else []
        if not models:
            return
        is_eager = self.compilation_config.mode == CompilationMode.NONE
        for model in models:
            narrow_heads(model)
            if is_eager and self.parallel_config.tensor_parallel_size == 1 and not self.lora_config:
                fused += fuse_layers(model, self.model_config.dtype)
        setting = library().isa, torch.get_num_threads(), fused
        logger.info_once("CPU instruction set %s, %d threads, %d decoder layers fused", *setting)

    def determine_available_memory(self) -> int:
        """vLLM would fill 92% of the machine's memory, which is not ours alone."""
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            cache.kv_cache_memory_bytes = self._modest_cache_bytes()
        return int(super().determine_available_memory())

    def _modest_cache_bytes(self) -> int:
        model, parallel = self.model_config, self.parallel_config
        token = _token_bytes(model, parallel)
        if self.model_runner.get_draft_model() is not None:
            token += _token_bytes(self.speculative_config.draft_model_config, parallel)
        request = token * (model.max_model_len + _SPARE_TOKENS)
        wanted = min(
            request * self.scheduler_config.max_num_seqs, max(_USUAL_CACHE_BYTES, request * 5 // 4)
        )
        share = get_memory_node_info().available_memory // (2 * parallel.local_world_size)
        return int(min(wanted, share))


def _token_bytes(model: Any, parallel: Any) -> int:
    heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
    return int(2 * heads * model.get_head_size() * model.dtype.itemsize)
