"""An estimate of one decoding step: the bytes that it reads, and what each layer costs anyway.

The constants are from the figures in docs/gpu.md, docs/kv-cache.md and docs/cpu.md, and the host's
from benchmarks/plan.py.
"""

import math
from typing import NamedTuple

from quantdock.fit.footprint import Footprint
from quantdock.fit.machine import Load


class _Device(NamedTuple):
    efficiency: float  # the share of the bandwidth that long reads reach
    block: float  # seconds for each block's launches
    experts: float  # more if it routes
    recurrence: float  # more if it is recurrent
    host: float  # seconds that vLLM's Python takes for a step
    user: float  # more for each request in it
    states: float  # more if the model keeps states


_GPU = _Device(0.85, 28e-6, 22e-6, 15e-6, 1.6e-3, 45e-6, 1.2e-3)
_CPU = _Device(1.0, 100e-6, 200e-6, 0, 2e-3, 200e-6, 0)
_ALL_REDUCES = 40e-6  # seconds for a block's two
_CHEAPEST_VALUE = 5.3 / 8  # bytes: below that, decoding the cache takes longer than reading it
_LINK, _FAST_LINK = 24e9, 47e9  # PCIe 4 and 5
_REUSE = 10  # with it, the misses of one user's experts follow the published traces of LRU caches


def step_seconds(parts: Footprint, load: Load, resident: float = 1) -> float:
    """With every user at the end of the context, and that share of the experts on the GPU."""
    shape, setup, machine = parts.shape, parts.setup, parts.machine
    device, users = _GPU if machine.is_gpu else _CPU, load.users

    def product(read: float, multiplied: float, bits: float) -> float:
        """In bytes that could be read meanwhile."""
        operations = 2 * users * multiplied * 8 / bits
        return math.hypot(
            read / device.efficiency, operations / machine.operations * machine.bandwidth
        )

    routed = shape.experts and shape.experts_per_token / shape.experts
    layers, experts = parts.layers * setup.stages, parts.experts * setup.stages
    touched = experts * (1 - (1 - routed) ** users)
    traffic = product(layers, layers, setup.widths.layers)
    traffic += product(touched, experts * routed, setup.widths.experts)
    traffic += product(parts.head, parts.head, setup.widths.head)
    token = max(parts.token_bytes, _CHEAPEST_VALUE * 2 * parts.kv_heads * shape.head_size)
    token = parts.token_bytes if shape.latent else token
    seconds = 0.0
    for block in shape.blocks:
        cached = token * min(block.window or load.context, load.context)
        read = 2 * block.state_bytes / setup.tensor_ranks or cached  # a state is written too
        traffic += users * read / device.efficiency
        seconds += device.block + device.experts * bool(block.expert)
        seconds += device.recurrence * bool(block.state_bytes)
        seconds += _ALL_REDUCES * (setup.tensor_ranks > 1)
    seconds += traffic / machine.bandwidth
    misses = (1 - resident) / (1 + _REUSE * resident / users)
    seconds += touched * misses / (_FAST_LINK if machine.bandwidth > 1.7e12 else _LINK)
    host = device.host + device.user * users + device.states * shape.is_recurrent
    return max(seconds, host) if machine.is_gpu else seconds + host
