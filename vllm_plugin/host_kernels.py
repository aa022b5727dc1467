"""vLLM's own GPU kernels behind our interface, for ``QUANTDOCK_KERNEL=humming|marlin|machete``.

They get our true zero points and our act-order gather, so they serve checkpoints that stock vLLM
refuses or misreads. None is a default: the fastest of them loses in docs/gpu.md's serving runs.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.kernels import register_kernel
from quantdock.kernels.base import Kernel
from quantdock.weight import Layout, Weight, gather_inputs
from quantdock.weight.packing import pack_bits
from quantdock.weight.synthetic import random_weight


def register_host_kernels() -> None:
    for name in "humming", "marlin", "machete":
        register_kernel(name, ("cuda",), f"{__name__}:{name.upper()}")


class HostKernel(Kernel):
    stacks = False
    widths: tuple[int, ...]
    group_sizes: tuple[int, ...]
    capabilities: range

    @abstractmethod
    def prepare(self, weight: Weight, zeros: Tensor, dtype: torch.dtype) -> list[Tensor]: ...

    @abstractmethod
    def run(self, x: Tensor, tensors: Sequence[Tensor], layout: Layout) -> Tensor: ...

    def is_default(self, layout: Layout, device: torch.device) -> bool:
        return False

    def refusal(self, layout: Layout, device: torch.device, dtype: torch.dtype) -> str | None:
        if reason := self._layout_refusal(layout, dtype):
            return reason
        major, minor = torch.cuda.get_device_capability(device)
        if torch.version.hip or 10 * major + minor not in self.capabilities:
            return f"it is not built for this card (compute capability {major}.{minor})"
        return _probe(self, layout.bits, layout.group_size, device, dtype)

    def _layout_refusal(self, layout: Layout, dtype: torch.dtype) -> str | None:
        if dtype not in (torch.float16, torch.bfloat16):
            return f"it takes float16 or bfloat16 activations, not {dtype}"
        if layout.has_codebook or layout.rotation:
            return "it cannot decode RotorQuant"
        if layout.bits not in self.widths or layout.group_size not in self.group_sizes:
            return f"it takes widths {self.widths} and group sizes {self.group_sizes}"
        if layout.out_features % 128 or layout.columns % 128 or layout.columns == 128:
            return "it needs outputs and inputs in multiples of 128, and more than 128 inputs"
        return None

    def pack(self, weight: Weight, dtype: torch.dtype) -> list[Tensor]:
        assert weight.zeros is not None
        if (highest := int(weight.zeros.max())) >> weight.bits:
            raise QuantdockError(
                f"kernel {self.name!r} cannot hold a zero point of {highest} in {weight.bits} "
                "bits: use kernel 'cuda'"
            )
        gather = weight.zeros.new_empty(0) if weight.gather is None else weight.gather
        return [gather, *self.prepare(weight, weight.zeros.int(), dtype)]

    def unpack(
        self, packed: Sequence[Tensor], layout: Layout
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        raise QuantdockError(
            f"a layer on kernel {self.name!r} cannot be moved or cast: use kernel 'cuda'"
        )

    def multiply(
        self, x: Tensor, packed: Sequence[Tensor], layout: Layout, bias: Tensor | None
    ) -> Tensor:
        if len(x) == 0:
            return x.new_empty(0, layout.out_features)
        if layout.has_gather:
            x = gather_inputs(x, packed[0])
        y = self.run(x, packed[1:], layout)
        return y if bias is None else y.add_(bias)


@cache
def _probe(
    kernel: HostKernel, bits: int, group_size: int, device: torch.device, dtype: torch.dtype
) -> str | None:
    """Run a small layer: a wheel may hold a kernel only as PTX that the driver is too old for."""
    weight = random_weight(256, 512, bits, group_size, device=device)
    x = torch.linspace(-1, 1, 512, dtype=dtype, device=device)[None]
    expected = x.float() @ weight.dequantize().T
    try:
        result = kernel.multiply(x, kernel.pack(weight, dtype), weight.layout, None)
        error = float((result - expected).norm() / expected.norm())
    except (ImportError, AttributeError, AssertionError, RuntimeError) as failure:
        return f"a trial run failed ({f'{type(failure).__name__}: {failure}'.splitlines()[0]})"
    return None if error < 0.02 else f"a trial run was wrong by {error:.0%}"


def _unsigned_type(bits: int) -> Any:
    from vllm.scalar_type import ScalarType

    return ScalarType.uint(bits, None)


class Humming(HostKernel):
    name = "humming"
    widths, group_sizes, capabilities = (2, 3, 4, 8), (32, 64, 128), range(75, 1000)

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


class Marlin(HostKernel):
    name = "marlin"
    widths, group_sizes, capabilities = (4,), (32, 64, 128), range(75, 1000)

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


class Machete(HostKernel):
    name = "machete"
    widths, group_sizes, capabilities = (4, 8), (64, 128), range(90, 91)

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


HUMMING, MARLIN, MACHETE = Humming(), Marlin(), Machete()
