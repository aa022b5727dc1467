"""What a model is to run on, and what it is to serve: as given, or as found here."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from quantdock.errors import QuantdockError
from quantdock.fit.shape import Shape
from quantdock.memory import free_host_bytes, parse_size

CUDA_CONTEXT = 550_000_000  # bytes that a process takes by opening a card
# By a card's memory, the bandwidth of a common one: RTX 3060, 4060 Ti or T4, 3090, L40S, H100, H200
_USUAL_BANDWIDTHS = {
    18e9: 0.3e12,
    36e9: 0.9e12,
    70e9: 0.86e12,
    110e9: 3.35e12,
    float("inf"): 4.8e12,
}
_CORE_OPERATIONS, _GPU_OPERATIONS = 2e11, 150  # a second; for each byte a second
_USUAL_CONTEXT = 8192
_CORE_BANDWIDTH, _HOST_BANDWIDTH = 15e9, 90e9


class Load(NamedTuple):
    users: int
    context: int  # tokens of each, the prompt's and the answer's together


@dataclass(frozen=True)
class Machine:
    is_gpu: bool
    count: int
    memory: int  # that each may use
    bandwidth: float  # bytes a second, of each
    is_bandwidth_known: bool
    operations: float  # a second, in products
    host_memory: int | None = None  # beside the GPUs. None for any amount
    name: str = ""  # if it is this machine's card
    card_memory: int = 0  # all that such a card has


def describe(
    memory: str | None = None,
    cpu: bool = False,
    bandwidth: str | None = None,
    host_memory: str | None = None,
) -> Machine:
    """From the flags of these names. What they leave open is this machine's, or is assumed."""
    speed = 0 if bandwidth is None else _bytes_a_second(bandwidth)
    host = None if host_memory is None else _amount(host_memory, "--host-memory")
    if memory is None and not cpu and (cards := _cards(speed, host)):
        return cards
    count, size = 1, free_host_bytes()
    if memory is not None:
        times = re.match(r"\s*(\d{1,4})\s*[xX*\u00d7]", memory)
        count, each = (int(times[1]), memory[times.end() :]) if times else (1, memory)
        size = _amount(each, "--memory")
    if count < 1 or (cpu and count > 1):
        raise QuantdockError(f"--memory is {memory!r}: give 24GB, or 2x24GB for two GPUs")
    if cpu or memory is None:
        if host:
            raise QuantdockError(
                "--host-memory is beside a GPU's, and this plan is for a CPU: give --memory, "
                "with --cpu or without"
            )
        cores = min(psutil.cpu_count(logical=False) or 1, len(psutil.Process().cpu_affinity()))
        usual = min(_HOST_BANDWIDTH, _CORE_BANDWIDTH * cores)
        return Machine(False, 1, size, speed or usual, bool(speed), _CORE_OPERATIONS * cores)
    usual = next(each for limit, each in _USUAL_BANDWIDTHS.items() if size < limit)
    operations = _GPU_OPERATIONS * (speed or usual)
    return Machine(True, count, size, speed or usual, bool(speed), operations, host)


def load_for(shape: Shape, users: int, context: int | None) -> Load:
    if context is not None and context > shape.longest_context:
        raise QuantdockError(
            f"--context is {context:,} tokens, and the model's config allows "
            f"{shape.longest_context:,}"
        )
    return Load(users, context or min(_USUAL_CONTEXT, shape.longest_context))


def _bytes_a_second(text: str) -> int:
    """A data sheet's Gbps are bits, and of one pin."""
    if (speed := parse_size(re.sub(r"\s*(/[sS]|(?<=B)ps)\s*$", "", text), "--bandwidth")) < 1e9:
        raise QuantdockError(f"--bandwidth is {text!r}: give it a unit, as in 900GB/s")
    return speed


def _amount(text: str, flag: str) -> int:
    if (size := parse_size(text, flag)) < 1e6:
        raise QuantdockError(
            f"{flag} is {text!r}, which is {size:,} bytes: give a unit, as in 24GB"
        )
    return size


def _cards(bandwidth: int, host_memory: int | None) -> Machine | None:
    """Those that are like the first. The driver answers sooner than torch imports."""
    try:
        from cuda.bindings import driver

        if driver.cuInit(0)[0]:
            return None
    except (ImportError, RuntimeError):  # no driver
        return None
    cards = range(driver.cuDeviceGetCount()[1])
    names = [driver.cuDeviceGetName(128, card)[1].partition(b"\0")[0].decode() for card in cards]
    kinds = driver.CUdevice_attribute
    kilohertz = driver.cuDeviceGetAttribute(kinds.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 0)[1]
    bits = driver.cuDeviceGetAttribute(kinds.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 0)[1]
    error, context = driver.cuDevicePrimaryCtxRetain(0)
    if error:
        raise QuantdockError(f"{names[0]} cannot be opened ({error.name}): give --memory")
    driver.cuCtxPushCurrent(context)
    _, free, total = driver.cuMemGetInfo()
    driver.cuCtxPopCurrent()
    driver.cuDevicePrimaryCtxRelease(0)
    speed, host = bandwidth or 2e3 * kilohertz * bits / 8, host_memory or free_host_bytes()
    memory = min(total, free + CUDA_CONTEXT)
    count, operations = names.count(names[0]), _GPU_OPERATIONS * speed
    return Machine(True, count, memory, speed, True, operations, host, names[0], total)
