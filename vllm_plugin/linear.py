"""vLLM's linear layers on our kernels.

A layer starts with a place for tickets and one for a dense weight, neither of which takes memory.
What arrives decides whether it ends up packed, dense, or some of each.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
)

from quantdock.checkpoint.spec import Spec
from quantdock.errors import QuantdockError
from quantdock.layers.linear import QuantLinear
from quantdock.weight import Weight
from quantdock.weight.sharding import cut_inputs
from vllm_plugin.row_ids import NO_TICKET, Tickets, ticket_holder


class PartlyPacked(nn.Module):
    """A fused layer of which the checkpoint leaves some parts dense."""

    dense: Tensor
    order: Tensor

    def __init__(self, packed: QuantLinear, dense: Tensor, is_packed: Tensor) -> None:
        super().__init__()
        self.packed = packed
        self.register_buffer("dense", dense[~is_packed], persistent=False)
        order = (~is_packed).byte().argsort(stable=True).argsort()
        self.register_buffer("order", order, persistent=False)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = torch.cat([self.packed(x), nn.functional.linear(x, self.dense)], -1)[..., self.order]
        return y if bias is None else y + bias


class QuantLinearMethod(LinearMethodBase):
    def __init__(self) -> None:
        self.quantize: Callable[[Tensor], Weight] | None = None

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        rows, load = sum(output_partition_sizes), attributes["weight_loader"]

        def load_dense(weight: nn.Parameter, *args: Any, **kwargs: Any) -> None:
            _allocate(weight)
            load(weight, *args, **kwargs)
            if self.quantize is not None and _loaded_rows(weight).all():
                pack(layer, [_own_inputs(layer, self.quantize(weight.data))])

        empty = torch.empty((), dtype=params_dtype).expand(rows, input_size_per_partition)
        layer.weight = nn.Parameter(empty, requires_grad=False)
        vars(layer.weight).update(input_dim=1, output_dim=0, weight_loader=load_dense)
        layer.qweight = ticket_holder(rows, load)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not hasattr(layer, "packed"):
            raise QuantdockError(f"{layer.prefix} was not loaded: use --load-format auto")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        result: Tensor = layer.packed.forward(x, bias)
        return result


def quantize_on_arrival(layer: Any, quantize: Callable[[Tensor], Weight]) -> None:
    """A row-parallel layer is quantized whole, so that the result is the same on any ranks."""
    weight = layer.weight
    weight.data, weight.input_dim = weight.new_empty(()).expand(len(weight), layer.input_size), None
    layer.quant_method.quantize = quantize


def finish(layer: Any, name: str, tickets: Tickets) -> None:
    """Settle a layer after the model has loaded. It is ours, or one that vLLM built dense."""
    held, dense = layer.qweight.data[0], layer.weight
    is_packed = held != NO_TICKET
    if not (present := is_packed | _loaded_rows(dense).cpu()).all():
        first = int(present.byte().argmin())
        raise QuantdockError(
            f"{tickets.checkpoint.folder}: no tensor gives {name} its weights from output {first} "
            "on: the checkpoint is incomplete, or is not the model in config.json"
        )
    if not is_packed.any():
        return _keep_dense(layer)
    inputs = getattr(layer, "input_size", dense.shape[1])
    parts = tickets.redeem(held[is_packed], inputs, dense.device)
    if layer.bias is None:
        drop_biases(tickets, [source for source, _ in parts])
    weights = [_own_inputs(layer, weight) for _, weight in parts]
    is_packed = is_packed.to(dense.device)
    if isinstance(getattr(layer, "quant_method", None), QuantLinearMethod):
        values = dense.data
        pack(layer, weights)
        if not is_packed.all():
            layer.packed = PartlyPacked(layer.packed, values, is_packed)
        return None
    # The model may read such a layer's weight itself, as routers do.
    dense.data[is_packed] = torch.cat([weight.dequantize(dense.dtype) for weight in weights])
    return _keep_dense(layer)


def fill_randomly(layer: Any, spec: Spec | None, names: Sequence[str]) -> None:
    """``names`` are the checkpoint's for the layer's parts."""
    sizes, device = layer.output_partition_sizes, layer.weight.device
    if len(names) != len(sizes):
        names, sizes = names[:1], [sum(sizes)]
    parts = zip(names, sizes, strict=True)
    weights = [spec and spec.random_weight(*part, layer.input_size, device) for part in parts]
    if all(weights):
        pack(layer, [_own_inputs(layer, weight) for weight in weights if weight])
    else:
        _allocate(layer.weight)
        _keep_dense(layer)


def pack(layer: Any, weights: Sequence[Weight]) -> None:
    dense = layer.weight
    layer.packed = QuantLinear(weights, dtype=dense.dtype)
    dense.data = dense.new_empty(0)  # the model's loader may still refer to the parameter
    _forget(layer, "weight", "qweight")
    layer.qweight = dense.data.int()  # LoRA finds the device by it


def drop_biases(tickets: Tickets, layers: Sequence[str]) -> None:
    names = (f"{layer}.bias" for layer in layers)
    tickets.checkpoint.drop_unplaced(n for n in names if n in tickets.checkpoint.files.headers)


def mark_unloaded(parameter: Tensor) -> None:
    """NaN at the start of each row, which loading overwrites."""
    _row_starts(parameter).fill_(torch.nan)


def _row_starts(parameter: Tensor) -> Tensor:
    """State-space models keep a convolution's three-dimensional weight in a linear layer."""
    return parameter.data.as_strided(parameter.shape[:1], parameter.stride()[:1])


def _loaded_rows(weight: Tensor) -> Tensor:
    if not any(weight.stride()):
        return torch.zeros(len(weight), dtype=torch.bool, device="cpu")
    return ~_row_starts(weight).isnan()


def _allocate(weight: nn.Parameter) -> None:
    if not any(weight.stride()):
        weight.data = weight.new_empty(weight.shape)
        mark_unloaded(weight)


def _own_inputs(layer: Any, weight: Weight) -> Weight:
    if not isinstance(layer, RowParallelLinear):
        return weight
    share = layer.input_size_per_partition
    return cut_inputs(weight, layer.tp_rank * share, (layer.tp_rank + 1) * share)


def _keep_dense(layer: Any) -> None:
    if isinstance(getattr(layer, "quant_method", None), QuantLinearMethod):
        layer.quant_method = UnquantizedLinearMethod()
    _forget(layer, "qweight")


def _forget(layer: Any, *names: str) -> None:
    for name in names:
        delattr(layer, name)
        getattr(layer, "loaded_shard_ids", {}).pop(name, None)
