"""Have every GPU kernel that a model can need ready before it serves its first request."""

from typing import Any

import torch
from torch import nn

from quantdock.kernels import kernel_named
from quantdock.layers.experts import QuantExperts
from quantdock.layers.linear import KernelWeight


def compile_kernels(model: nn.Module, max_tokens: int) -> None:
    """Compile in parallel, or read from the disk cache, for batches of up to ``max_tokens``."""
    layers: dict[object, KernelWeight | QuantExperts] = {}
    for module in model.modules():
        if isinstance(module, KernelWeight | QuantExperts) and "cuda" in module.kernel:
            layers.setdefault(_signature(module), module)
    if not layers:
        return
    kernel = kernel_named("cuda")
    with torch.inference_mode(), kernel.dry_run():
        for layer in layers.values():
            _dry_run(layer, kernel.batch_sizes(max_tokens))


def _signature(layer: KernelWeight | QuantExperts) -> object:
    """Layers that agree in this use the same kernels."""
    settings = [
        [
            getattr(module, name, None)
            for name in ("layout", "dtype", "kernel", "activation", "top_k", "in_steps")
        ]
        for module in layer.modules()
    ]
    return repr((settings, [(b.shape, b.dtype, b.device) for b in layer.buffers()]))


def _dry_run(layer: KernelWeight | QuantExperts, sizes: list[int]) -> None:
    like: dict[str, Any] = {"device": next(layer.buffers()).device, "dtype": layer.dtype}
    if isinstance(layer, KernelWeight):
        inputs = [torch.empty(sizes[-1], layer.layout.in_features, **like)]
    else:
        x = torch.empty(sizes[-1], layer.in_features, **like)
        weights = x.new_zeros(len(x), layer.top_k, dtype=torch.float32)
        inputs = [x, weights.int(), weights]
    for tokens in reversed(sizes):  # so that each result fits where the last one lay
        arguments = [tensor[:tokens] for tensor in inputs]
        if isinstance(layer, QuantExperts) and layer.in_steps:
            hidden = layer.first_products(*arguments[:2])[0].contiguous()
            layer.second_product(hidden, arguments[1])
        else:
            layer.forward(*arguments)
