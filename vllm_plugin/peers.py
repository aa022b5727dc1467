"""vLLM's own GPU kernels on our weights: the ``quantdock.peers`` entry points."""

import json
from collections.abc import Sequence

import torch
from torch import Tensor

from quantdock.bench.kernels import DECODE, PREFILL, Run
from quantdock.weight import Weight
from quantdock.weight.packing import pack_bits


def _zeros_of(weight: Weight) -> Tensor:
    is_transformed = weight.rotation or weight.gather is not None
    if weight.zeros is None or is_transformed or int(weight.zeros.max()) >> weight.bits:
        raise ValueError("vLLM's kernels need plain inputs, and zero points in the codes' range")
    return weight.zeros.int()


def humming(weight: Weight, dtype: torch.dtype) -> tuple[Run, list[Tensor]]:
    """Only for the batch sizes that are timed."""
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    bits, zeros = weight.bits, _zeros_of(weight)
    schema = {"dtype": f"uint{bits}", "group_size": weight.group_size, "has_zero_point": True}
    layer = HummingLayer(weight.out_features, weight.columns, schema, torch_dtype=dtype)
    layer.to(zeros.device).load_from_tensors(
        {
            "weight": pack_bits(weight.codes, bits),
            "weight_scale": weight.scales.to(dtype),
            "zero_point": pack_bits(zeros.T.contiguous(), bits).T.contiguous(),
        }
    )
    layer.transform()
    config = layer.humming_config
    ranges = get_heuristics_config(config)  # its own choices, each of which it would compile
    tuning = json.dumps([r for r in ranges if any(r[0] < m <= r[1] for m in DECODE + PREFILL)])

    def run(x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        y: Tensor = humming_forward(config, x, *tensors[:3], locks=tensors[3], tuning_config=tuning)
        return y

    return run, [layer.weight.data, layer.weight_scale.data, layer.zero_point.data, layer.locks]


def marlin(weight: Weight, dtype: torch.dtype) -> tuple[Run, list[Tensor]]:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import ScalarType

    (n, k), bits, size = weight.codes.shape, weight.bits, weight.group_size
    kind = ScalarType.uint(bits, None)

    def run(x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        codes, scales, zeros, locks = tensors
        operands = x, None, codes, None, scales, None, zeros, locks
        y: Tensor = ops.marlin_gemm(*operands, kind, len(x), n, k, use_fp32_reduce=True)
        return y

    zeros = marlin_utils.marlin_zero_points(_zeros_of(weight).T, k // size, n, bits)
    codes = ops.gptq_marlin_repack(pack_bits(weight.codes, bits).T.contiguous(), k, n, bits)
    scales = marlin_utils.marlin_permute_scales(weight.scales.T.to(dtype), k, n, size)
    return run, [codes, scales, zeros, marlin_utils.marlin_make_workspace_new(zeros.device)]


def machete(weight: Weight, dtype: torch.dtype) -> tuple[Run, list[Tensor]]:
    from vllm import _custom_ops as ops
    from vllm.scalar_type import ScalarType

    kind, size = ScalarType.uint(weight.bits, None), weight.group_size
    scales, offsets = weight.scales, -weight.scales.float() * _zeros_of(weight)
    codes = ops.machete_prepack_B(pack_bits(weight.codes, weight.bits).T, dtype, kind, dtype)
    tensors = [codes, *(values.T.to(dtype).contiguous() for values in (scales, offsets))]
    return lambda x, tensors: ops.machete_mm(x, tensors[0], kind, None, *tensors[1:], size), tensors


def exllama(weight: Weight, dtype: torch.dtype) -> tuple[Run, list[Tensor]]:
    from vllm import _custom_ops as ops

    bits, zeros = weight.bits, _zeros_of(weight)
    codes = pack_bits(weight.codes, bits).T.contiguous()
    ops.gptq_shuffle(codes, bits)
    tensors = [codes, pack_bits(zeros.T.contiguous(), bits), weight.scales.T.contiguous()]
    return lambda x, tensors: ops.gptq_gemm(x, *tensors, True, True, bits), tensors
