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
    memory: str | None, cpu: bool, bandwidth: str | None, host_memory: str | None
) -> Machine:
    """From the flags of these names. What they leave open is this machine's, or is assumed."""
    speed = bandwidth and parse_size(re.sub(r"(?i)\s*(/s|ps)\s*$", "", bandwidth), "--bandwidth")
    if bandwidth is not None and (speed or 0) < 1e9:
        raise QuantdockError(f"--bandwidth is {bandwidth!r}: give it a unit, as in 900GB/s")
    host = None if host_memory is None else _amount(host_memory, "--host-memory")
    if memory is None and not cpu and (cards := _cards(speed or 0, host)):
        return cards
    count, size = 1, free_host_bytes()
    if memory is not None:
        times = re.fullmatch(r"\s*(\d{1,4})\s*[xX*\u00d7]\s*(.*)", memory)
        count, size = (
            int(times[1]) if times else 1,
            _amount(times[2] if times else memory, "--memory"),
        )
    if count < 1 or (cpu and count > 1):
        raise QuantdockError(f"--memory is {memory!r}: give 24GB, or 2x24GB for two GPUs")
    if cpu or memory is None:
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


def tokens_in(text: str) -> int:
    found = re.fullmatch(
        r"(\d{1,9}(?:\.\d+(?=\s*[km]))?)\s*([km]?)",
        re.sub(r"[,_](?=\d{3})", "", text.strip().lower()),
    )
    if not found or (tokens := int(float(found[1]) * 1024 ** " km".index(found[2] or " "))) < 2:
        raise QuantdockError(f"--context is {text!r}, not a number of tokens such as 4096 or 32k")
    return tokens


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
