"""Makes vLLM and Triton see NVIDIA cards that are not here. Only the driver is faked.

Call `install` before anything else imports vLLM, in a process of its own.
"""

import ctypes
import os
import re
import subprocess
import tempfile
import types
from importlib.util import find_spec
from pathlib import Path

capabilities = [(7, 5)]


def install():
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    _load_operators()
    _fake_triton_driver()
    _fake_nvml()


def plug_in(*cards):
    from vllm.platforms import cuda

    capabilities[:] = cards
    cuda.NvmlCudaPlatform.get_device_capability.cache_clear()


def _load_operators():
    """vLLM's libraries link against the driver: give them one whose every call finds no device."""
    import torch  # noqa: F401  (they link against it too)

    libraries = Path(find_spec("vllm").origin).parent.rglob("*.so")
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    calls = set(re.findall(r" U (cu[A-Z]\w+)", symbols))
    source = "".join(f"int {name}(void) {{ return 100; }}\n" for name in calls)
    with tempfile.TemporaryDirectory() as scratch:
        driver = f"{scratch}/libcuda.so.1"
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", driver]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(driver)


def _fake_nvml():
    from vllm.third_party import pynvml

    pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
    pynvml.nvmlDeviceGetCount = lambda: len(capabilities)
    pynvml.nvmlDeviceGetHandleByIndex = lambda index: index
    pynvml.nvmlDeviceGetCudaComputeCapability = lambda index: capabilities[index]
    pynvml.nvmlDeviceGetName = lambda index: "Simulated GPU"
    pynvml.nvmlDeviceGetMemoryInfo = lambda index: types.SimpleNamespace(total=16 << 30)

    from vllm.platforms import cuda

    cuda._cuda_device_count_stateless = lambda visible=None: len(capabilities)


def _fake_triton_driver():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaDriver

    def architecture():
        return capabilities[0][0] * 10 + capabilities[0][1]

    CudaDriver.is_active = staticmethod(lambda: True)
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_device=architecture,  # Triton keeps one cache for each device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture(), 32),
        )
    )
