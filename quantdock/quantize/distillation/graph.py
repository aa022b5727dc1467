"""A small model's step takes the host several times as long as the GPU, unless it is replayed."""

import logging
import warnings
from collections.abc import Callable

import torch

logger = logging.getLogger("quantdock")


def captured(step: Callable[[], None], device: torch.device) -> torch.cuda.CUDAGraph | None:
    """Of a ``step`` that has run before. None if it needs the host, as routing to experts does."""
    graph, mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.cuda.stream(stream := torch.cuda.Stream(device)),
            torch.cuda.graph(graph, stream=stream),
        ):
            # Torch then refuses to wait for the GPU, before the driver would spoil the capture.
            torch.cuda.set_sync_debug_mode("error")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
    except RuntimeError:
        logger.debug("The step cannot be replayed", exc_info=True)
        return None
    return graph
