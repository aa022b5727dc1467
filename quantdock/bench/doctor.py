"""What a bug report needs. Each part is examined in its own process, since any may be broken."""

import os
import platform
import re
import sys
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, entry_points, version
from pathlib import Path

import psutil

from quantdock import __version__
from quantdock.bench.isolation import Isolated
from quantdock.errors import QuantdockError, first_line

Section = dict[str, str]

_PATIENCE = 90  # seconds
_PACKAGES = "torch", "vllm", "transformers", "triton", "cuda-bindings", "text-generation-server"
_SETTINGS = r"QUANTDOCK_\w+|VLLM_PLUGINS|CUDA_VISIBLE_DEVICES|OMP_NUM_THREADS"


def examine() -> dict[str, Section]:
    engines = [engine.name for engine in entry_points(group="quantdock.diagnoses")]
    calls = {"kernels": _kernels} | {name: partial(_engine, name) for name in engines}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(Isolated()) for name in calls}
        for name, worker in workers.items():
            worker.begin(calls[name])
        report = {"versions": _versions(), "machine": _machine(), "settings": _settings()}
        for name, worker in workers.items():
            try:
                report[name] = worker.result(_PATIENCE)
            except QuantdockError as error:
                report[name] = {"failed": str(error)}
    return {
        title: {name: without_paths(value) for name, value in section.items()}
        for title, section in report.items()
    }


def without_paths(text: str) -> str:
    """A folder's name can be a user's or a project's. Known ones go first: they may hold spaces."""
    known = {os.path.expanduser("~"), os.getcwd(), sys.prefix, *sys.path}
    known |= {part for value in os.environ.values() for part in value.split(os.pathsep)}
    folders = [each for each in known if each.startswith("/") and each != "/"]
    for path in sorted(folders, key=len, reverse=True):
        text = text.replace(path, "/_")
    text = re.sub(r"""(['"])(?:~|\.{0,2})/.*?\1""", "<path>", text)
    return re.sub(r"(?<![\w>])(?:~|\.{0,2})/[^\s,;)]+", "<path>", text)


def _versions() -> Section:
    found = {"quantdock": __version__, "Python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found | {"system": platform.platform()}


def _machine() -> Section:
    from quantdock.memory import free_host_bytes

    model = None
    with suppress(OSError):
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(psutil.Process().cpu_affinity())
    found = {
        "CPU": f"{model[1] if model else platform.machine()}, {cores} threads",
        "memory": f"{free_host_bytes() / 1e9:.1f} GB free",
    }
    with suppress(OSError):
        if driver := re.search(r"\d+\.\d[\d.]*", Path("/proc/driver/nvidia/version").read_text()):
            found["NVIDIA driver"] = driver[0]
    return found


def _settings() -> Section:
    names = sorted(name for name in os.environ if re.fullmatch(_SETTINGS, name))
    return {name: os.environ[name] if _is_harmless(name) else "<hidden>" for name in names}


def _is_harmless(name: str) -> bool:
    """Short words and numbers. A user's own variable can have our prefix, and hold a secret."""
    is_plain = all(re.fullmatch(r"[\w.-]{,24}", word) for word in os.environ[name].split(","))
    return is_plain and not re.search("TOKEN$|KEY|SECRET|PASS", name)


def _engine(name: str) -> Section:
    section: Section = entry_points(group="quantdock.diagnoses")[name].load()()
    return section


def _kernels() -> Section:
    import torch

    from quantdock.kernels import _KERNELS

    found, devices = {}, ["cpu"]
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        found[f"GPU {index}"] = (
            f"{card.name}, capability {card.major}.{card.minor}, "
            f"{card.total_memory / 1e9:.1f} GB, CUDA {torch.version.cuda}"
        )
        devices = ["cuda", "cpu"]
    with suppress(Exception):  # the kernel says why, below
        from quantdock.kernels.cpu.library import library

        found["instruction set"] = library().isa
    for name, (usable, _) in _KERNELS.items():
        device = next((each for each in devices if usable is None or each in usable), None)
        try:
            found[name] = _try_kernel(name, device) if device else "off: torch finds no GPU"
        except Exception as error:
            found[name] = f"fails: {type(error).__name__}: {first_line(error)}"
    return found


def _try_kernel(name: str, device: str) -> str:
    import torch

    from quantdock.bench.gpu_timing import relative_error
    from quantdock.bench.kernels import TOLERANCE, on_kernel
    from quantdock.kernels import kernel_named
    from quantdock.weight.synthetic import random_weight

    dtype = torch.float16 if device == "cuda" else torch.float32
    kernel, weight = kernel_named(name), random_weight(256, 512, device=device)
    if reason := kernel.refusal(weight.layout, weight.codes.device, dtype):
        return f"off: {reason}"
    x = torch.randn(4, weight.in_features, dtype=dtype, device=device)
    run, tensors = on_kernel(kernel, weight, dtype)
    error = relative_error(run(x, tensors), x.float() @ weight.dequantize().T)
    return f"{'works' if error < TOLERANCE else 'WRONG'}, with an error of {error:.0e}"
