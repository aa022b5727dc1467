"""vLLM's own FP8 kernels, each as a function that also rounds its inputs, and its weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantdock.weight.floats import E4M3

Prepared = tuple[Callable[..., Tensor], list[Tensor]]
BLOCK = 128


def _rounded(matrix: Tensor, axes: tuple[int, ...]) -> list[Tensor]:
    scales = matrix.abs().amax(axes, keepdim=True).float() / torch.finfo(E4M3).max
    return [(matrix / scales).to(E4M3), scales]


def cutlass(matrix: Tensor) -> Prepared:
    """A scale for each output and each token, as ``--quantization fp8`` runs."""
    from vllm import _custom_ops as ops

    def run(x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        codes, steps = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        y: Tensor = ops.cutlass_scaled_mm(codes, tensors[0].T, steps, tensors[1].T, x.dtype)
        return y

    return run, _rounded(matrix, (1,))


def cublas(matrix: Tensor) -> Prepared:
    """One scale for the weights, and a fixed one for inputs of unit size."""
    from vllm import _custom_ops as ops

    step = matrix.new_full((1,), 1 / 64, dtype=torch.float32)

    def run(x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        codes, _ = ops.scaled_fp8_quant(x, step)
        return torch._scaled_mm(codes, tensors[0].T, step, tensors[1][0], out_dtype=x.dtype)

    return run, _rounded(matrix, (0, 1))


def triton_experts(first: Tensor, down: Tensor, *, by_block: bool) -> Prepared:
    """vLLM's choice on Hopper, with a scale for each block of 128 x 128 or for each matrix."""
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    def rounded(stack: Tensor) -> list[Tensor]:
        if not by_block:
            codes, scales = _rounded(stack, (1, 2))
            return [codes, scales.flatten()]
        codes, scales = _rounded(stack.unflatten(2, (-1, BLOCK)).unflatten(1, (-1, BLOCK)), (2, 4))
        return [codes.view(stack.shape), scales.squeeze(2, 4)]

    def run(x: Tensor, ids: Tensor, shares: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        blocks = [BLOCK, BLOCK] if by_block else None
        config = fp8_w8a8_moe_quant_config(*tensors[1::2], block_shape=blocks)
        y: Tensor = fused_experts(x, *tensors[::2], shares, ids, quant_config=config)
        return y

    return run, rounded(first) + rounded(down)


def cutlass_experts(first: Tensor, down: Tensor) -> Prepared:
    """Its choice where each output and each token has a scale."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.cutlass_moe import run_cutlass_moe_fp8

    count, hidden, inner = down.shape
    strides = [torch.full((count,), n, device="cuda") for n in (hidden, inner, 2 * inner, hidden)]

    def run(x: Tensor, ids: Tensor, shares: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        y = torch.empty_like(x)
        codes, steps = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        spaces = [x.new_empty(ids.numel(), max(2 * inner, hidden)) for _ in range(2)]
        operands: list[Any] = [y, codes, *tensors[::2], ids, MoEActivation.SILU, count, None]
        operands += [*tensors[1::2], steps, None, *strides, *spaces, None, x.dtype]
        run_cutlass_moe_fp8(*operands, True, True, False, shares, None)
        return y

    return run, _rounded(first, (2,)) + _rounded(down, (2,))
