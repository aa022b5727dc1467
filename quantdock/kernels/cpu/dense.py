"""A float32 product with a matrix kept in 16 bits: the same numbers from half the bytes."""

import torch
from torch import Tensor

from quantdock.kernels.cpu import fields
from quantdock.kernels.cpu.library import library
from quantdock.kernels.cpu.tiling import TILE, streamed_bytes

_ROWS_AT_ONCE = 1024


def narrow(weight: Tensor) -> Tensor | None:
    """``weight`` [N, K] in a 16-bit type, if one holds it exactly and K is in whole tiles."""
    if weight.shape[1] % TILE:
        return None
    if weight.dtype in (torch.bfloat16, torch.float16):
        return weight.contiguous()
    for dtype in torch.bfloat16, torch.float16:
        if all(torch.equal(part.to(dtype).float(), part) for part in weight.split(_ROWS_AT_ONCE)):
            return streamed_bytes(2 * weight.numel()).view(dtype).view(weight.shape).copy_(weight)
    return None


def multiply_dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear`` for a weight from ``narrow``."""
    inputs = x.reshape(-1, x.shape[-1]).float().contiguous()
    y = inputs.new_empty(len(inputs), len(weight))
    library().call("multiply_dense", *fields.rows(weight), *fields.rows(inputs), *fields.rows(y))
    return (y if bias is None else y.add_(bias)).to(x.dtype).view(*x.shape[:-1], len(weight))
