"""The CPU kernel. ``FAST`` rounds activations to int8 in blocks of 32; ``EXACT`` keeps float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.kernels.base import Kernel
from quantdock.kernels.cpu.library import FLOAT_TYPES, library
from quantdock.kernels.cpu.tiling import BLOCK, pack_layer, unpack_layer
from quantdock.weight import BUTTERFLY, Layout, Weight


class CpuKernel(Kernel):
    def __init__(self, name: str, exact: bool) -> None:
        self.name, self._exact = name, exact

    def refusal(self, layout: Layout, device: torch.device, dtype: torch.dtype) -> str | None:
        if dtype not in FLOAT_TYPES:
            return f"it takes float32, float16 or bfloat16 activations, not {dtype}"
        if layout.bits not in ((2, 3, 4) if layout.has_codebook else (2, 3, 4, 8)):
            return f"it has no {layout.bits}-bit decoder for this format"
        if layout.rotation == BUTTERFLY and layout.group_size < BLOCK:
            return f"its butterfly needs groups of {BLOCK} or more, not {layout.group_size}"
        try:
            library()
        except OSError as error:
            return f"reinstall quantdock with GCC or Clang at hand to build it ({error})"
        return None

    def pack(self, weight: Weight, dtype: torch.dtype) -> list[Tensor]:
        return [pack_layer(weight)]

    def unpack(
        self, packed: Sequence[Tensor], layout: Layout
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        _check_memory(packed[0])
        return unpack_layer(packed[0], layout)

    def multiply(
        self, x: Tensor, packed: Sequence[Tensor], layout: Layout, bias: Tensor | None
    ) -> Tensor:
        layer, (tokens, inputs) = packed[0], x.shape
        _check_memory(x, layer)
        y = x.new_empty(tokens, layout.out_features)
        bias_fields = 0, 0, 0
        if bias is not None:
            bias = bias.contiguous()
            _check_memory(bias)
            bias_fields = bias.data_ptr(), bias.numel(), FLOAT_TYPES.get(bias.dtype, -1)
        library().call(
            "multiply",
            *(layer.data_ptr(), layer.nbytes),
            *(x.data_ptr(), tokens, inputs, FLOAT_TYPES.get(x.dtype, -1)),
            *(y.data_ptr(), layout.out_features, self._exact),
            *bias_fields,
        )
        return y

    def multiply_routed(
        self, x: Tensor, experts: Tensor, stacked: Sequence[Tensor], layout: Layout
    ) -> Tensor:
        layers, (tokens, inputs), experts = stacked[0], x.shape, experts.int().contiguous()
        _check_memory(x, layers, experts)
        (count, layer_bytes), (rows, top_k) = layers.shape, experts.shape
        y = x.new_zeros(rows, top_k, layout.out_features)
        library().call(
            "multiply_routed",
            *(layers.data_ptr(), layer_bytes),
            *(x.data_ptr(), tokens, inputs, FLOAT_TYPES.get(x.dtype, -1)),
            *(y.data_ptr(), layout.out_features, self._exact),
            *(count, experts.data_ptr(), rows, top_k),
        )
        return y


def _check_memory(*tensors: Tensor) -> None:
    """What the native side cannot see from an address."""
    for tensor in tensors:
        if not (tensor.is_cpu and tensor.is_contiguous()):
            raise QuantdockError(
                f"the CPU kernel needs contiguous CPU tensors, got strides {tensor.stride()} "
                f"on {tensor.device}"
            )


FAST = CpuKernel("cpu", exact=False)
EXACT = CpuKernel("cpu-exact", exact=True)
