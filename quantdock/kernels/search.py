"""The Viterbi search for RotorQuant's trellis codes, where the weights are."""

import torch
from torch import Tensor

from quantdock.kernels.cpu.fields import array
from quantdock.kernels.cpu.library import library


def search(
    targets: Tensor, coupling: Tensor, emphasis: Tensor, levels: Tensor, bits: int
) -> Tensor:
    """Codes for float32 ``targets`` [N, 64], in the streams' order and in units of ``levels``.

    Each stream minimises the sum of ``(emphasis[t] * missed[t]) ** 2``, where ``missed[t]`` is
    target t less its level, and ``missed[t] * coupling[t]`` is added to the later targets.
    """
    inputs = [each.contiguous() for each in (targets, coupling, emphasis, levels)]
    if targets.is_cuda and not torch.version.hip:
        return _search_on_gpu(bits, *inputs)
    inputs = [each.cpu() for each in inputs]
    codes = inputs[0].new_empty(targets.shape, dtype=torch.uint8)
    fields = (field for each in inputs for field in array(each, torch.float32))
    library().call("search", *fields, *array(codes, torch.uint8), bits, 0)
    return codes.to(targets.device)


def _search_on_gpu(
    bits: int, targets: Tensor, coupling: Tensor, emphasis: Tensor, levels: Tensor
) -> Tensor:
    from quantdock.kernels.cuda.runtime.driver import function_of, gpu_at

    codes = torch.empty_like(targets, dtype=torch.uint8)
    function_of(gpu_at(targets.get_device()), "search.cu", bits).launch(
        (len(targets), 1, 1),
        len(levels) >> bits,
        (targets, coupling.half(), emphasis, levels, codes),
        (),
        overlap=False,
    )
    return codes
