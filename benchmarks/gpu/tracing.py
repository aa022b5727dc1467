"""The time in which the GPU is busy inside vLLM, by torch's profiler."""

import re
from collections import Counter
from importlib.metadata import entry_points
from typing import Any

EXTENSION = f"{__name__}.Tracer"


class Tracer:
    """vLLM mixes this into its worker."""

    def start_trace(self) -> None:
        from torch.profiler import ProfilerActivity, profile

        self._trace = profile(activities=[ProfilerActivity.CUDA])
        self._trace.start()

    def busy_milliseconds(self) -> dict[str, float]:
        """By kernel. Time in which kernels overlap goes to the earlier one."""
        self._trace.stop()
        on_gpu = (event for event in self._trace.events() if event.device_type.name == "CUDA")
        busy, reached = Counter(), 0.0
        for start, end, name in sorted(
            (e.time_range.start, e.time_range.end, e.name) for e in on_gpu
        ):
            busy[name[:70]] += max(0, end - max(start, reached)) / 1e3
            reached = max(reached, end)
        return dict(busy)

    def reading_seconds(self: Any) -> float:
        """For the weights that every step reads, at the card's rated bandwidth."""
        import torch

        tensors = (*self.get_model().named_parameters(), *self.get_model().named_buffers())
        read = (each for name, each in tensors if not re.search("embed|rotary|positions", name))
        card = torch.cuda.get_device_properties()
        rated = 2e3 * card.memory_clock_rate * card.memory_bus_width / 8  # the clock is in kHz
        return float(sum(each.untyped_storage().nbytes() for each in read) / rated)


def other_plugins() -> str:
    """For VLLM_PLUGINS, in an engine that runs without quantdock."""
    return ",".join(entry_points(group="vllm.general_plugins").names - {"quantdock"})
