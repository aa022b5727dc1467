"""The chooser: each kernel says whether it can run a layer, and the first that can gets it."""

import logging
import os
from functools import cache
from importlib import import_module

import torch

from quantdock.errors import QuantdockError
from quantdock.kernels.base import DENSE_BITS, Kernel
from quantdock.weight import RINGS, Layout

KERNEL_VARIABLE = "QUANTDOCK_KERNEL"

# name -> (device types, where it is defined). Imported on first use.
_KERNELS: dict[str, tuple[tuple[str, ...] | None, str]] = {
    "cuda-8bit": (("cuda",), "quantdock.kernels.cuda:EIGHT_BIT"),
    "cuda": (("cuda",), "quantdock.kernels.cuda:KERNEL"),
    "cpu": (("cpu",), "quantdock.kernels.cpu:FAST"),
    "cpu-exact": (("cpu",), "quantdock.kernels.cpu:EXACT"),
    "ipex": (("cpu", "xpu"), "quantdock.kernels.ipex:KERNEL"),
    "reference": (None, "quantdock.kernels.reference:KERNEL"),
}
# Those that run without being asked for by name, in order of preference.
_DEFAULTS = {"cuda": ("cuda-8bit", "cuda"), "cpu": ("cpu",), "xpu": ("ipex",)}

logger = logging.getLogger("quantdock")


@cache
def kernel_named(name: str) -> Kernel:
    module, attribute = _KERNELS[name][1].split(":")
    kernel: Kernel = getattr(import_module(module), attribute)
    return kernel


def choose_kernel(
    layout: Layout,
    device: torch.device,
    dtype: torch.dtype,
    name: str | None = None,
    *,
    routed: bool = False,
    rounds: bool = False,
) -> Kernel:
    """The fastest kernel for a layer, or the one asked for by ``name`` or ``QUANTDOCK_KERNEL``.

    ``device`` is the one that computes, wherever the weights lie. ``rounds`` says that the layer's
    file asks for 8-bit activations.
    With ``routed``, a kernel that cannot serve experts is passed over, even if it was asked for.
    """
    if layout.bits == DENSE_BITS:
        return _dense_kernel(layout, device, dtype)
    if layout.decoding == RINGS:  # an embedding, whose rows are only looked up
        return kernel_named("reference")
    name = name or os.environ.get(KERNEL_VARIABLE, "").strip().lower() or "auto"
    if name != "auto":
        forced = _forced(name, layout, device, dtype)
        if forced.stacks or not routed:
            return forced
    refusals = []
    for kernel in map(kernel_named, _DEFAULTS.get(device.type, ())):
        if (kernel.rounds and not rounds) or (routed and not kernel.stacks):
            continue
        if (reason := kernel.refusal(layout, device, dtype)) is None:
            return kernel
        refusals.append(f"{kernel.name}: {reason}")
    _warn_slow("; ".join(refusals) or f"no fast kernel runs on {device.type}")
    return kernel_named("reference")


def _dense_kernel(layout: Layout, device: torch.device, dtype: torch.dtype) -> Kernel:
    """The reference multiplies a dense matrix at full speed, but reads the routing on the host."""
    if device.type == "cuda" and kernel_named("cuda").refusal(layout, device, dtype) is None:
        return kernel_named("cuda")
    return kernel_named("reference")


def _forced(name: str, layout: Layout, device: torch.device, dtype: torch.dtype) -> Kernel:
    if name not in _KERNELS:
        raise QuantdockError(f"unknown kernel {name!r}: choose auto, {', '.join(_KERNELS)}")
    device_types = _KERNELS[name][0]
    if device_types is not None and device.type not in device_types:
        raise QuantdockError(
            f"kernel {name!r} runs on {' or '.join(device_types)}, not {device.type}"
        )
    kernel = kernel_named(name)
    if reason := kernel.refusal(layout, device, dtype):
        shape = f"{layout.bits}-bit {layout.out_features} x {layout.in_features}"
        raise QuantdockError(f"kernel {name!r} cannot run a {shape} layer: {reason}")
    return kernel


@cache
def _warn_slow(reasons: str) -> None:
    logger.warning("quantdock: using the slow reference kernel (%s)", reasons)
