"""What ``quantdock inspect`` reports."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch

from quantdock.checkpoint.config.reading import read_spec
from quantdock.checkpoint.read.architecture import check_against_model
from quantdock.checkpoint.read.overview import Sizes, refusals_of_engines_alone
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.hosting.plan import Device
from quantdock.kernels import choose_kernel
from quantdock.kernels.base import dense_layout


def summarize(checkpoint: Checkpoint, device: torch.device) -> dict[str, Any]:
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
        return summary
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    layouts = (checkpoint.weight(name, device).layout for name in checkpoint.layers)
    kernels = Counter(choose_kernel(layout, device, dtype).name for layout in layouts)
    has_none = spec.rotation or spec.format in ("exl3", "gguf")
    zero_points = None if has_none else checkpoint.zero_points
    return summary | {
        "bits": spec.bits,
        "group_size": spec.group_size,
        "widths": sorted({layer.stored_bits for layer in checkpoint.layers.values()}),
        "group_sizes": checkpoint.group_sizes,
        "act_order": checkpoint.has_act_order,
        "bits_per_weight": round(sizes.bits_per_weight, 3),
        "saving": round(sizes.saving, 4),
        "packed_layers": len(checkpoint.layers),
        "packed_bytes": sizes.packed_bytes,
        "zero_points": zero_points and zero_points.convention,
        "zero_points_evidence": zero_points and zero_points.evidence,
        "device": device.type,
        "kernel": "+".join(name for name, _ in kernels.most_common()),
        "needs_quantdock": refusals_of_engines_alone(checkpoint),
    }


def kernel_on(
    folder: Path, checkpoint: Checkpoint | None, capability: str, dtype_name: str
) -> tuple[str | None, str]:
    """For a GPU that is not here, with the reason. Layers count only if their files are here."""
    from quantdock.kernels.cuda.linear.checks import gpu_refusal, layout_refusal

    if checkpoint:
        kinds = {(i.bits, i.group_size, i.decoding): n for n, i in checkpoint.layers.items()}
        layouts = [checkpoint.weight(name).layout for name in kinds.values()]
    else:
        layouts = [dense_layout(128, 128)] if read_spec(folder) else []
    if not layouts:
        return None, "the model has no packed layers"
    ((major, minor),), dtype = Device.nvidia(capability).capabilities, getattr(torch, dtype_name)
    reasons = [gpu_refusal(10 * major + minor, dtype) or layout_refusal(x, dtype) for x in layouts]
    if reason := next(filter(None, reasons), None):
        kernel = "reference" if all(reasons) else "cuda+reference"
        return kernel, f"the reference is slow, and stands in for cuda because {reason}"
    return "cuda", f"quantdock's own, which multiplies the packed weights in {dtype_name}"
