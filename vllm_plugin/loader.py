"""Filling a built model, so that every weight has a source and every tensor a place."""

from __future__ import annotations

import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group, get_world_group
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from quantdock import __version__
from quantdock.checkpoint.reader import Checkpoint
from quantdock.checkpoint.spec import Spec
from quantdock.errors import QuantdockError
from quantdock.layers.experts import StackedWeight
from quantdock.layers.linear import KernelWeight
from quantdock.weight import Weight
from vllm_plugin import linear, sources, vocabulary
from vllm_plugin.linear import QuantLinearMethod
from vllm_plugin.moe import QuantMoEMethod
from vllm_plugin.row_ids import Tickets, ticket_holder

_ROUTER = re.compile(r"(^|[._])(gate|router)$")
_SMALLEST_GROUP = 32

logger = init_logger("vllm.quantdock")


class _ReloadGuard(nn.Module, WeightReloadValidator):
    def validate_weight_reload(self) -> None:
        raise QuantdockError("packed weights cannot be reloaded in place: restart the server")


def load_weights(loader: Any, model: Any, model_config: Any) -> str:
    """Load from files. Returns a fingerprint of the kernels and layouts."""
    checkpoint = sources.checkpoint(model_config, loader.load_config.download_dir)
    tickets, description = Tickets(checkpoint), checkpoint.describe()
    linears, tables = _linears(model), _modules(model, VocabParallelEmbedding)
    for layer in linears.values():
        _prepare_linear(layer, tickets)
    for layer in tables.values():
        vocabulary.prepare(layer)
    if not checkpoint.layers and model_config.quantization == "rotorquant":
        spec = sources.at_load_spec(get_current_vllm_config().additional_config)
        _quantize_on_arrival(model, spec)
        description = f"RotorQuant {spec.bits}-bit, group {spec.group_size}, quantized at load"
        tensors = loader.get_all_weights(model_config, model)
    else:
        others = map(loader._get_weights_iterator, getattr(model, "secondary_weights", ()))
        tensors = itertools.chain(_tensors(checkpoint, tickets, model), *others)

    loaded = model.load_weights(tensors)

    for name, layer in linears.items():
        if not hasattr(layer, "packed"):
            linear.finish(layer, name, tickets)
        if layer.bias is not None and layer.bias.isnan().any():
            raise QuantdockError(f"{checkpoint.folder}: the bias of {name} is missing or NaN")
    for layer in _experts(model).values():
        if not hasattr(layer, "packed"):
            layer.quant_method.finish(layer, tickets)
    vocabulary.finish(tables, tickets, get_pp_group().is_last_rank)
    tickets.check_rows_used(get_tp_group().world_size)
    try:
        loader.track_weights_loading(model, loaded)
    except ValueError as error:
        raise QuantdockError(f"{checkpoint.folder} is incomplete. {error}") from None
    return _conclude(model, description)


def load_random_weights(model: nn.Module, model_config: Any) -> str:
    """Pack what the config says is packed; vLLM then fills the rest. Returns a fingerprint."""
    config = get_current_vllm_config()
    spec = sources.spec(model_config, config.load_config.download_dir)
    if spec is None and model_config.quantization == "rotorquant":
        spec = sources.at_load_spec(config.additional_config)
    elif spec is None:
        spec = Spec("gptq")
    fused = getattr(model, "packed_modules_mapping", {})
    for name, layer in _linears(model).items():
        if isinstance(getattr(layer, "quant_method", None), QuantLinearMethod):
            parent, _, last = name.rpartition(".")
            names = [f"{parent}.{part}" for part in fused.get(last, [last])]
            linear.fill_randomly(layer, spec if _is_worth_packing(model, name) else None, names)
    for layer in _experts(model).values():
        layer.quant_method.fill_randomly(layer, spec)
    for head in _modules(model, ParallelLMHead).values():
        outputs, inputs = head.weight.shape
        if weight := spec.random_weight("lm_head", outputs, inputs, head.weight.device):
            vocabulary.pack_head(head, weight)
    return _conclude(model, f"random {spec.bits or 4}-bit {spec.format} weights")


