"""The fused kernel for NVIDIA GPUs from Turing on: it checks a call and picks the launches."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.kernels.base import Kernel
from quantdock.kernels.cuda import driver, launches, tiles
from quantdock.kernels.cuda.compiler import known_capabilities
from quantdock.kernels.cuda.driver import Gpu
from quantdock.kernels.cuda.launches import Packed, Routing, is_aligned
from quantdock.kernels.cuda.schedule import choose_schedule, expands
from quantdock.kernels.cuda.tiles import TILE_ROWS, Encoding
from quantdock.kernels.cuda.transform import MAX_SPAN, pad_table, padded_columns
from quantdock.kernels.reference import pack_transform
from quantdock.weight import BUTTERFLY, MAX_LEVEL, NO_ROTATION, SMALL_BLOCKS, Layout, Weight
from quantdock.weight.rotation import TAPS

OLDEST_CAPABILITY = 75
_MAX_EXPERTS = 4096  # route.cu counts them in shared memory
_MAX_ROWS = 1 << 18  # in one launch; a grid is at most 65,535 batches deep
_EXPANDED_AT_ONCE = 1 << 26  # weights; bounds the dense scratch
_CONSTANT_BYTES = 20


def gpu_refusal(capability: int, dtype: torch.dtype) -> str | None:
    found = f"this GPU has {capability // 10}.{capability % 10}"
    if capability < OLDEST_CAPABILITY:
        return f"it needs compute capability 7.5 or later, and {found}"
    if dtype == torch.bfloat16 and capability < 80:
        return f"bfloat16 needs compute capability 8.0, and {found}: use float16"
    return None


def layout_refusal(layout: Layout, dtype: torch.dtype) -> str | None:
    if dtype not in (torch.float16, torch.bfloat16):
        return f"it takes float16 or bfloat16 activations, not {dtype}"
    if layout.bits not in ((2, 3, 4) if layout.has_codebook else (2, 3, 4, 8)):
        return f"it has no {layout.bits}-bit decoder"
    if tiles.stored_group(layout) < tiles.STEP_COLUMNS:
        return f"group size {layout.group_size} is not a multiple of {tiles.STEP_COLUMNS}"
    if layout.rotation == BUTTERFLY and layout.group_size > MAX_SPAN:
        return f"a butterfly over {layout.group_size} inputs is wider than {MAX_SPAN}"
    return None


class CudaKernel(Kernel):
    name = "cuda"

    def refusal(self, layout: Layout, device: torch.device, dtype: torch.dtype) -> str | None:
        if torch.version.hip:
            return "it runs on NVIDIA GPUs, not under ROCm"
        major, minor = torch.cuda.get_device_capability(device)
        if reason := gpu_refusal(10 * major + minor, dtype) or layout_refusal(layout, dtype):
            return reason
        try:
            known_capabilities()
        except QuantdockError as error:
            return str(error)
        return None

    def pack(self, weight: Weight, dtype: torch.dtype) -> list[Tensor]:
        gather, factors, first = pack_transform(weight)
        gain = _gain(factors, weight.layout.rotation)
        tables = pad_table(gather, -1), pad_table(factors / gain, 0), pad_table(first, 0)
        levels = weight.codes.new_zeros(16)
        if weight.codebook is not None:
            levels[: len(weight.codebook)] = weight.codebook + (MAX_LEVEL + 1)
        constants = torch.cat([levels, gain.view(torch.uint8)])
        codes, groups = tiles.pack_codes(weight), tiles.pack_groups(weight)
        marker = weight.scales.new_empty(0)
        if codes.is_cuda:  # a launch starts on its weights without waiting for earlier kernels
            torch.cuda.current_stream(codes.device).synchronize()
        return list(Packed(codes, groups, constants, marker, *tables))

    def unpack(
        self, packed: Sequence[Tensor], layout: Layout
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        layer = Packed(*packed)
        scales, zeros = tiles.unpack_groups(layer.groups, layout, layer.scale_marker.dtype)
        return tiles.unpack_codes(layer.codes, layout), scales, zeros

    def multiply(
        self, x: Tensor, packed: Sequence[Tensor], layout: Layout, bias: Tensor | None
    ) -> Tensor:
        layer = Packed(*packed)
        gpu, encoding = _check(x, layer, layout, ())
        if bias is not None:
            bias = bias.to(x.dtype).contiguous()
            _check_tensor("bias", bias, (layout.out_features,), x.dtype, gpu.ordinal)
        tokens = x.shape[0]
        if tokens == 0:
            return x.new_empty(0, layout.out_features)
        if tokens > _MAX_ROWS:
            return torch.cat(
                [self.multiply(part, packed, layout, bias) for part in x.split(_MAX_ROWS)]
            )
        if layout.has_gather or layout.rotation or not is_aligned(x):
            x = launches.transform(gpu, x, layer, layout)
        if expands(gpu, tokens):
            return _multiply_expanded(gpu, x, layer, layout, encoding, bias)
        schedule = choose_schedule(gpu, encoding, *tiles.tile_counts(layout), tokens)
        return launches.multiply(gpu, x, layer, layout, encoding, schedule, bias)

    def multiply_routed(
        self, x: Tensor, experts: Tensor, stacked: Sequence[Tensor], layout: Layout
    ) -> Tensor:
        """Routes on the GPU, so CUDA graphs can capture it. Unknown experts give zeros."""
        layer = Packed(*stacked)
        count = layer.codes.shape[0]
        gpu, encoding = _check(x, layer, layout, (count,))
        if not 0 < count <= _MAX_EXPERTS:
            raise QuantdockError(f"the cuda kernel takes 1 to {_MAX_EXPERTS} experts, not {count}")
        tokens, top_k = x.shape[0], experts.shape[-1]
        _check_tensor("experts", experts, (tokens, top_k), torch.int32, gpu.ordinal)
        pairs = tokens * top_k
        if pairs == 0:
            return x.new_empty(tokens, top_k, layout.out_features)
        if pairs > _MAX_ROWS and tokens > 1:
            halves = zip(x.chunk(2), experts.chunk(2), strict=True)
            return torch.cat([self.multiply_routed(*half, stacked, layout) for half in halves])
        # Routing is uneven, so a batch has room for half as many again as an expert's fair share.
        busy = min(pairs, count)
        load = min(tokens, -(-3 * pairs // (2 * busy)) + 2)
        schedule = choose_schedule(gpu, encoding, *tiles.tile_counts(layout), load, busy)
        order, batches = launches.route(gpu, experts, count, schedule.block.tokens)
        routing = Routing(order, batches, top_k)
        if layout.has_gather or layout.rotation or schedule.block.tma or not is_aligned(x):
            x = launches.transform(gpu, x, layer, layout, experts, order)
            routing = Routing(order, batches, 0)
        y = launches.multiply(gpu, x, layer, layout, encoding, schedule, routing=routing)
        return y.view(tokens, top_k, layout.out_features)


def _gain(factors: Tensor, rotation: int) -> Tensor:
    """The power of two to take out of a rotation, so that its results fit float16 as x does.

    A butterfly then has room for four inputs at the very limit of float16 in one group.
    """
    if rotation == NO_ROTATION:
        return factors.new_ones(1)
    growth = 4 * factors.abs() if rotation == BUTTERFLY else factors.abs().sum(-1)
    return growth.max().clamp(min=2.0**-60).log2().ceil().exp2().view(1)


def _multiply_expanded(
    gpu: Gpu, x: Tensor, layer: Packed, layout: Layout, encoding: Encoding, bias: Tensor | None
) -> Tensor:
    y = x.new_empty(x.shape[0], layout.out_features)
    step = max(1, _EXPANDED_AT_ONCE // (TILE_ROWS * layout.columns))
    for start in range(0, len(layer.codes), step):
        outputs = slice(start * TILE_ROWS, (start + step) * TILE_ROWS)
        part = y[:, outputs]
        dense = launches.expand(gpu, layer, encoding, slice(start, start + step), x.dtype)
        torch.mm(x.detach(), dense[: part.shape[1], : x.shape[1]].T, out=part)
    return y if bias is None else y.add_(bias.detach())


@lru_cache(maxsize=1024)
def _expected(
    layout: Layout, dtype: torch.dtype, scale_type: torch.dtype, stack: tuple[int, ...], gpu: Gpu
) -> tuple[Encoding, list[tuple[int, tuple[int, ...], torch.dtype]]]:
    """The place in ``Packed``, the shape and the dtype of each tensor that will be read."""
    if reason := gpu_refusal(gpu.capability, dtype) or layout_refusal(layout, dtype):
        raise QuantdockError(f"the cuda kernel cannot run this layer: {reason}")
    if layout.columns != layout.in_features and not layout.has_gather:
        raise QuantdockError(
            f"{layout.columns} columns need a gather to read {layout.in_features} inputs"
        )
    encoding, counts = Encoding.of(layout, scale_type), tiles.tile_counts(layout)
    expected: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "codes": ((*counts, encoding.code_bytes), torch.uint8),
        "groups": ((*counts, encoding.group_bytes), torch.uint8),
        "constants": ((_CONSTANT_BYTES,), torch.uint8),
    }
    columns = padded_columns(layout)
    if layout.has_gather:
        expected["gather"] = (columns,), torch.int32
    if layout.rotation == BUTTERFLY:
        expected["factors"] = (columns,), torch.float32
    if layout.rotation == SMALL_BLOCKS:
        expected["factors"] = (columns, TAPS), torch.float32
        expected["first"] = (columns,), torch.int32
    return encoding, [
        (Packed._fields.index(name), stack + shape, kind)
        for name, (shape, kind) in expected.items()
    ]


def _check(
    x: Tensor, layer: Packed, layout: Layout, stack: tuple[int, ...]
) -> tuple[Gpu, Encoding]:
    """The kernels trust their arguments, so everything that they will read is checked here."""
    if not x.is_cuda:
        raise QuantdockError(
            f"the cuda kernel got inputs on {x.device}: move them to the layer's GPU"
        )
    gpu = driver.gpu_at(x.get_device())
    encoding, expected = _expected(layout, x.dtype, layer.scale_marker.dtype, stack, gpu)
    _check_tensor("inputs", x, (*x.shape[:1], layout.in_features), x.dtype, gpu.ordinal)
    for place, shape, dtype in expected:
        _check_tensor(Packed._fields[place], layer[place], shape, dtype, gpu.ordinal)
        if layer[place].data_ptr() % 16 and layer[place] is not layer.constants:
            raise QuantdockError(
                f"the cuda kernel needs its {Packed._fields[place]} aligned to 16 bytes"
            )
    return gpu, encoding


def _check_tensor(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, index: int
) -> None:
    if (tensor.shape, tensor.dtype, tensor.get_device()) != (
        shape,
        dtype,
        index,
    ) or not tensor.is_contiguous():
        raise QuantdockError(
            f"the cuda kernel needs its {name} as contiguous {dtype} {list(shape)} on "
            f"cuda:{index}, and got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
