"""Tensor parallelism: Transformers shards dense layers and communicates; we cut the packed ones."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from quantdock.errors import QuantdockError
from quantdock.hosting.packed_view import select_among
from quantdock.hosting.patching import probe
from quantdock.modeling.experts import SplitExperts
from quantdock.modeling.layers import TableSlot
from quantdock.weight import Weight
from quantdock.weight.sharding import cut_inputs

_STYLES = "transformers.distributed.tensor_parallel:ALL_PARALLEL_STYLES"
# Into how many fused parts the outputs fall, each of which is cut on its own.
_BY_OUTPUT = {"colwise": 1, "colwise_rep": 1, "colwise_gather_output": 1, "packed_colwise": 2}
_BY_INPUT = ("rowwise", "rowwise_rep", "rowwise_split_input")
_WHOLE = (None, "replicate", "mla_kv_a_proj", "replicated_with_grad_allreduce")


def check_request(options: Mapping[str, Any]) -> None:
    """``options`` are those of ``from_pretrained``."""
    asked = [key for key in ("tp_plan", "tp_size", "distributed_config") if options.get(key)]
    if asked and (difference := probe(_STYLES)):
        raise QuantdockError(
            f"{asked[0]} cannot shard packed layers, because this Transformers {difference}: "
            "upgrade it, or use device_map"
        )
    config = options.get("distributed_config")
    stated = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    for key in "pp_size", "ep_size":
        if (stated.get(key) or 1) > 1:
            raise QuantdockError(f"{key} cannot spread packed layers: use tp_size or device_map")


def plan_experts(model: PreTrainedModel) -> None:
    """The model's plan names stacked experts. Ours are layers, each cut as in a dense MLP."""
    if probe(_STYLES):
        return
    plan = dict(model.tp_plan or {})
    for name, module in model.named_modules():
        if isinstance(module, SplitExperts) and plan:
            stacked = _wildcards(name)
            plan = {k: v for k, v in plan.items() if not f"{k}.".startswith(f"{stacked}.")}
            *firsts, down = dict(module[0].named_children())
            # Stacked biases, dense experts and interleaved rows are not cut: each rank runs those.
            if not (module._parameters or module.has_dense) and firsts != ["gate_up_proj"]:
                plan |= {f"{stacked}.*.{part}": "colwise" for part in firsts}
                plan[f"{stacked}.*.{down}"] = "rowwise"
            model._tp_plan = plan


def group_of_experts(experts: SplitExperts, name: str, model: PreTrainedModel) -> Any:
    """The ranks that each give a part of the sum; None where every rank has all of it."""
    *_, down = dict(experts[0].named_children())
    if ranks(model) > 1 and model.tp_plan.get(f"{_wildcards(name)}.*.{down}") in _BY_INPUT:
        return model._mesh_manager.get_mesh("tp").get_group()
    return None


def plan_tables(model: PreTrainedModel) -> None:
    """Each rank holds a packed embedding whole, and so also the head that is tied to it."""
    tables = [module for module in model.modules() if isinstance(module, TableSlot)]
    if probe(_STYLES) or not tables:
        return
    whole = [*tables, *(head for table in tables for head in table.rows.tied_heads)]
    names = {name for name, module in model.named_modules() if module in whole}
    model._tp_plan = {k: v for k, v in (model.tp_plan or {}).items() if k not in names}


def ranks(model: PreTrainedModel) -> int:
    return getattr(model, "_tp_size", None) or 1


def shard(weights: list[Weight], name: str, model: PreTrainedModel) -> list[Weight]:
    """This process's part of the layer whose module is ``name``."""
    count = ranks(model)
    if count == 1:
        return weights
    rank = model._mesh_manager.get_mesh("tp").get_local_rank()
    style = model.tp_plan.get(_wildcards(name), model.tp_plan.get(name))
    if style in _WHOLE:
        return weights
    if style in _BY_OUTPUT:
        rows = torch.arange(sum(weight.out_features for weight in weights), device="cpu")
        own = [part.chunk(count)[rank] for part in rows.chunk(_BY_OUTPUT[style])]
        return select_among(weights, torch.cat(own))
    if style in _BY_INPUT:
        width = -(-(inputs := weights[0].in_features) // count)
        return [cut_inputs(each, rank * width, min((rank + 1) * width, inputs)) for each in weights]
    raise QuantdockError(
        f"tp_plan gives {name} the style {style!r}, which cannot cut a packed layer; "
        f"known: {', '.join([*_BY_OUTPUT, *_BY_INPUT])}"
    )


def _wildcards(name: str) -> str:
    return ".".join("*" if part.isdigit() else part for part in name.split("."))
