"""The time in which the GPU is busy inside vLLM, by torch's profiler."""

from collections import Counter
from importlib.metadata import entry_points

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


def other_plugins() -> str:
    """For VLLM_PLUGINS, in an engine that runs without quantdock."""
    return ",".join(entry_points(group="vllm.general_plugins").names - {"quantdock"})
