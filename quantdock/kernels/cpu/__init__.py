"""The CPU kernel. ``FAST`` rounds activations to int8, or for EXL3 to int16; ``EXACT`` does not."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantdock.kernels.base import DECODED_WIDTHS, Kernel, Unpacked, check_codebook
from quantdock.kernels.cpu.exl3 import pack_exl3, unpack_exl3
from quantdock.kernels.cpu.fields import FLOAT_TYPES, Fields, array, rows
from quantdock.kernels.cpu.library import library
from quantdock.kernels.cpu.tiling import BLOCK, pack_layer, unpack_layer
from quantdock.weight import BUTTERFLY, Layout, Weight
from quantdock.weight.exl3 import Exl3Weight


class CpuKernel(Kernel):
    def __init__(self, name: str, exact: bool) -> None:
        self.name, self._exact = name, exact

    def refusal(self, layout: Layout, device: torch.device, dtype: torch.dtype) -> str | None:
        if dtype not in FLOAT_TYPES:
            return f"it takes float32, float16 or bfloat16 activations, not {dtype}"
        if layout.bits not in DECODED_WIDTHS.get(layout.decoding, ()):
            return f"it has no {layout.bits}-bit decoder for this format"
        if layout.rotation == BUTTERFLY and layout.group_size < BLOCK:
            return f"its butterfly needs groups of {BLOCK} or more, not {layout.group_size}"
        try:
            library()
        except OSError as error:
            return f"reinstall quantdock with GCC or Clang at hand to build it ({error})"
        return None

    def pack(self, weight: Weight, dtype: torch.dtype) -> list[Tensor]:
        check_codebook(weight)
        return [pack_exl3(weight) if isinstance(weight, Exl3Weight) else pack_layer(weight)]

    def unpack(self, packed: Sequence[Tensor], layout: Layout) -> Unpacked:
        return (unpack_exl3 if layout.is_exl3 else unpack_layer)(packed[0], layout)

    def linear_fields(self, layer: Tensor, bias: Tensor | None) -> Fields:
        bias_row = None if bias is None else bias[None]
        return *array(layer, torch.uint8), self._exact, *rows(bias_row)

    def multiply(
        self, x: Tensor, packed: Sequence[Tensor], layout: Layout, bias: Tensor | None
    ) -> Tensor:
        y = x.new_empty(x.shape[0], layout.out_features)
        bias = None if bias is None else bias.contiguous()
        library().call("multiply", *self.linear_fields(packed[0], bias), *rows(x), *rows(y))
        return y

    def looks_up(self, layout: Layout) -> bool:
        return not (layout.has_gather or layout.rotation or layout.has_trellis)

    def look_up(
        self, token_ids: Tensor, packed: Sequence[Tensor], layout: Layout, dtype: torch.dtype
    ) -> Tensor:
        y = token_ids.new_empty(len(token_ids), layout.in_features, dtype=torch.float32)
        ids = array(token_ids, torch.int64)
        library().call("look_up", *array(packed[0], torch.uint8), *ids, *rows(y))
        return y.to(dtype)

    def multiply_routed(
        self,
        x: Tensor,
        experts: Tensor,
        stacked: Sequence[Tensor],
        layout: Layout,
        slots: Tensor | None = None,
    ) -> Tensor:
        (tokens, top_k), (count, layer_bytes) = experts.shape, stacked[0].shape
        experts, y = experts.int().contiguous(), x.new_zeros(tokens * top_k, layout.out_features)
        first = array(stacked[0], torch.uint8)[0], layer_bytes, self._exact, *rows(None)
        routing = count, array(experts, torch.int32)[0], tokens, top_k
        library().call("multiply_routed", *first, *rows(x), *rows(y), *routing)
        return y.view(tokens, top_k, layout.out_features)


FAST = CpuKernel("cpu", exact=False)
EXACT = CpuKernel("cpu-exact", exact=True)
