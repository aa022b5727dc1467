"""Starting a server without importing everything twice, or touching memory before it is used."""

from __future__ import annotations

import gc
import mmap
import os
import sys
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from quantdock.hosting.patching import probe

if TYPE_CHECKING:
    from vllm.config import VllmConfig

START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"

# vLLM's command line sets it after loading the platform, so a value by now is the user's.
_IS_CHOSEN = START_METHOD in os.environ
_IS_VLLM_SERVE = "vllm.entrypoints.cli" in sys.modules and sys.argv[1:2] == ["serve"]


def start_method(config: VllmConfig) -> str:
    """The command line's one engine is forked. A program of the user's may not be safe to fork."""
    if _IS_CHOSEN or not _IS_VLLM_SERVE or not _can_fork(config):
        return os.environ.get(START_METHOD, "spawn")
    gc.freeze()  # or the engine searches all that it inherits for garbage, several times
    return "fork"


def _can_fork(config: VllmConfig) -> bool:
    parallel, model = config.parallel_config, config.model_config
    if model is None or model.is_multimodal_model or model.model_weights:
        return False  # their processors and object storage's clients have threads of their own
    if parallel.world_size_across_dp > 1 or parallel.numa_bind:
        return False  # a new process takes its threads and its cores from the environment
    # Without this, a child hangs on OpenMP's threads, which it did not inherit.
    return probe("vllm.utils.system_utils:_release_libgomp_threads") is None


def untouched_zeros(size: int) -> Tensor:
    """The system supplies each page when it is first used."""
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.int8)
