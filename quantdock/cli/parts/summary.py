"""What ``quantdock inspect`` reports."""

import shlex
from collections import Counter
from typing import Any

import torch

from quantdock.checkpoint.read.architecture import check_against_model
from quantdock.checkpoint.read.overview import Sizes
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.kernels import choose_kernel


def summarize(checkpoint: Checkpoint, source: str, device: torch.device) -> dict[str, Any]:
    """Reads every tensor, so a checkpoint that passes here holds no damage that we can detect."""
    check_against_model(checkpoint)
    checkpoint.check_dense_values()
    spec, sizes = checkpoint.spec, Sizes.of(checkpoint)
    summary = {
        "format": spec.format if spec else "dense",
        "description": checkpoint.describe(),
        "dense_bytes": sizes.dense_bytes,
        "total_bytes": sizes.total_bytes,
    }
    if spec is None:
        return summary | {"serve": shlex.join(["vllm", "serve", source])}
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    layouts = (checkpoint.weight(name, device).layout for name in checkpoint.layers)
    kernels = Counter(choose_kernel(layout, device, dtype).name for layout in layouts)
    has_none = spec.rotation or spec.format in ("exl3", "gguf")
    zero_points = None if has_none else checkpoint.zero_points
    return summary | {
        "bits": spec.bits,
        "group_size": spec.group_size,
        "act_order": checkpoint.has_act_order,
        "bits_per_weight": round(sizes.bits_per_weight, 3),
        "saving": round(sizes.saving, 4),
        "packed_layers": len(checkpoint.layers),
        "packed_bytes": sizes.packed_bytes,
        "zero_points": zero_points and zero_points.convention,
        "zero_points_evidence": zero_points and zero_points.evidence,
        "device": device.type,
        "kernel": "+".join(name for name, _ in kernels.most_common()),
        "serve": shlex.join(["vllm", "serve", source, "--quantization", spec.method]),
    }
