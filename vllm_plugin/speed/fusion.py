"""Move an MLP's gated activation into its first projection, in a graph that Dynamo has traced.

It goes by what the graph computes and not by the model's classes, so any architecture gains, and
one that does more with the projection (an adapter, a clamp, a second reader) is left alone.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch.nn.functional import gelu, silu
from torch.utils._pytree import tree_leaves

from quantdock.kernels import kernel_named
from quantdock.layers import operators
from quantdock.weight import Layout

_ACTIVATIONS: list[tuple[object, dict[str, Any], str]] = [
    (silu, {}, "silu"),
    (silu, {"inplace": False}, "silu"),
    (gelu, {}, "gelu"),
    (gelu, {"approximate": "none"}, "gelu"),
    (gelu, {"approximate": "tanh"}, "gelu_tanh"),
]
_VIEWS = operator.getitem, "chunk", "split", "view", "reshape", torch.chunk, torch.split
VALUE = "example_value"


def fuse_gates(module: fx.GraphModule, max_tokens: int) -> int:
    """Gives how many it fused. Their kernels will be ready for batches of up to ``max_tokens``."""
    graph, count = module.graph, 0
    for result in graph.find_nodes(op="call_function", target=operator.mul):
        if found := _match(*result.args) or _match(*reversed(result.args)):
            projection, between, activation = found
            inside = {projection, *between}
            if all(user in inside or user is result for node in inside for user in node.users):
                _replace(result, projection, activation, max_tokens)
                for node in sorted({result, *inside}, reverse=True):
                    graph.erase_node(node)
                count += 1
    if count:
        module.recompile()
    return count


def _match(activated: Any, up: Any) -> tuple[fx.Node, list[fx.Node], str] | None:
    """The projection, the nodes from there to the two factors, and the activation's name."""
    if not (isinstance(activated, fx.Node) and isinstance(up, fx.Node)):
        return None
    call = activated.target, activated.kwargs
    activation = next((name for *known, name in _ACTIVATIONS if tuple(known) == call), None)
    if activation is None or len(activated.args) != 1:
        return None
    (projection, *to_gate), (other, *to_up) = _views(activated.args[0]), _views(up)
    if projection is not other or projection.target is not operators.linear or projection.kwargs:
        return None
    if not (to_gate and _are_halves(to_gate[-1], up, projection)):
        return None
    settings: Any = projection.args[3:]
    kernel, layout = kernel_named(settings[0]), Layout(*settings[1])
    if not kernel.fuses_gate(layout, projection.meta[VALUE].device):
        return None
    return projection, [*to_gate, *to_up, activated], activation


def _views(node: Any) -> list[fx.Node]:
    """From the tensor that ``node`` is cut from, to ``node``."""
    is_view = node.target in _VIEWS and node.args and _storages(node) == _storages(node.args[0])
    return [*_views(node.args[0]), node] if is_view else [node]


def _storages(node: fx.Node) -> set[int]:
    """Indexing by a tensor or a list copies, and so may a reshape."""
    values = tree_leaves(node.meta.get(VALUE))
    return {value.untyped_storage()._cdata for value in values if isinstance(value, torch.Tensor)}


def _are_halves(*nodes: fx.Node) -> bool:
    """Sizes are compared as text, which adds no guards. Axes of size one may have been added."""
    values: list[Any] = [node.meta.get(VALUE) for node in nodes]
    if not all(isinstance(value, torch.Tensor) for value in values):
        return False

    def place(view: torch.Tensor) -> str:
        axes = [axis for axis in zip(view.shape, view.stride(), strict=True) if str(axis[0]) != "1"]
        return str((axes, view.shape[-1], view.storage_offset(), view.dtype))

    gate, up, whole = values
    with whole.fake_mode:
        places = [place(view) for view in (gate, up, *whole.chunk(2, 1))]
    return places[:2] == places[2:] and str(gate.shape) == str(up.shape)


def _replace(result: fx.Node, projection: fx.Node, activation: str, max_tokens: int) -> None:
    graph, value = result.graph, result.meta[VALUE]
    shape = *(1 if str(size) == "1" else -1 for size in value.shape[:-1]), value.shape[-1]
    with graph.inserting_before(projection), value.fake_mode:  # its inputs may be overwritten later
        fused = graph.call_function(operators.gated, (*projection.args, activation, max_tokens))
        fused.meta = result.meta | {VALUE: value.view(-1, value.shape[-1])}
        shaped = graph.call_method("view", (fused, shape))
    result.replace_all_uses_with(shaped, propagate_meta=True)
