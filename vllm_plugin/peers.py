"""vLLM's own GPU kernels on our weights, with their zero points and act-order."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantdock.bench.kernels import DECODE, PREFILL, Run, on_kernel
from quantdock.weight import Layout, Weight, gather_inputs
from quantdock.weight.packing import pack_bits


class VllmKernel(ABC):
    """``pack`` and ``multiply`` as our kernels have them."""

    @abstractmethod
    def prepare(self, weight: Weight, zeros: Tensor, dtype: torch.dtype) -> list[Tensor]: ...

    @abstractmethod
    def run(self, x: Tensor, tensors: Sequence[Tensor], layout: Layout) -> Tensor: ...

    def pack(self, weight: Weight, dtype: torch.dtype) -> list[Tensor]:
        if weight.zeros is None or weight.rotation or int(weight.zeros.max()) >> weight.bits:
            raise ValueError("vLLM's kernels need zero points within the range of the codes")
        gather = weight.zeros.new_empty(0) if weight.gather is None else weight.gather
        return [gather, *self.prepare(weight, weight.zeros.int(), dtype)]

    def multiply(
        self, x: Tensor, packed: Sequence[Tensor], layout: Layout, bias: Tensor | None
    ) -> Tensor:
        if layout.has_gather:
            x = gather_inputs(x, packed[0])
        y = self.run(x, packed[1:], layout)
        return y if bias is None else y.add_(bias)


def _unsigned_type(bits: int) -> Any:
    from vllm.scalar_type import ScalarType

    return ScalarType.uint(bits, None)


class Humming(VllmKernel):
    def __init__(self) -> None:
        # Humming describes a layer in an object, which an operator cannot carry.
        self.settings: dict[tuple[Layout, torch.dtype, torch.device], tuple[Any, str | None]] = {}

    def tuning(self, config: Any) -> str | None:
        """Humming's kernels for each batch size; None leaves the choice to it."""
        return None

    def prepare(self, weight: Weight, zeros: Tensor, dtype: torch.dtype) -> list[Tensor]:
        from humming.layer import HummingLayer

        bits, device = weight.bits, weight.codes.device
        schema = {"dtype": f"uint{bits}", "group_size": weight.group_size, "has_zero_point": True}
        layer = HummingLayer(weight.out_features, weight.columns, schema, torch_dtype=dtype)
        layer.to(device).load_from_tensors(
            {
                "weight": pack_bits(weight.codes, bits),
                "weight_scale": weight.scales.to(dtype),
                "zero_point": pack_bits(zeros.T.contiguous(), bits).T.contiguous(),
            }
        )
        layer.transform()
        config = layer.humming_config
        self.settings[weight.layout, dtype, device] = config, self.tuning(config)
        return [layer.weight.data, layer.weight_scale.data, layer.zero_point.data, layer.locks]

    def run(self, x: Tensor, tensors: Sequence[Tensor], layout: Layout) -> Tensor:
        from humming.forward import humming_forward

        config, tuning = self.settings[layout, x.dtype, x.device]
        y: Tensor = humming_forward(config, x, *tensors[:3], locks=tensors[3], tuning_config=tuning)
        return y


class Marlin(VllmKernel):
    def prepare(self, weight: Weight, zeros: Tensor, dtype: torch.dtype) -> list[Tensor]:
        from vllm import _custom_ops as ops
        from vllm.model_executor.layers.quantization.utils import marlin_utils

        (n, k), bits, size = weight.codes.shape, weight.bits, weight.group_size
        return [
            ops.gptq_marlin_repack(pack_bits(weight.codes, bits).T.contiguous(), k, n, bits),
            marlin_utils.marlin_permute_scales(weight.scales.T.to(dtype), k, n, size),
            marlin_utils.marlin_zero_points(zeros.T, k // size, n, bits),
            marlin_utils.marlin_make_workspace_new(zeros.device),
        ]

    def run(self, x: Tensor, tensors: Sequence[Tensor], layout: Layout) -> Tensor:
        from vllm import _custom_ops as ops

        codes, scales, zeros, locks = tensors
        kind, sizes = _unsigned_type(layout.bits), (len(x), layout.out_features, layout.columns)
        y: Tensor = ops.marlin_gemm(
            x, None, codes, None, scales, None, zeros, locks, kind, *sizes, use_fp32_reduce=True
        )
        return y


class Machete(VllmKernel):
    def prepare(self, weight: Weight, zeros: Tensor, dtype: torch.dtype) -> list[Tensor]:
        from vllm import _custom_ops as ops

        words, kind = pack_bits(weight.codes, weight.bits), _unsigned_type(weight.bits)
        scales, offsets = weight.scales, -weight.scales.float() * zeros
        return [
            ops.machete_prepack_B(words.T, dtype, kind, dtype),
            *(values.T.to(dtype).contiguous() for values in (scales, offsets)),
        ]

    def run(self, x: Tensor, tensors: Sequence[Tensor], layout: Layout) -> Tensor:
        from vllm import _custom_ops as ops

        codes, scales, offsets = tensors
        y: Tensor = ops.machete_mm(
            x, codes, _unsigned_type(layout.bits), None, scales, offsets, layout.group_size
        )
        return y


class _HummingForTimedBatches(Humming):
    def tuning(self, config: Any) -> str:
        """Humming's own choices, without compiling those for batch sizes that are not timed."""
        from humming.tune import get_heuristics_config

        ranges = get_heuristics_config(config)
        return json.dumps([r for r in ranges if any(r[0] < m <= r[1] for m in DECODE + PREFILL)])


def exllama(weight: Weight, dtype: torch.dtype) -> tuple[Run, list[Tensor]]:
    from vllm import _custom_ops as ops

    assert weight.zeros is not None
    bits = weight.bits
    codes = pack_bits(weight.codes, bits).T.contiguous()
    ops.gptq_shuffle(codes, bits)
    tensors = [codes, pack_bits(weight.zeros.T.contiguous(), bits), weight.scales.T.contiguous()]
    return lambda x, tensors: ops.gptq_gemm(x, *tensors, True, True, bits), tensors


HUMMING, MARLIN, MACHETE = Humming(), Marlin(), Machete()
# With exllama, the quantdock.peers entry points.
humming, marlin, machete = (
    partial(on_kernel, kernel) for kernel in (_HummingForTimedBatches(), MARLIN, MACHETE)
)
