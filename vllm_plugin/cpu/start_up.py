"""Starting a server without importing everything twice, or touching memory before it is used."""

from __future__ import annotations

import contextlib
import gc
import mmap
import multiprocessing
import os
import socket
import sys
import threading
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
    os.register_at_fork(after_in_child=_let_go_of_ports)
    return "fork"


def _can_fork(config: VllmConfig) -> bool:
    parallel, model = config.parallel_config, config.model_config
    if model is None or model.is_multimodal_model or model.model_weights:
        return False  # their processors and object storage's clients have threads of their own
    if parallel.world_size_across_dp > 1 or parallel.numa_bind:
        return False  # a new process takes its threads and its cores from the environment
    # Without this, a child hangs on OpenMP's threads, which it did not inherit.
    return probe("vllm.utils.system_utils:_release_libgomp_threads") is None


def _let_go_of_ports() -> None:
    """Those sockets that have no peer. Python objects still own their numbers, which stay taken."""
    with open(os.devnull) as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            if _awaits_connections(descriptor):
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _awaits_connections(descriptor: int) -> bool:
    try:
        held = socket.socket(fileno=descriptor)
    except OSError:
        return False
    try:
        with contextlib.suppress(OSError):
            held.getpeername()
            return False
        return held.type == socket.SOCK_STREAM
    finally:
        held.detach()


def end_with_the_server() -> None:
    """An engine whose server was killed would keep the model in memory for ever."""
    server = multiprocessing.parent_process()
    if server is None or not multiprocessing.current_process().name.startswith("EngineCore"):
        return

    def watch() -> None:
        server.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def untouched_zeros(size: int) -> Tensor:
    """The system supplies each page when it is first used."""
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.int8)
