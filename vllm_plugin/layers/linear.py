"""vLLM's linear layers on our kernels.

A layer starts with a dense weight that takes no memory. What arrives decides whether it ends up
packed, dense, or some of each.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
)

from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.read.dummy import random_weight
from quantdock.errors import QuantdockError
from quantdock.hosting.packed_view import PackedView, Part, unwatch, watch
from quantdock.layers.linear import QuantLinear
from quantdock.weight import Weight
from quantdock.weight.sharding import cut_inputs
from vllm_plugin.layers.completeness import CompletenessCheck, misfit
from vllm_plugin.layers.install import install, offload

_LOADER_ERRORS = (AssertionError, IndexError, RuntimeError)

logger = init_logger("vllm.quantdock")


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

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = torch.cat([self.packed(x), nn.functional.linear(x, self.dense)], -1)[..., self.order]
        return y if bias is None else y + bias


class QuantLinearMethod(LinearMethodBase):
    def __init__(self, *, rounds: bool = False) -> None:
        self.rounds = rounds  # whether the user asks for 8-bit activations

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
        shape = sum(output_partition_sizes), input_size_per_partition
        layer.weight = nn.Parameter(_placeholder(shape, params_dtype), requires_grad=False)
        vars(layer.weight).update(attributes, input_dim=1, output_dim=0)
        layer.weight._vllm_is_uva_offloaded = True  # or the offloader would write it out in full

    def process_weights_after_loading(self, layer: Any) -> None:
        if not hasattr(layer, "packed"):
            raise QuantdockError(f"{layer.prefix} was not loaded: use --load-format auto")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        result: Tensor = layer.packed.forward(x, bias)
        return result


class LinearLoader:
    """Fills one linear layer. One that the model built without our method gets decoded weights."""

    def __init__(self, layer: Any, name: str, completeness: CompletenessCheck) -> None:
        self.layer, self.name, self._completeness = layer, name, completeness
        self.can_pack = isinstance(getattr(layer, "quant_method", None), QuantLinearMethod)
        self._weight = layer.weight
        self._quantize: Callable[[Tensor], Weight] | None = None
        self._parts: dict[int, Part] = {}  # by their first output

    @property
    def reloads_itself(self) -> bool:
        return hasattr(self.layer, "packed")

    def quantize_on_arrival(self, quantize: Callable[[Tensor], Weight]) -> None:
        """A row-parallel layer is quantized whole, so that the result is the same on any ranks."""
        self._quantize, self._weight.input_dim = quantize, None
        self._release(self.layer.input_size)

    def mark_unloaded(self) -> None:
        mark_unloaded(self._weight)
        if self.layer.bias is not None:
            mark_unloaded(self.layer.bias)

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        weight = self.layer.weight = self._weight
        watch(weight, self._take)
        if (load := getattr(weight, "weight_loader", None)) is not None:
            weight.weight_loader = lambda *args, **kwargs: self._receive(load, *args, **kwargs)
        try:
            yield
        finally:
            unwatch(weight)
            if load is not None:
                weight.weight_loader = load
            self._hide_weight()

    def finish(self) -> None:
        """After the first load, when every layer must be whole."""
        self._pack_if_whole()
        if self.layer.bias is not None and self.layer.bias.isnan().any():
            raise QuantdockError(
                f"{self._completeness.source}: the bias of {self.name} is missing or NaN"
            )
        if not self.reloads_itself:
            self._require_every_row()
            self._keep_dense()

    def finish_reload(self) -> None:
        if self._parts or _loaded_rows(self._weight).any():
            self._require_every_row()
            raise QuantdockError(f"{self.name} is packed, so it cannot take a dense weight")

    def fill_randomly(self, spec: Spec | None, names: Sequence[str]) -> None:
        """``names`` are the checkpoint's for the layer's parts."""
        sizes, device = self.layer.output_partition_sizes, self._weight.device
        if len(names) != len(sizes):
            names, sizes = names[:1], [sum(sizes)]
        parts = zip(names, sizes, strict=True)
        weights = [spec and random_weight(spec, *p, self.layer.input_size, device) for p in parts]
        if all(weights):
            self._install(self._linear([self._own_inputs(each) for each in weights if each]))
        else:
            self._allocate()
            self._keep_dense()

    def _receive(
        self, load: Callable[..., Any], param: Any, loaded_weight: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(loaded_weight, PackedView):
            result = self._receive_view(lambda t: load(param, t, *args, **kwargs), loaded_weight)
        else:
            self._allocate()
            result = load(param, loaded_weight, *args, **kwargs)
        self._pack_if_whole()
        return result

    def _receive_view(self, load: Callable[[Tensor], Any], view: Any) -> Any:
        # GPT-2's loader transposes its dense weights; packers have done that already.
        if view.ndim == 2 and view.parts() is None and view.T.parts() is not None:
            view = view.T
        inputs = getattr(self.layer, "input_size", view.shape[-1])
        if view.shape[-1] > inputs:  # a row-parallel layer would cut off the rest
            raise misfit(view.layers[0], f"{inputs} inputs")
        with contextlib.suppress(*_LOADER_ERRORS):
            return load(view)
        self._allocate()
        try:
            result = load(view.dense())
        except _LOADER_ERRORS:
            wrong = "another number of outputs" if view.shape[-1] == inputs else f"{inputs} inputs"
            raise misfit(view.layers[0], wrong) from None
        logger.warning_once("quantdock: the model's own loader makes %s dense", self.name)
        return result

    def _take(self, target: Tensor, view: PackedView) -> bool:
        weight, parts = self._weight, view.parts()
        self._completeness.record(parts or (), has_bias=self.layer.bias is not None)
        is_whole_rows = target.shape[1:] == weight.shape[1:] and target.stride() == weight.stride()
        if not (self.can_pack and parts and is_whole_rows and target.shape == view.shape):
            return False
        mark_unloaded(target)
        start = target.storage_offset() // weight.stride(0)
        for part in parts:
            self._parts[start] = part
            start += len(part.rows)
        return True

    def _packed_rows(self) -> Tensor:
        """How many parts give each output."""
        counts = torch.zeros(len(self._weight), dtype=torch.int64, device="cpu")
        for start, part in self._parts.items():
            counts[start : start + len(part.rows)] += 1
        return counts

    def _pack_if_whole(self) -> None:
        weight = self._weight
        if not (self._parts or self._quantize):
            return
        sources = self._packed_rows() + _loaded_rows(weight)
        if (sources > 1).any():
            raise QuantdockError(
                f"{self._completeness.source}: two tensors give {self.name} its weights"
            )
        if not sources.all():
            return
        if self._quantize and not self._parts:
            self._install(self._linear([self._own_inputs(self._quantize(weight.data))]))
            return
        is_packed = self._packed_rows().bool().to(weight.device)
        parts = [self._parts[start] for start in sorted(self._parts)]
        packed = self._linear([w for p in parts for w in p.weights(weight.device, weight.dtype)])
        self._install(packed if is_packed.all() else PartlyPacked(packed, weight.data, is_packed))

    def _require_every_row(self) -> None:
        if not (present := self._packed_rows().bool() | _loaded_rows(self._weight)).all():
            first = int(present.byte().argmin())
            raise self._completeness.missing(f"{self.name} its weights from output {first} on")

    def _linear(self, weights: Sequence[Weight]) -> QuantLinear:
        if self.layer.quant_method.rounds:
            weights = [replace(weight, rounds_inputs=True) for weight in weights]
        return QuantLinear(weights, dtype=self._weight.dtype)

    def _install(self, packed: nn.Module) -> None:
        layer = self.layer
        self._parts = {}
        self._release(self._weight.shape[1])
        install(layer, self.name, packed)
        self._hide_weight()
        layer.qweight = self._weight.new_empty(0, dtype=torch.int32)  # LoRA finds the device by it
        if getattr(layer, "_use_min_latency_gemm", False):  # DeepSeek's path for a dense weight
            layer._use_min_latency_gemm = False

    def _hide_weight(self) -> None:
        """Code that reads a packed layer's weight must fail, not compute with the placeholder."""
        if self.reloads_itself:
            self.layer._parameters.pop("weight", None)
            getattr(self.layer, "loaded_shard_ids", {}).pop("weight", None)

    def _allocate(self) -> None:
        weight = self._weight
        if self.can_pack and weight.stride(-1) == 0:
            weight.data = weight.new_empty(weight.shape)
            mark_unloaded(weight)
            watch(weight, self._take)

    def _release(self, inputs: int) -> None:
        weight = self._weight
        weight.data = _placeholder((len(weight), inputs), weight.dtype, weight.device)
        watch(weight, self._take)

    def _keep_dense(self) -> None:
        if self.can_pack:
            self.layer.quant_method = UnquantizedLinearMethod()
            del self._weight._vllm_is_uva_offloaded
            offload(self._weight, self.name)

    def _own_inputs(self, weight: Weight) -> Weight:
        layer = self.layer
        if not isinstance(layer, RowParallelLinear):
            return weight
        share = layer.input_size_per_partition
        return cut_inputs(weight, layer.tp_rank * share, (layer.tp_rank + 1) * share)


def mark_unloaded(parameter: Tensor) -> None:
    """NaN at the start of each row, which loading overwrites."""
    _row_starts(parameter).fill_(torch.nan)


def _placeholder(
    shape: tuple[int, int], dtype: torch.dtype, device: torch.device | None = None
) -> Tensor:
    """One number for each row, so that a slice of it still says which rows it stands for."""
    return torch.full((shape[0], 1), torch.nan, dtype=dtype, device=device).expand(shape)


def _row_starts(parameter: Tensor) -> Tensor:
    """State-space models keep a convolution's three-dimensional weight in a linear layer."""
    return parameter.data.as_strided(parameter.shape[:1], parameter.stride()[:1])


def _loaded_rows(weight: Tensor) -> Tensor:
    if weight.stride(-1) == 0:
        return torch.zeros(len(weight), dtype=torch.bool, device="cpu")
    return ~_row_starts(weight).isnan().cpu()
