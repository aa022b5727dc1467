"""A small model's step takes the host several times as long as the GPU, unless it is replayed."""

import logging
import warnings
from collections.abc import Callable

import torch

logger = logging.getLogger("quantdock")


def captured(step: Callable[[], None], device: torch.device) -> torch.cuda.CUDAGraph | None:
    """Of a ``step`` that has run before. None if it needs the host, as routing to experts does."""
    graph, mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
    capture = torch.cuda.graph(graph, stream=torch.cuda.Stream(device))
    with warnings.catch_warnings(action="ignore"), torch.cuda.device(device), capture:
        # Torch then refuses to wait for the GPU. The driver's refusal would spoil the stream.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        except RuntimeError:
            logger.debug("The step cannot be replayed", exc_info=True)
            return None
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return graph
