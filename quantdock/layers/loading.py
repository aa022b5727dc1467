"""One layer of a checkpoint as a module."""

from pathlib import Path

import torch

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.layers.linear import QuantLinear


def load_linear(
    checkpoint: str | Path,
    name: str,
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    zero_points: str | None = None,
    kernel: str | None = None,
) -> torch.nn.Module:
    """Load the packed layer ``name``, with its bias, on the fastest kernel for ``device``.

    ``dtype`` is that of the inputs: float32 on the CPU and float16 elsewhere, unless given.
    """
    source, device = Checkpoint(checkpoint, revision, zero_points), torch.device(device)
    weight, bias_name = source.weight(name, device), f"{name}.bias" if name else "bias"
    bias = source.tensor(bias_name) if bias_name in source.dense_names else None
    dtype = dtype or (torch.float32 if device.type == "cpu" else torch.float16)
    return QuantLinear([weight], bias, dtype=dtype, kernel=kernel)
