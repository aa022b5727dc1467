"""Load and launch kernels through the CUDA driver, on torch's context and current stream."""

import ctypes
import os
import struct
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cu

from quantdock.errors import QuantdockError
from quantdock.kernels.cuda.runtime.compiler import Module, Variant, build, call, known_capabilities

_TENSOR_MAP_BYTES = 128
_MOST_COMPILERS = 16  # each takes a few hundred megabytes


class Gpu(NamedTuple):
    """What the launch rules need to know of a GPU."""

    ordinal: int  # as in cuda:0
    capability: int  # 75 for compute capability 7.5
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    window_bytes: int = 0  # the most that one launch can give a policy in L2


def _device(index: int) -> Any:
    torch.cuda.init()
    call(cu.cuInit, 0)
    return call(cu.cuDeviceGet, index)


@cache
def gpu_at(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    limits = (
        cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE,
    )
    sizes = [call(cu.cuDeviceGetAttribute, limit, _device(index)) for limit in limits]
    capability = 10 * properties.major + properties.minor
    return Gpu(index, capability, properties.multi_processor_count, *sizes)


@cache
def _context(index: int) -> Any:
    return call(cu.cuDevicePrimaryCtxRetain, _device(index))


def _call_on(index: int, function: Callable[..., Any], *arguments: object) -> Any:
    """Call in a device's context: the thread may have another's, or none."""
    call(cu.cuCtxPushCurrent, _context(index))
    try:
        return call(function, *arguments)
    finally:
        cu.cuCtxPopCurrent()


def pinned_bytes(index: int, count: int) -> torch.Tensor:
    """Host memory that a GPU reads at the same address. torch's rounds up to a power of two."""
    try:
        address = _call_on(index, cu.cuMemHostAlloc, count, cu.CU_MEMHOSTALLOC_DEVICEMAP)
    except RuntimeError as error:
        raise QuantdockError(f"cannot pin {count:,} bytes of host memory: {error}") from None
    memory = (ctypes.c_char * count).from_address(address)
    weakref.finalize(memory, _call_on, index, cu.cuMemFreeHost, address).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8)


def target_of(gpu: Gpu) -> str:
    """Machine code where NVRTC knows the GPU; otherwise PTX, which the driver finishes."""
    known = max(value for value in known_capabilities() if value <= gpu.capability)
    major, minor = torch.cuda.get_device_capability(gpu.ordinal)
    if known != 10 * major + minor:
        return f"compute_{known}"
    return "sm_90a" if known == 90 else f"sm_{known}"


