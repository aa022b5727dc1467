"""Quantize a block's layers in the order in which they run, each making up for those before it.

A layer is given the inputs of the model quantized so far and is fitted to the original model's
outputs. One that writes to the residual stream also corrects the error already in that stream.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from quantdock.quantize.methods.task import Task
from quantdock.quantize.model.anatomy import Stage
from quantdock.quantize.model.block import Block
from quantdock.quantize.model.observe import Reference, Watcher, topping_up, watching
from quantdock.quantize.model.streams import Call, StopForward, kept_on
from quantdock.quantize.rounding.hessian import SecondMoment, correction, hessian_of
from quantdock.quantize.rounding.matrix import Rounding
from quantdock.weight import Weight
from quantdock.weight.sharding import cut_outputs

# The input of layers that saw the same tokens, and the weights that would best give their outputs.
_Problem = tuple[Tensor, dict[str, Tensor]]


def fit_block(task: Task, reference: Reference) -> dict[str, Weight]:
    """Leaves the block holding the dequantized weights."""
    block, weights = task.block, dict[str, Weight]()
    runner = _Runner(block, task.quantized)
    for stages in block.anatomy.by_role():
        if not (layers := task.layers_of(*stages)):
            continue
        runner.unsettled = task.precisions.keys() - weights.keys()
        roundings = {n: r for s in stages for n, r in _roundings(task, s, reference).items()}
        if stages[0].experts:
            problems = _pose_for_experts(block, stages, layers, runner)
        else:
            problems = iter([_pose(block, stages[0], layers, reference, runner)])
        for hessian, targets in problems:
            for rounding in dict.fromkeys(map(roundings.__getitem__, targets)):
                alike = {n: target for n, target in targets.items() if roundings[n] is rounding}
                moments = task.output_moments_of(alike)
                joined, start = (
                    rounding.solve(hessian, [*alike.values()], output_moments=moments),
                    0,
                )
                for layer, target in alike.items():
                    weights[layer] = cut_outputs(joined, start, start := start + len(target))
                    block.assign({f"{layer}.weight": weights[layer].dequantize()})
    return weights


def _roundings(task: Task, stage: Stage, reference: Reference) -> dict[str, Rounding]:
    """Layers that read one input share its channel scales and rotation, so they can be fused."""
    matrices, layers = list(map(task.block.weight, stage.layers)), task.layers_of(stage)
    alike = {
        precision: Rounding(precision, task.recipe, matrices, reference.energies[stage])
        for precision in {task.precisions[layer] for layer in layers}
    }
    return {layer: alike[task.precisions[layer]] for layer in layers}


class _Runner:
    """Runs the windows through a block's first parts, and each finished part only once."""

    def __init__(self, block: Block, calls: list[Call]) -> None:
        self._block, self.calls = block, calls
        self.unsettled: set[str] = set()  # layers that are yet to change
        self._outputs: dict[str, list[Any]] = {}

    def until(self, layer: str | None, watchers: list[Watcher]) -> None:
        """As far as a layer's input; with None, to the end."""

        def stop(_: Tensor) -> None:
            raise StopForward

        block, seen = self._block, defaultdict[str, list[Any]](list)
        with (
            ExitStack() as stack,
            watching(block, [*watchers, (layer, stop)] if layer else watchers),
        ):
            for name, part in block.module.named_children():
                if any(each.startswith(f"{name}.") for each, _ in watchers) or not any(
                    part.children()
                ):
                    continue
                if name in self._outputs:
                    recall = partial(self._recall, iter(self._outputs[name]))
                    stack.enter_context(patch.object(part, "forward", recall))
                elif layer and self._is_settled(name):
                    remember = partial(self._remember, seen[name])
                    stack.enter_context(part.register_forward_hook(remember))
            for call in self.calls:
                with suppress(StopForward):
                    block(call)
        self._outputs |= {n: each for n, each in seen.items() if len(each) == len(self.calls)}

    def _is_settled(self, part: str) -> bool:
        """Layers settle in running order, so nothing that feeds such a part will change."""
        inside = [layer for layer in self._block.anatomy.layers if layer.startswith(f"{part}.")]
        return bool(inside) and self.unsettled.isdisjoint(inside)

    def _remember(self, outputs: list[Any], _module: object, _args: object, output: Any) -> None:
        outputs.append(kept_on(self.calls[0].hidden.device, output))

    def _recall(self, outputs: Iterator[Any], *_: object, **__: object) -> Any:
        return kept_on(self._block.device, next(outputs))


def _pose_for_experts(
    block: Block, stages: list[Stage], layers: list[str], runner: _Runner
) -> Iterator[_Problem]:
    """The two models may route a token differently, so there is nothing to pair it with."""
    by_expert = defaultdict(list)
    for layer in layers:
        by_expert[stages[0].expert_of(layer)].append(layer)
    columns = block.weight(layers[0]).shape[1]
    moments = {own[0]: SecondMoment(columns, block.device) for own in by_expert.values()}
    watchers: list[Watcher] = [(layer, moment.add) for layer, moment in moments.items()]
    with watching(block, watchers), topping_up(block, stages, len(runner.calls)):
        runner.until(None, [])
    watchers.clear()
    for own in by_expert.values():
        yield hessian_of(moments.pop(own[0])), {layer: block.weight(layer) for layer in own}


def _pose(
    block: Block, stage: Stage, layers: list[str], reference: Reference, runner: _Runner
) -> _Problem:
    columns = block.weight(layers[0]).shape[1]
    moment = SecondMoment(columns, block.device)
    traces = iter(reference.traces[stage])
    cross = torch.zeros(reference.traces[stage][0].shape[1], columns, device=block.device)
    bias = block.tensors().get(f"{layers[0]}.bias", 0)
    residuals: dict[Stage, Tensor] = {}

    def add(x: Tensor) -> None:
        trace = next(traces).to(x.device)
        if stage.writes:
            # Later norms divide by a token's length. Unweighted, only a few huge tokens count.
            weighting = trace.square().mean(1, keepdim=True).clamp(min=1e-20).rsqrt()
            residual = residuals.get(stage, 0) / stage.residual_scale
            x, wanted = x * weighting, (trace - residual - bias) * weighting
        else:
            wanted = trace - x
        moment.add(x)
        cross.addmm_(wanted.T, x)

    watchers: list[Watcher] = [(layers[0], add)]
    if stage.residual:
        watchers.append((stage.residual, partial(residuals.__setitem__, stage)))
    runner.until(layers[0], watchers)

    if stage.writes:
        cross -= block.weight(layers[0]) @ moment.total()
    step = correction(moment, cross)
    return hessian_of(moment), {
        layer: block.weight(layer) + (step if stage.writes else block.weight(layer) @ step)
        for layer in layers
    }
