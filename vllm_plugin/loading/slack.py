"""While a model loads, vLLM lets a tensor take a freed block up to 20 MB larger than itself."""

import torch
from torch import nn

from quantdock.layers.experts import StackedWeight
from quantdock.layers.linear import KernelWeight

_ROUNDING = 2 << 20  # of a new block


def give_back_slack(model: nn.Module) -> None:
    """Moves such packed weights to blocks of their own size. Packing frees many larger tensors."""
    packed = (each for each in model.modules() if isinstance(each, KernelWeight | StackedWeight))
    buffers = [each for module in packed for each in module.buffers() if each.is_cuda]
    if not buffers or torch.cuda.get_allocator_backend() != "native":  # the other has no blocks
        return
    loose = {
        block["address"]: block["requested_size"]
        for segment in torch.cuda.memory_snapshot()
        for block in segment["blocks"]
        if block["size"] - block["requested_size"] > _ROUNDING
    }
    for buffer in buffers:
        if loose.get(buffer.data_ptr()) == buffer.nbytes:
            torch.cuda.empty_cache()
            buffer.data = buffer.clone()
