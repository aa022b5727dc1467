"""The launch of search.cu."""

from functools import cache

import torch
from torch import Tensor

from quantdock.kernels.cuda.runtime.compiler import Variant
from quantdock.kernels.cuda.runtime.driver import Function, Gpu, gpu_at


@cache
def _function(gpu: Gpu, bits: int) -> Function:
    return Function(Variant("search.cu", "quantdock_search", (bits,)), gpu, most_shared_memory=True)


def search_on_gpu(
    bits: int, targets: Tensor, coupling: Tensor, emphasis: Tensor, levels: Tensor
) -> Tensor:
    codes = torch.empty_like(targets, dtype=torch.uint8)
    _function(gpu_at(targets.get_device()), bits).launch(
        (len(targets), 1, 1),
        len(levels) >> bits,
        (targets, coupling.half(), emphasis, levels, codes),
        (),
        overlap=False,
    )
    return codes
