"""Giving a layer its packed module: for the first time, offloaded if asked, or over the old one."""

from collections.abc import Callable
from typing import Any

from torch import nn

from quantdock.errors import QuantdockError

Mover = Callable[[Any], bool]  # whether it has taken charge of this layer


def install(layer: Any, name: str, packed: nn.Module, move: Mover | None = None) -> None:
    """``move`` may put a new module's weights elsewhere, in place of vLLM's way of offloading."""
    if (current := getattr(layer, "packed", None)) is not None:
        return _overwrite(current, packed, name)
    layer.packed = packed
    leave_out_of_reloading(layer)
    if move and move(layer):
        return None
    for module in packed.modules():
        if buffers := [tensor for tensor in module._buffers.values() if tensor is not None]:
            offload(max(buffers, key=lambda tensor: tensor.nbytes), name)  # the codes
    return None


def leave_out_of_reloading(layer: nn.Module) -> None:
    """vLLM would rebuild the layer as it was before loading; we write into it where it is."""
    for module in layer.modules():
        module._skip_layerwise_reload = True  # type: ignore[assignment]


def offload(tensor: Any, layer_name: str) -> None:
    """``--cpu-offload-gb``. vLLM offloads while it builds, when our layers hold nothing yet."""
    if not tensor.is_cuda:
        return
    from vllm.model_executor.offloader import get_offloader

    offloader = get_offloader()
    if getattr(offloader, "cpu_offload_bytes", 0) >= getattr(offloader, "cpu_offload_max_bytes", 0):
        return
    from vllm.utils.torch_utils import get_accelerator_view_from_cpu_tensor

    if not offloader.uva_offloading:
        raise QuantdockError("packed weights can be offloaded only where the GPU can read the host")
    chosen, path = offloader.cpu_offload_params, f".{layer_name}.weight."
    if not chosen or any(f".{segment}." in path for segment in chosen):
        on_host = tensor.data.cpu()
        on_host = on_host.pin_memory() if offloader.pin_memory else on_host
        tensor.data = get_accelerator_view_from_cpu_tensor(on_host)
        tensor._vllm_is_uva_offloaded = True
        offloader.cpu_offload_bytes += tensor.nbytes


def _overwrite(current: nn.Module, packed: nn.Module, name: str) -> None:
    """CUDA graphs and compiled code keep the addresses and the layout."""
    if structure(current) != structure(packed):
        raise QuantdockError(
            f"the new weights of {name} are packed differently from the loaded ones, and the model "
            "now holds some of each: reload the former weights, or restart the server"
        )
    for old, new in zip(current.buffers(), packed.buffers(), strict=True):
        old.copy_(new)


def structure(module: nn.Module) -> list[Any]:
    """All that a compiled graph takes for constant."""
    kinds = [
        (name, each.kernel, each.layout)
        for name, each in module.named_modules()
        if "kernel" in vars(each) and "layout" in vars(each)
    ]
    return kinds + [(name, tensor.shape, tensor.dtype) for name, tensor in module.named_buffers()]
