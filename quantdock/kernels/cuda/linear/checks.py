"""What the CUDA kernel can run, and the checks on every call's arguments."""

from functools import lru_cache

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.kernels.base import DECODED_WIDTHS, DENSE_BITS
from quantdock.kernels.cuda.linear import tiles
from quantdock.kernels.cuda.linear.exl3 import padded_layout
from quantdock.kernels.cuda.linear.launches import Tiled
from quantdock.kernels.cuda.linear.tiles import Encoding
from quantdock.kernels.cuda.linear.transform import MAX_SPAN, padded_columns
from quantdock.kernels.cuda.runtime import driver
from quantdock.kernels.cuda.runtime.driver import Gpu
from quantdock.weight import AFFINE, BUTTERFLY, OFFSETS, SMALL_BLOCKS, Layout
from quantdock.weight.rotation import TAPS

OLDEST_CAPABILITY = 75
CONSTANT_BYTES = 32
CACHED_TENSORS = 2  # the codes and the groups
_WIDTHS = DECODED_WIDTHS | {AFFINE: (*DECODED_WIDTHS[AFFINE], DENSE_BITS), OFFSETS: range(2, 7)}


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
    if layout.bits not in _WIDTHS.get(layout.decoding, ()):
        return f"it has no {layout.bits}-bit decoder for this format"
    if tiles.stored_group(layout) < tiles.STEP_COLUMNS:
        return f"group size {layout.group_size} is not a multiple of {tiles.STEP_COLUMNS}"
    if layout.rotation == BUTTERFLY and layout.group_size > MAX_SPAN:
        return f"a butterfly over {layout.group_size} inputs is wider than {MAX_SPAN}"
    return None


@lru_cache(maxsize=1024)
def _expected(
    layout: Layout,
    dtype: torch.dtype,
    storage: tuple[torch.dtype, int, int],
    stack: tuple[int, ...],
    gpu: Gpu,
) -> tuple[Encoding, list[tuple[int, tuple[int, ...], torch.dtype]]]:
    """The place in ``Tiled``, the shape and the dtype of each tensor that will be read."""
    if reason := gpu_refusal(gpu.capability, dtype) or layout_refusal(layout, dtype):
        raise QuantdockError(f"the cuda kernel cannot run this layer: {reason}")
    if layout.columns != layout.in_features and not layout.has_gather:
        raise QuantdockError(
            f"{layout.columns} columns need a gather to read {layout.in_features} inputs"
        )
    encoding, counts = Encoding.of(layout, *storage), tiles.tile_counts(layout)
    expected: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "codes": ((*counts, encoding.code_bytes), torch.uint8),
        "groups": ((*counts, encoding.group_bytes), torch.uint8),
        "constants": ((CONSTANT_BYTES,), torch.uint8),
    }
    columns = padded_columns(layout)
    if encoding.is_fp4 or layout.has_trellis:
        expected["divisors"] = (counts[0], tiles.TILE_ROWS), torch.float32
    if layout.has_gather:
        expected["gather"] = (columns,), torch.int32
    if layout.rotation == BUTTERFLY:
        expected["factors"] = (columns,), torch.float32
    if layout.rotation == SMALL_BLOCKS:
        expected["factors"] = (columns, TAPS), torch.float32
        expected["first"] = (columns,), torch.int32
    return encoding, [
        (Tiled._fields.index(name), stack + shape, kind) for name, (shape, kind) in expected.items()
    ]


def check_layer(
    x: Tensor,
    layer: Tiled,
    layout: Layout,
    stack: tuple[int, ...],
    rounding: int,
    slots: Tensor | None = None,
) -> tuple[Gpu, Encoding]:
    """The kernels trust their arguments, so everything that they will read is checked here."""
    if not x.is_cuda:
        raise QuantdockError(
            f"the cuda kernel got inputs on {x.device}: move them to the layer's GPU"
        )
    gpu = driver.gpu_at(x.get_device())
    encoding, expected = _expected(padded_layout(layer, layout), x.dtype, layer.storage, stack, gpu)
    if layer.picks.numel():
        check_tensor("picks", layer.picks, (*stack, layout.out_features), torch.int64, gpu.ordinal)
    if rounding:
        rows = *stack, layer.codes.shape[-3], tiles.TILE_ROWS
        check_tensor("multipliers", layer.multipliers, rows, torch.float32, gpu.ordinal)
    if slots is not None:
        check_tensor("slots", slots, stack, torch.int32, gpu.ordinal)
    for place, shape, dtype in expected:
        tensor = layer[place]
        if slots is not None and place < CACHED_TENSORS:  # the last shows a misaligned stride too
            tensor, shape = tensor[-1], shape[1:]
        check_tensor(Tiled._fields[place], tensor, shape, dtype, gpu.ordinal)
        if tensor.data_ptr() % 16 and tensor is not layer.constants:
            raise QuantdockError(
                f"the cuda kernel needs its {Tiled._fields[place]} aligned to 16 bytes"
            )
    return gpu, encoding


def check_tensor(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, index: int
) -> None:
    found = tensor.shape, tensor.dtype, tensor.get_device(), tensor.is_contiguous()
    if found != (shape, dtype, index, True):
        raise QuantdockError(
            f"the cuda kernel needs its {name} as contiguous {dtype} {list(shape)} on "
            f"cuda:{index}, and got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
