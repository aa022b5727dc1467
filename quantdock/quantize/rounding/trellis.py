"""Trellis codes with error feedback: minimise ``(W - Q) H (W - Q)^T``, one stream at a time.

Between streams the feedback is GPTQ's. Inside one, every path of the Viterbi search carries its
own errors forward, so it loses nothing by choosing 64 codes together.
"""

import torch
from torch import Tensor

from quantdock.kernels.search import search
from quantdock.quantize.rounding.grid import storable
from quantdock.weight import Weight
from quantdock.weight.rotation import Rotation
from quantdock.weight.trellis import (
    LEVELS_PER_DEVIATION,
    STREAM,
    levels_of_streams,
    levels_of_windows,
    swap_order,
    trellis_codebook,
)


def round_streams(weight: Tensor, hessian: Tensor, bits: int, rotation: Rotation) -> Weight:
    """``hessian`` is positive definite. Both matrices are in the rotated basis already."""
    codebook = trellis_codebook(bits).to(weight.device)
    levels = levels_of_windows(codebook, bits)
    scales = storable(weight.square().mean(1, keepdim=True).sqrt() / LEVELS_PER_DEVIATION[bits])
    order = _sweep_order(hessian)
    backwards = order.flip(0)
    factor = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
    feedback = factor / factor.diagonal()  # of each row's error into the later columns
    wanted = weight[:, order] / scales
    errors, codes = torch.empty_like(wanted), torch.empty_like(wanted, dtype=torch.uint8)
    identity = torch.eye(STREAM, device=weight.device)
    for start in range(0, len(order), STREAM):
        span = slice(start, start + STREAM)
        # The search feeds back what it misses of a target, where `feedback` takes whole errors.
        inverse = torch.linalg.solve_triangular(feedback[span, span], identity, upper=True)
        targets = wanted[:, span] + errors[:, :start] @ feedback[:start, span] @ inverse
        emphasis = factor.diagonal()[span] / factor.diagonal()[span].max()
        codes[:, span] = search(targets, identity - inverse, emphasis, levels, bits)
        errors[:, span] = wanted[:, span] - levels_of_streams(codes[:, span], codebook, bits)
    columns = order.argsort()
    scales = _refitted(weight, (wanted - errors)[:, columns], hessian, scales).half()
    shape = bits, rotation.group_size, len(order)
    return Weight(*shape, codes[:, columns], scales, codebook=codebook, rotation=rotation)


def _sweep_order(hessian: Tensor) -> Tensor:
    """The streams that matter most go first, when the most columns are left to make up for them."""
    columns = swap_order(torch.arange(len(hessian), device=hessian.device)).view(-1, STREAM)
    return columns[
        hessian.diagonal()[columns].sum(1).argsort(descending=True, stable=True)
    ].flatten()


def _refitted(weight: Tensor, levels: Tensor, hessian: Tensor, scales: Tensor) -> Tensor:
    """With the levels held, each row's least-squares scale."""
    weighted = levels @ hessian
    best = (weighted * weight).sum(1, keepdim=True) / (weighted * levels).sum(1, keepdim=True)
    return storable(best.nan_to_num().clamp(scales / 2, scales * 2))
