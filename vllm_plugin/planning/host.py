"""Facts about this machine and this installation, found without starting CUDA."""

import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from quantdock.hosting.plan import Device
from quantdock.hosting.plan.facts import TURING, Capability, capability_text


def capability(index: int) -> Capability | None:
    from vllm.platforms import current_platform

    found = current_platform.get_device_capability(index)
    return None if found is None else (found.major, found.minor)


def device(args: Any = None) -> Device:
    """The GPUs that an engine with these ``EngineArgs`` uses; without them, the first."""
    from vllm.platforms import current_platform

    if not current_platform.is_cuda():
        return Device("rocm" if current_platform.is_rocm() else current_platform.device_type)
    indices = [] if args is None else _used_indices(args, current_platform)
    return Device("cuda", tuple(filter(None, map(capability, indices or [0]))))


def _used_indices(args: Any, platform: Any) -> list[int]:
    if args.distributed_executor_backend in ("ray", "external_launcher"):
        return list(range(platform.device_count()))
    if args.device_ids:
        chosen, physical = (
            args._resolve_device_ids(),
            platform.visible_device_id_to_physical_device_id,
        )
        return [i for i in range(platform.device_count()) if physical(i) in chosen]
    ranks = args.tensor_parallel_size * args.pipeline_parallel_size
    ranks *= args.prefill_context_parallel_size * args.data_parallel_size
    # Counting MIG slices starts CUDA, so a single rank does not count.
    return [0] if ranks == 1 else list(range(min(ranks, platform.device_count())))


def has_flashinfer() -> bool:
    return find_spec("flashinfer") is not None


def has_prebuilt_flashinfer() -> bool:
    # flashinfer-cubin does not count: it holds only kernels that have no soft cap.
    return find_spec("flashinfer_jit_cache") is not None


def can_compile_flashinfer() -> bool:
    """Looks for nvcc where FlashInfer does."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = None if home else shutil.which("nvcc")
    nvcc = nvcc or shutil.which(Path(home or "/usr/local/cuda", "bin", "nvcc"))
    return bool(nvcc and shutil.which("ninja"))


def limits(device: Device) -> tuple[str, ...]:
    """What is installed and cannot run on a card this old."""
    if device.oldest is None:
        return ()
    found = []
    built_for = re.findall(r"_(\d+)(\d)", torch._C._cuda_getArchFlags() or "")
    floor = min(((int(major), int(minor)) for major, minor in built_for), default=device.oldest)
    if device.oldest < floor:
        found.append(
            f"torch {torch.__version__} starts at capability {capability_text(floor)} and cannot "
            f"run on {device}: install torch and vLLM built for it with CUDA 12"
        )
    if device.oldest < TURING:
        found.append(
            f"quantdock's GPU kernels start at capability {capability_text(TURING)}: on {device} "
            "quantized layers run on the slow reference kernel"
        )
    return tuple(found)
