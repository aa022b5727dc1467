"""Beside packed layers, a small model's dense output head is most of what a token reads."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from quantdock.kernels.cpu.dense import multiply_dense, narrow


def narrow_heads(model: nn.Module) -> None:
    """Multiply by each dense head in the 16 bits that its file had, which changes no weight."""
    for head in model.modules():
        weight = getattr(head, "weight", None)
        if not isinstance(head, ParallelLMHead) or weight is None or weight.ndim != 2:
            continue
        if weight.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported():
            continue  # torch has instructions for it there
        if weight.is_floating_point() and (narrowed := narrow(weight.data)) is not None:
            head.cpu_linear = _product(narrowed)  # vLLM's hook for a dense product on the CPU


def _product(narrowed: Tensor) -> Any:
    return lambda x, weight, bias: multiply_dense(x, narrowed, bias)
