"""Run a block over the calibration windows and watch what its layers receive."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from quantdock.quantize.model.anatomy import Stage
from quantdock.quantize.model.block import Block
from quantdock.quantize.model.streams import Call
from quantdock.quantize.rounding.hessian import allowing_tf32, energy, floored

Watcher = tuple[str, Callable[[Tensor], None]]

_TOP_UP_PER_INPUT = 2  # tokens that an expert sees at least, for each input of its widest layer


@contextmanager
def watching(block: Block, watchers: list[Watcher]) -> Iterator[None]:
    """Call each watcher with the [tokens, channels] input of the module it names."""
    with ExitStack() as stack:
        for name, watcher in watchers:
            stack.enter_context(
                block.module.get_submodule(name).register_forward_pre_hook(
                    lambda _, args, watcher=watcher: watcher(args[0].reshape(-1, args[0].shape[-1]))
                )
            )
        stack.enter_context(allowing_tf32())
        yield


@contextmanager
def topping_up(block: Block, stages: Iterable[Stage], windows: int) -> Iterator[None]:
    """Afterwards, run each expert that got few tokens on some of those that the others got.

    Whatever is watching its layers sees these too, so no expert goes uncalibrated.
    """
    wanted: dict[str, int] = defaultdict(int)
    for stage in (stage for stage in stages if stage.experts):
        for layer in stage.inputs:
            expert, inputs = stage.expert_of(layer), block.weight(layer).shape[1]
            wanted[expert] = max(wanted[expert], _TOP_UP_PER_INPUT * inputs)
    counts = dict.fromkeys(wanted, 0)
    pools: dict[str, list[Tensor]] = defaultdict(list)
    share = -(-4 * max(wanted.values(), default=0) // max(1, windows * len(wanted)))

    def count(expert: str, x: Tensor) -> None:
        counts[expert] += len(x)
        pools[expert.rpartition(".")[0]].append(x[:: max(1, len(x) // max(share, 4))].clone())

    with watching(block, [(expert, partial(count, expert)) for expert in wanted]):
        yield
    joined = {experts: _distinct(torch.cat(pool)) for experts, pool in pools.items()}
    for expert, seen in counts.items():
        if seen < wanted[expert] and (pool := joined.get(expert.rpartition(".")[0])) is not None:
            rows = torch.linspace(0, len(pool) - 1, min(len(pool), wanted[expert] - seen))
            block.module.get_submodule(expert)(pool[rows.long()])


def _distinct(rows: Tensor) -> Tensor:
    """A token goes to several experts."""
    sums, order = rows.sum(1).sort(stable=True)
    return rows[order[sums.diff(prepend=sums[:1] - 1) != 0]]


@dataclass
class Reference:
    """What the original block does on the original model's hidden states, window by window."""

    outputs: list[Tensor]
    magnitudes: dict[Stage, Tensor]  # mean |x| of each input channel
    energies: dict[Stage, Tensor]  # mean x^2, with every token scaled to the same length
    peaks: dict[Stage, Tensor]  # max |x|
    # A stage's input or, if it writes, its output plus the residual. None for experts.
    traces: dict[Stage, list[Tensor]]


def observe(block: Block, calls: list[Call], traced: bool) -> Reference:
    """Answers the calls."""
    sums: dict[Stage, Tensor] = {}
    peaks: dict[Stage, Tensor] = {}
    tokens: dict[Stage, int] = defaultdict(int)
    traces: dict[Stage, list[Tensor]] = defaultdict(list)
    residuals: dict[Stage, Tensor] = {}
    store, stages = calls[0].hidden.device, block.anatomy.stages

    def read(stage: Stage, x: Tensor) -> None:
        size = x.abs()
        if len(x):
            peaks[stage] = torch.maximum(peaks[stage], size.amax(0))
            sums[stage][0] += size.sum(0)
            sums[stage][1] += energy(x)
            tokens[stage] += len(x)
        if traced and not (stage.writes or stage.experts):
            traces[stage].append(x.to(store, copy=True))

    def written(stage: Stage, _module: object, _args: object, output: Tensor) -> None:
        residual = residuals.get(stage, 0) / stage.residual_scale
        traces[stage].append((output.flatten(0, -2) + residual).to(store))

    watchers: list[Watcher] = []
    with ExitStack() as stack:
        for stage in stages:
            columns = block.weight(stage.layers[0]).shape[1]
            sums[stage] = torch.zeros(2, columns, device=block.device)
            peaks[stage] = torch.zeros(columns, device=block.device)
            watchers += [(layer, partial(read, stage)) for layer in stage.inputs]
            if traced and stage.residual:
                watchers.append((stage.residual, partial(residuals.__setitem__, stage)))
            if traced and stage.writes:
                layer = block.module.get_submodule(stage.layers[0])
                stack.enter_context(layer.register_forward_hook(partial(written, stage)))
        with watching(block, watchers), topping_up(block, stages, len(calls)):
            outputs = [block.answer(call) for call in calls]
    means = {stage: total / max(1, tokens[stage]) for stage, total in sums.items()}
    magnitudes = {stage: floored(mean[0].square()).sqrt() for stage, mean in means.items()}
    energies = {stage: floored(mean[1]) for stage, mean in means.items()}
    peaks = {stage: floored(peak.square()).sqrt() for stage, peak in peaks.items()}
    return Reference(outputs, magnitudes, energies, peaks, dict(traces))
