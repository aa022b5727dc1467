"""Load and launch kernels through the CUDA driver, on torch's context and current stream."""

import ctypes
import struct
from collections.abc import Mapping
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from quantdock.kernels.cuda.compiler import build, known_capabilities

_SHARED_BYTES_OPT_IN = 97  # CUdevice_attribute
_STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES, _SHARED_PERCENT = 1, 8, 9  # CUfunction_attribute
_CLUSTER_SHAPE, _OVERLAP_PREVIOUS = 4, 6  # CUlaunchAttributeID
_UINT16, _UINT64 = 1, 4  # CUtensorMapDataType
_SWIZZLE_128_BYTES, _PROMOTE_128_BYTES = 3, 2
_MAP_BYTES, _MAP_ALIGNMENT = 128, 128
_ATTRIBUTE = struct.Struct("i4x3I52x")  # CUlaunchAttribute
_CONFIG = struct.Struct("7IPPI4x")  # CUlaunchConfig


class Gpu(NamedTuple):
    """What the launch rules need to know of a GPU."""

    ordinal: int  # as in cuda:0
    capability: int  # 75 for compute capability 7.5
    multiprocessors: int
    shared_bytes: int  # the most that one block can have


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        message = c_char_p()
        _library().cuGetErrorString(status, byref(message))
        raise RuntimeError(
            f"CUDA error in {function}: {(message.value or b'').decode()} ({status})"
        )


def _device(index: int) -> c_int:
    torch.cuda.init()
    device = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), index)
    return device


@cache
def gpu_at(index: int) -> Gpu:
    properties, shared_bytes = torch.cuda.get_device_properties(index), c_int()
    _call("cuDeviceGetAttribute", byref(shared_bytes), _SHARED_BYTES_OPT_IN, _device(index))
    capability = 10 * properties.major + properties.minor
    return Gpu(index, capability, properties.multi_processor_count, shared_bytes.value)


@cache
def _context(index: int) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _device(index))
    return context


class _Current:
    """Make a device's context current: the thread may have another's, or none."""

    def __init__(self, index: int) -> None:
        self.context = _context(index)

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self.context)

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def target_of(gpu: Gpu) -> str:
    """Machine code where NVRTC knows the GPU; otherwise PTX, which the driver finishes."""
    known = max(value for value in known_capabilities() if value <= gpu.capability)
    major, minor = torch.cuda.get_device_capability(gpu.ordinal)
    if known != 10 * major + minor:
        return f"compute_{known}"
    return "sm_90a" if known == 90 else f"sm_{known}"


@lru_cache(maxsize=4096)
def tensor_map(
    index: int, address: int, shape: tuple[int, int], box: tuple[int, int], swizzled: bool
) -> bytes:
    """Describe a row-major matrix to the copy engine: 16-bit and swizzled, or else 64-bit."""
    kind, width = (_UINT16, 2) if swizzled else (_UINT64, 8)
    buffer = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
    start = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % _MAP_ALIGNMENT
    with _Current(index):
        _call(
            "cuTensorMapEncodeTiled",
            c_void_p(start),
            kind,
            2,
            c_void_p(address),
            (c_uint64 * 2)(*shape[::-1]),
            (c_uint64 * 1)(shape[1] * width),
            (c_uint32 * 2)(*box[::-1]),
            (c_uint32 * 2)(1, 1),
            0,
            _SWIZZLE_128_BYTES if swizzled else 0,
            _PROMOTE_128_BYTES,
            0,
        )
    return ctypes.string_at(start, _MAP_BYTES)


class Function:
    """``quantdock_NAME`` of ``NAME.cu``. It takes one struct: tensor maps, pointers, integers."""

    def __init__(self, name: str, macros: Mapping[str, object], gpu: Gpu) -> None:
        image = build(f"{name}.cu", macros, target_of(gpu))
        self.gpu, self.handle, module = gpu, c_void_p(), c_void_p()
        with _Current(gpu.ordinal):
            _call("cuModuleLoadData", byref(module), image)
            _call("cuModuleGetFunction", byref(self.handle), module, f"quantdock_{name}".encode())
            static = c_int()
            _call("cuFuncGetAttribute", byref(static), _STATIC_SHARED_BYTES, self.handle)
            dynamic = gpu.shared_bytes - static.value
            _call("cuFuncSetAttribute", self.handle, _MAX_DYNAMIC_SHARED_BYTES, dynamic)

    def prefer_shared_memory(self) -> None:
        """A multiprocessor must drain before it divides L1 and shared memory another way."""
        with _Current(self.gpu.ordinal):
            _call("cuFuncSetAttribute", self.handle, _SHARED_PERCENT, 100)

    def launch(
        self,
        grid: tuple[int, int, int],
        threads: int,
        tensors: tuple[torch.Tensor | None, ...],
        integers: tuple[int, ...],
        *,
        shared_bytes: int = 0,
        cluster: int = 1,
        overlap: bool = True,
        maps: bytes = b"",
    ) -> None:
        """``overlap`` is for kernels that call ``await_previous_kernel``."""
        index = self.gpu.ordinal
        attributes, count = _attributes(cluster, overlap and self.gpu.capability >= 90)
        stream = torch._C._cuda_getCurrentRawStream(index)
        config = _CONFIG.pack(
            *grid, threads, 1, 1, shared_bytes, stream, ctypes.addressof(attributes), count
        )
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        arguments = maps + struct.pack(f"{len(pointers)}P{len(integers)}i64x", *pointers, *integers)
        with _Current(index):
            _call("cuLaunchKernelEx", config, self.handle, byref(c_char_p(arguments)), None)


@cache
def _attributes(cluster: int, overlap: bool) -> tuple[ctypes.Array[ctypes.c_char], int]:
    attributes = [_ATTRIBUTE.pack(_OVERLAP_PREVIOUS, 1, 0, 0)] if overlap else []
    if cluster > 1:
        attributes.append(_ATTRIBUTE.pack(_CLUSTER_SHAPE, cluster, 1, 1))
    return ctypes.create_string_buffer(b"".join(attributes), 2 * _ATTRIBUTE.size), len(attributes)