@lru_cache(maxsize=4096)
def tensor_map(
    index: int,
    address: int,
    shape: tuple[int, ...],
    box: tuple[int, ...],
    swizzled: bool,
    outer_stride: int | None = None,
) -> bytes:
    """Describe a tensor to the copy engine: 16-bit and swizzled, or else 64-bit.

    It is contiguous, unless its first axis has an ``outer_stride`` in bytes.
    """
    strides = [size * (2 if swizzled else 8) for size in accumulate(shape[:0:-1], mul)]
    strides[-1] = outer_stride or strides[-1]
    types, swizzles = cu.CUtensorMapDataType, cu.CUtensorMapSwizzle
    description = _call_on(
        index,
        cu.cuTensorMapEncodeTiled,
        types.CU_TENSOR_MAP_DATA_TYPE_UINT16 if swizzled else types.CU_TENSOR_MAP_DATA_TYPE_UINT64,
        len(shape),
        address,
        [cu.cuuint64_t(size) for size in reversed(shape)],
        [cu.cuuint64_t(stride) for stride in strides],
        [cu.cuuint32_t(size) for size in reversed(box)],
        [cu.cuuint32_t(1)] * len(shape),
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzles.CU_TENSOR_MAP_SWIZZLE_128B if swizzled else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(description.getPtr(), _TENSOR_MAP_BYTES)


@cache
def float_argument(value: float) -> int:
    """Its bits, to stand among a launch's integers."""
    return int.from_bytes(struct.pack("<f", value), "little", signed=True)


class Function:
    """A kernel on one GPU. It takes one struct: tensor maps, then pointers, then integers."""

    def __init__(self, variant: Variant, gpu: Gpu, most_shared_memory: bool) -> None:
        self.variant, self.gpu, self.most_shared_memory = variant, gpu, most_shared_memory
        self._handle: Any = None

    def compile(self) -> Module:
        return build(self.variant, target_of(self.gpu))

    def load(self, module: Module) -> None:
        index, attributes = self.gpu.ordinal, cu.CUfunction_attribute
        loaded = _call_on(index, cu.cuModuleLoadData, module.image)
        handle = _call_on(index, cu.cuModuleGetFunction, loaded, module.symbol)
        static = _call_on(
            index, cu.cuFuncGetAttribute, attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle
        )
        dynamic = self.gpu.shared_bytes - static
        settings = {attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: dynamic}
        if self.most_shared_memory:
            settings[attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT] = 100
        for attribute, value in settings.items():
            _call_on(index, cu.cuFuncSetAttribute, handle, attribute, value)
        self._handle = handle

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
        streamed: torch.Tensor | None = None,
    ) -> None:
        """``overlap`` is for kernels that call ``await_previous_kernel``.

        ``streamed`` leaves L2 first. That does not reach the copy engine, which takes a policy with
        each copy; cp.async could too, but ptxas 13.0 then writes illegal instructions.
        """
        if (missing := _missing.get()) is not None:
            if self._handle is None:
                missing.add(self)
            return
        if self._handle is None:
            self.load(self.compile())
        index, overlap = self.gpu.ordinal, overlap and self.gpu.capability >= 90
        stream = torch._C._cuda_getCurrentRawStream(index)
        window = 0, 0
        if streamed is not None:
            window = streamed.data_ptr(), min(streamed.nbytes, self.gpu.window_bytes)
        config = _config(grid, threads, shared_bytes, cluster, overlap, stream, window)
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        arguments = maps + struct.pack(f"{len(pointers)}P{len(integers)}i64x", *pointers, *integers)
        parameters = ctypes.c_char_p(arguments)
        _call_on(index, cu.cuLaunchKernelEx, config, self._handle, ctypes.addressof(parameters), 0)


@cache
def function_of(
    gpu: Gpu, source: str, *arguments: object, most_shared_memory: bool = True
) -> Function:
    """A multiprocessor must drain before it divides L1 and shared memory another way, so a kernel
    that runs beside our products asks for ``most_shared_memory``, which they take anyway."""
    return Function(Variant(source, arguments), gpu, most_shared_memory)


_missing: ContextVar[set[Function] | None] = ContextVar("missing", default=None)


@contextmanager
def dry_run() -> Iterator[None]:
    """Launch nothing. On leaving, compile in parallel and load all that would have been needed."""
    missing: set[Function] = set()
    token = _missing.set(missing)
    try:
        yield
    finally:
        _missing.reset(token)
    with ThreadPoolExecutor(min(_MOST_COMPILERS, os.cpu_count() or 1)) as pool:
        for function, module in zip(missing, pool.map(Function.compile, missing), strict=True):
            function.load(module)


@lru_cache(maxsize=4096)
def _config(
    grid: tuple[int, int, int],
    threads: int,
    shared_bytes: int,
    cluster: int,
    overlap: bool,
    stream: int,
    window: tuple[int, int],
) -> Any:
    ids, attributes = cu.CUlaunchAttributeID, []
    if overlap:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    if window[1]:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = ids.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
        policy = attribute.value.accessPolicyWindow
        policy.base_ptr, policy.num_bytes, policy.hitRatio = *window, 1.0
        policy.hitProp = policy.missProp = cu.CUaccessProperty.CU_ACCESS_PROPERTY_STREAMING
    if cluster > 1:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = attribute.value.clusterDim
        shape.x, shape.y, shape.z = cluster, 1, 1
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, cu.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
