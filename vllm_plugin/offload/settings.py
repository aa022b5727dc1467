"""What the user asks for, and the checks that run before any worker starts."""

import contextlib
import json
import os
import shlex
from collections.abc import Iterator
from typing import Any, Literal

import psutil

from quantdock.checkpoint.read.overview import Sizes
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.errors import QuantdockError
from quantdock.memory import parse_size, size_text

KEY, THREADS_KEY = "expert_memory", "expert_threads"
_OWN_CORES = 2  # that vLLM keeps busy for each rank
_MOST_THREADS = 32  # memory feeds no more
AUTO: Literal["auto"] = "auto"
_SURELY_LOADED = 0.9  # of a checkpoint: a server may leave out a draft block or a vision tower


def expert_memory(additional_config: Any) -> int | Literal["auto"] | None:
    """The GPU memory for one rank's experts, from ``--additional-config``."""
    given = additional_config.get(KEY) if isinstance(additional_config, dict) else None
    if given is None:
        return None
    if str(given).strip().lower() == AUTO:
        return AUTO
    return parse_size(given, f"--additional-config: {KEY}, unless it is auto,")


def expert_threads(config: Any) -> tuple[int, bool]:
    """How many of the CPU's threads may compute one rank's misses, and whether the user said so."""
    import vllm.envs

    given = config.additional_config.get(THREADS_KEY, AUTO)
    if (text := str(given).strip().lower()).isdecimal():
        return int(text), True
    if text != AUTO:
        raise QuantdockError(
            f"--additional-config: {THREADS_KEY} is {given!r}, not a count or auto"
        )
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    spare = min(_MOST_THREADS, cores // ranks_here(config) - _OWN_CORES)
    return 0 if vllm.envs.VLLM_BATCH_INVARIANT else max(0, spare), False


def ranks_here(config: Any) -> int:
    """That share this host."""
    parallel = config.parallel_config
    return int(parallel.local_world_size * max(1, parallel.data_parallel_size_local))


def wants_cache(model: Any, additional_config: Any, offload: Any) -> bool:
    """``offload`` has vLLM's ``cpu_offload_gb`` and ``cpu_offload_params``."""
    chosen = offload.cpu_offload_params
    is_offloaded = offload.cpu_offload_gb > 0 and (not chosen or "experts" in chosen)
    is_set = expert_memory(additional_config) is not None
    return (is_set or is_offloaded) and model.is_moe and has_card()


def is_asked(config: Any, model_config: Any) -> bool:
    """The same in a worker. A draft's experts stay on the card: it runs several times a step."""
    options = config.additional_config, config.offload_config.uva
    return model_config is config.model_config and wants_cache(model_config, *options)


@contextlib.contextmanager
def experts_first(is_cached: bool) -> Iterator[None]:
    """While the model is built, vLLM would spend ``--cpu-offload-gb`` on routers and norms."""
    if not is_cached:
        yield
        return
    from vllm.model_executor.offloader import get_offloader

    state = vars(get_offloader())
    most, state["cpu_offload_max_bytes"] = state.get("cpu_offload_max_bytes", 0), 0
    yield
    state["cpu_offload_max_bytes"] = most


def has_card() -> bool:
    from vllm.platforms import current_platform

    return bool(current_platform.is_cuda())


def check_served(config: Any, *, by_us: bool) -> None:
    """A setting that nothing would act on is refused."""
    if isinstance(config.additional_config, dict) and THREADS_KEY in config.additional_config:
        expert_threads(config)
    if expert_memory(config.additional_config) is None:
        return
    model = config.model_config
    if not has_card():
        raise QuantdockError(f"{KEY} is for NVIDIA GPUs: leave it out here")
    if not model.is_moe:
        raise QuantdockError(f"{model.model} has no experts: use --cpu-offload-gb, not {KEY}")
    if not by_us:
        raise QuantdockError(
            f"{KEY} needs packed experts that quantdock serves: leave out --quantization for a "
            "packed model, or add --quantization rotorquant to quantize a dense one as it loads"
        )


def check_fit(model: Any, args: Any, checkpoint: Checkpoint) -> None:
    """Refuses a packed mixture whose weights alone are more than its cards have."""
    from vllm.platforms import current_platform

    is_elsewhere = args.distributed_executor_backend == "ray" or args.hf_overrides
    is_set = expert_memory(args.additional_config) is not None
    is_offloaded = is_set or args.cpu_offload_gb or args.offload_group_size
    if is_offloaded or is_elsewhere or not (model.is_moe and checkpoint.layers and has_card()):
        return
    ranks = args.tensor_parallel_size * args.pipeline_parallel_size * args.data_parallel_size
    weights = Sizes.of(checkpoint).total_bytes / (ranks * args.prefill_context_parallel_size)
    share = 1 if args.kv_cache_memory_bytes else args.gpu_memory_utilization or 1
    # The largest, since the cards in use need not be the first ones.
    cards = map(current_platform.get_device_total_memory, range(current_platform.device_count()))
    if _SURELY_LOADED * weights > (room := share * max(cards)):
        settings = json.dumps({**args.additional_config, KEY: AUTO})
        command = shlex.join(["vllm", "serve", args.model, "--additional-config", settings])
        raise QuantdockError(
            f"{args.model} needs {size_text(weights)} on each GPU, and may use {size_text(room)}. "
            f"Keep its experts in host memory, with your other flags as they are: {command}"
        )
