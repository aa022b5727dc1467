"""Tensors as the fields of the native structs, after the checks that an address cannot carry."""

import struct

import torch
from torch import Tensor

from quantdock.errors import QuantdockError

Fields = tuple[int, ...]

# Any other type is passed as -1, which the native side refuses.
FLOAT_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_NO_ROWS = (0, 0, 0, 0, 0)


def rows(matrix: Tensor | None) -> Fields:
    """``Rows``: a matrix whose rows are contiguous, perhaps as a batch of one."""
    if matrix is None:
        return _NO_ROWS
    (*batch, count, width), (*_, stride, step) = matrix.shape, matrix.stride()
    if not matrix.is_cpu or batch not in ([], [1]) or (step != 1 and width > 1 and count):
        raise unusable(matrix, "contiguous rows")
    return matrix.data_ptr(), FLOAT_TYPES.get(matrix.dtype, -1), count, width, stride


def array(values: Tensor | None, dtype: torch.dtype) -> Fields:
    """An address and a length."""
    if values is None:
        return 0, 0
    if not (values.is_cpu and values.dtype == dtype and values.is_contiguous()):
        raise unusable(values, f"contiguous {dtype}")
    return values.data_ptr(), values.numel()


def double(value: float) -> int:
    return int.from_bytes(struct.pack("<d", value), "little", signed=True)


def unusable(tensor: Tensor, wanted: str) -> QuantdockError:
    found = f"{tensor.dtype} with strides {tensor.stride()} on {tensor.device}"
    return QuantdockError(f"the CPU kernel needs {wanted} on the CPU, got {found}")
