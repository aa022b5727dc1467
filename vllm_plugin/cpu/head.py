"""Beside packed layers, a small model's dense output head is most of what a token reads."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_pp_group

from quantdock.kernels.cpu.dense import multiply_dense, narrow
from vllm_plugin.speed.draft_heads import output_heads


def narrow_heads(model: nn.Module) -> None:
    """Multiply by each dense head in the 16 bits that its file had, which changes no weight."""
    for head in output_heads(model) if get_pp_group().is_last_rank else ():
        weight = getattr(head, "weight", None)
        if weight is None or weight.ndim != 2:
            continue
        head.cpu_linear = nn.functional.linear  # in place of a copy of earlier weights
        if weight.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported():
            continue  # torch has instructions for it there
        if weight.is_floating_point() and (narrowed := narrow(weight.data)) is not None:
            head.cpu_linear = _multiplier(narrowed)  # vLLM's hook for a dense layer on the CPU


def _multiplier(narrowed: Tensor) -> Any:
    return lambda x, weight, bias: multiply_dense(x, narrowed, bias)
