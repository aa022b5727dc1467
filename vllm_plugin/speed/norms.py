"""Move a residual's sum and its RMS norm into the one projection that reads it, in a traced graph.

vLLM's own models make both with one operator. Those of Transformers add first.
"""

import operator
from typing import Any, NamedTuple

from torch import fx

from quantdock.kernels import kernel_named
from quantdock.layers import operators
from quantdock.weight import Layout
from vllm_plugin.speed.fusion import VALUE

_NORM, _ADDING_NORM = "vllm_ir.rms_norm", "vllm_ir.fused_add_rms_norm"
_RESHAPES = "view", "reshape", "contiguous", "flatten"


class _Site(NamedTuple):
    norm: fx.Node
    operands: tuple[Any, ...]  # the two terms, the scales, epsilon, and any narrower width
    total: fx.Node | None  # unless nothing reads it
    between: list[fx.Node]  # from the norm to the projection


def fuse_norms(module: fx.GraphModule, max_tokens: int) -> int:
    """As ``fuse_gates``, and after it."""
    count = 0
    for target in operators.linear, operators.gated:
        for projection in module.graph.find_nodes(op="call_function", target=target):
            if (site := _site_before(projection)) and _can_fuse(site, projection):
                _replace(site, projection, max_tokens)
                count += 1
    if count:
        module.recompile()
    return count


def _site_before(projection: fx.Node) -> _Site | None:
    node: Any = projection.args[0]
    between = []
    while node.target in _RESHAPES and len(node.users) == 1:
        between.append(node)
        node = node.args[0]
    if len(node.users) != 1:
        return None
    source: Any = node.args[0] if node.args else None
    if _NORM in str(node.target) and source.target is operator.add and not source.kwargs:
        # Nothing that comes between the two may read the sum or change its terms.
        after = source.next
        while after is not node and (after is node.args[1] or not after.all_input_nodes):
            after = after.next
        operands = *source.args, *node.args[1:]
        return _Site(node, operands, source, between) if after is node else None
    if node.target is operator.getitem and node.args[1] == 0 and _ADDING_NORM in str(source.target):
        others = [user for user in source.users if user is not node]
        if [user.args[1:] for user in others] in ([], [(1,)]):
            return _Site(source, source.args, next(iter(others), None), [*between, node])
    return None


def _can_fuse(site: _Site, projection: Any) -> bool:
    tensors = site.operands[:3]
    if site.norm.kwargs or projection.kwargs or site.operands[4:] not in ((), (None,)):
        return False
    if not all(isinstance(node, fx.Node) for node in tensors):
        return False
    if any("all_reduce" in str(node.target) for node in tensors):  # vLLM may fuse it into that
        return False
    x, residual, scales = (node.meta[VALUE] for node in tensors)
    kernel, layout = kernel_named(projection.args[3]), Layout(*projection.args[4])
    return (
        str(x.shape) == str(residual.shape)  # as text, which adds no guards
        and str([x.shape[-1]]) == str([*scales.shape]) == str([layout.in_features])
        and x.dtype == residual.dtype == scales.dtype
        and all(node < site.norm for node in projection.all_input_nodes[1:])
        and kernel.fuses_norm(layout, x.device)
    )


def _replace(site: _Site, projection: fx.Node, max_tokens: int) -> None:
    graph, (x, residual, scales, epsilon) = projection.graph, site.operands[:4]
    settings = (*projection.args[1:], None, max_tokens)[:6]  # a gated one has the last two
    with graph.inserting_before(site.norm):
        fused = graph.call_function(operators.normed, (residual, scales, epsilon, x, *settings))
        total = (site.total or x).meta[VALUE]
        fused.meta = projection.meta | {VALUE: (projection.meta[VALUE], total)}
        replaced = [projection, *filter(None, [site.total])]
        for place, old in enumerate(replaced):
            new = graph.call_function(operator.getitem, (fused, place))
            old.replace_all_uses_with(new, propagate_meta=True)
    for node in sorted({*replaced, *site.between, site.norm}, reverse=True):
        graph.erase_node(node)
