"""Quantize a block's layers in the order in which they run, each making up for those before it.

A layer is given the inputs of the model quantized so far and is fitted to the original model's
outputs. One that writes to the residual stream also corrects the error already in that stream.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantdock.quantize.architectures import ATTENTION, Stage
from quantdock.quantize.gptq import Rounder, damped
from quantdock.quantize.grid import Grid
from quantdock.quantize.model import DecoderBlock, StopForward, replaced_forward
from quantdock.quantize.observe import Reference, SecondMoment, watching
from quantdock.weight import Weight
from quantdock.weight.rotation import Rotation

_DAMPING = 3.0  # times inputs per token: the fewer the tokens, the less their correlations count
_RIDGE = 10.0  # likewise, for the correction towards the original model
_SWEEPS = 1


@dataclass(frozen=True)
class Rounding:
    """How to quantize one layer."""

    bits: int
    group_size: int
    choose_grid: Callable[[Tensor, Tensor], Grid]  # from the weight and each column's importance
    rotation: Rotation | None = None


@dataclass(frozen=True)
class _Problem:
    """Layers that saw the same tokens, and the weights that would best give the wanted outputs."""

    hessian: Tensor
    targets: dict[str, Tensor]


def fit_block(
    block: DecoderBlock, hidden: list[Tensor], reference: Reference, roundings: dict[str, Rounding]
) -> dict[str, Weight]:
    """Leaves the block holding the dequantized weights. Layers that are not listed stay dense."""
    weights = {}
    attended: list[Any] = []
    for stage in block.architecture.stages:
        if layers := [layer for layer in stage.layers if layer in roundings]:
            for problem in _pose(block, stage, layers, hidden, reference, attended):
                for layer, weight in _solve(problem, roundings).items():
                    weights[layer] = weight
                    block.assign({f"{layer}.weight": weight.dequantize()})
    return weights


def _pose(
    block: DecoderBlock,
    stage: Stage,
    layers: list[str],
    hidden: list[Tensor],
    reference: Reference,
    attended: list[Any],
) -> list[_Problem]:
    columns = block.weight(layers[0]).shape[1]
    if stage.routed:
        # The two models may route a token differently, so there is nothing to pair it with.
        moments = {layer: SecondMoment(columns, block.device) for layer in layers}
        with watching(block, [(layer, moment.add) for layer, moment in moments.items()]):
            _run_until(block, layers[-1], hidden, attended)
        return [
            _Problem(_regularised(moment, _DAMPING), {layer: block.weight(layer)})
            for layer, moment in moments.items()
        ]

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
            x, wanted = x * weighting, (trace - residuals.get(stage, 0) - bias) * weighting
        else:
            wanted = trace - x
        moment.add(x)
        cross.addmm_(wanted.T, x)

    watchers: list[tuple[str, Callable[[Tensor], None]]] = [(layers[0], add)]
    if stage.residual:
        watchers.append((stage.residual, partial(residuals.__setitem__, stage)))
    with watching(block, watchers):
        _run_until(block, layers[0], hidden, attended)

    if stage.writes:
        cross -= block.weight(layers[0]) @ moment.total()
    step = torch.cholesky_solve(cross.T, torch.linalg.cholesky(_regularised(moment, _RIDGE))).T
    targets = {
        layer: block.weight(layer) + (step if stage.writes else block.weight(layer) @ step)
        for layer in layers
    }
    return [_Problem(_regularised(moment, _DAMPING), targets)]


def _regularised(moment: SecondMoment, strength: float) -> Tensor:
    total = moment.total()
    return damped(total, max(0.01, strength * len(total) / max(1, moment.tokens)))


def _run_until(block: DecoderBlock, layer: str, hidden: list[Tensor], attended: list[Any]) -> None:
    """Run each window as far as a layer's input.

    Attention is computed only once: ``attended`` keeps what its output layer receives, which
    rounding that layer or a later one cannot change.
    """
    attention, store = block.module.get_submodule(ATTENTION), hidden[0].device
    (output_layer,) = next(
        stage.layers for stage in block.architecture.stages if stage.name == "out"
    )
    received: list[Tensor] = []

    def stop(_: Tensor) -> None:
        raise StopForward

    def remember(_module: object, _args: object, output: tuple[Any, ...]) -> None:
        attended.append((received.pop().to(store), *[None] * (len(output) - 1)))
        if layer == output_layer:
            raise StopForward

    def recall(*_: object, **__: object) -> tuple[Any, ...]:
        x, *rest = next(remembered)
        return block.module.get_submodule(output_layer)(x[None].to(block.device)), *rest

    remembered = iter(attended)
    with ExitStack() as stack, watching(block, [] if layer == output_layer else [(layer, stop)]):
        if attended:
            stack.enter_context(replaced_forward(attention, recall))
        else:
            stack.enter_context(watching(block, [(output_layer, received.append)]))
            stack.enter_context(attention.register_forward_hook(remember))
        for window in hidden:
            with suppress(StopForward):
                block(window)


def _solve(problem: _Problem, roundings: dict[str, Rounding]) -> dict[str, Weight]:
    """Layers of one width and group size are rounded together, which shares the column loop."""
    alike = defaultdict(list)
    for layer in problem.targets:
        alike[roundings[layer].bits, roundings[layer].group_size].append(layer)
    weights = {}
    for layers in alike.values():
        hessian, targets = problem.hessian, [problem.targets[layer] for layer in layers]
        if rotation := roundings[layers[0]].rotation:
            hessian = rotation.apply(rotation.apply(hessian).T)
            targets = [rotation.to_rotated_basis(target) for target in targets]
        rounder = Rounder(hessian)
        grids = [
            roundings[layer].choose_grid(target, rounder.importance)
            for layer, target in zip(layers, targets, strict=True)
        ]
        grid, levels = rounder.round(torch.cat(targets), Grid.stack(grids), _SWEEPS)
        start = 0
        for layer, target in zip(layers, targets, strict=True):
            rows = slice(start, start := start + len(target))
            weights[layer] = grid.rows(rows).to_weight(levels[rows], rotation)
    return weights