def _modules(model: nn.Module, kind: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def _linears(model: nn.Module) -> dict[str, Any]:
    """Without the stubs that stand for other pipeline stages."""
    layers = _modules(model, LinearBase | nn.Linear).items()
    return {name: layer for name, layer in layers if "weight" in layer._parameters}


def _experts(model: nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(vars(module).get("quant_method"), QuantMoEMethod)
    }


def _prepare_linear(layer: Any, tickets: Tickets) -> None:
    """Let any linear layer take tickets, also one that the model builds without our method."""
    load = getattr(layer, "weight_loader", default_weight_loader)

    def load_tickets(holder: Tensor, held: Tensor, *args: Any, **kwargs: Any) -> None:
        try:
            load(holder, held, *args, **kwargs)
        except (AssertionError, RuntimeError, IndexError):
            raise tickets.misfit(tickets.name(held), "another number of outputs") from None

    layer.qweight = ticket_holder(len(layer.weight), load_tickets)
    if not isinstance(getattr(layer, "quant_method", None), QuantLinearMethod):
        linear.mark_unloaded(layer.weight)
    if layer.bias is not None:
        linear.mark_unloaded(layer.bias)


def _tensors(
    checkpoint: Checkpoint, tickets: Tickets, model: nn.Module
) -> Iterator[tuple[str, Tensor]]:
    """Sorted, because some models' loaders expect each submodule's tensors together."""
    packed = {f"{name}.qweight": name for name in checkpoint.layers}
    for name in sorted([*packed, *checkpoint.dense_names]):
        if name in packed:
            yield name, tickets.issue(packed[name])
        elif _is_unplaced_bias(model, name):
            checkpoint.drop_unplaced([name])
        else:
            yield name, checkpoint.tensor(name)


def _is_unplaced_bias(model: nn.Module, name: str) -> bool:
    """vLLM would drop it unseen. Those of packed layers are also checked through their tickets."""
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    if not name.endswith(".bias") or not (name := mapper.map_name(name) if mapper else name):
        return False
    try:
        owner = model.get_submodule(name.rpartition(".")[0])
    except AttributeError:
        return False
    if isinstance(owner, ParallelLMHead):  # it may gain a bias while it loads
        return False
    return "weight" in owner._parameters and getattr(owner, "bias", None) is None


def _quantize_on_arrival(model: nn.Module, spec: Spec) -> None:
    from quantdock.quantize.data_free import quantize_uncalibrated

    quantize: Callable[[Tensor], Weight] = functools.partial(
        quantize_uncalibrated, bits=spec.bits or 4, group_size=spec.group_size or 128
    )
    for name, layer in _linears(model).items():
        ours = isinstance(getattr(layer, "quant_method", None), QuantLinearMethod)
        if ours and _is_worth_packing(model, name) and layer.input_size % _SMALLEST_GROUP == 0:
            linear.quantize_on_arrival(layer, quantize)
    for layer in _experts(model).values():
        layer.quant_method.quantize = quantize


def _is_worth_packing(model: nn.Module, name: str) -> bool:
    """Routers and vision or audio towers are small, and sensitive to rounding."""
    towers = getattr(model, "_tower_model_names", ())
    return not _ROUTER.search(name) and not any(f"{name}.".startswith(f"{t}.") for t in towers)


def _conclude(model: nn.Module, description: str) -> str:
    model.add_module("quantdock_reload_guard", _ReloadGuard())
    weights = _modules(model, KernelWeight | StackedWeight)
    kernels = ", ".join(sorted({weight.kernel for weight in weights.values()})) or "none"
    if get_world_group().local_rank == 0:
        logger.info("quantdock: %s; kernel %s", description, kernels)
    layouts = [(name, weight.kernel, weight.layout) for name, weight in weights.items()]
    buffers = [(name, tensor.shape, tensor.dtype) for name, tensor in model.named_buffers()]
    return hashlib.sha256(repr((__version__, layouts, buffers)).encode()).hexdigest()
