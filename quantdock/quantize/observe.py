"""Run a block over the calibration windows and watch what its layers receive."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from quantdock.quantize.architectures import Stage
from quantdock.quantize.model import DecoderBlock

_PANEL = 192


@contextmanager
def fast_products() -> Iterator[None]:
    """TF32 on a GPU: float32's range, and ample precision for sums over thousands of tokens."""
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


@contextmanager
def watching(
    block: DecoderBlock, watchers: list[tuple[str, Callable[[Tensor], None]]]
) -> Iterator[None]:
    """Call each watcher with the [tokens, channels] input of the module it names."""
    with ExitStack() as stack:
        for name, watcher in watchers:
            stack.enter_context(
                block.module.get_submodule(name).register_forward_pre_hook(
                    lambda _, args, watcher=watcher: watcher(args[0].flatten(0, -2))
                )
            )
        stack.enter_context(fast_products())
        yield


class SecondMoment:
    """The sum of ``x^T x``. A CPU computes only the lower triangle, which halves the work."""

    def __init__(self, size: int, device: torch.device):
        self._sum = torch.zeros(size, size, device=device)
        self._panel = _PANEL if device.type == "cpu" else size
        self.tokens = 0

    def add(self, x: Tensor) -> None:
        self.tokens += len(x)
        for start in range(0, x.shape[1], self._panel):
            stop = start + self._panel
            self._sum[start:stop, :stop].addmm_(x[:, start:stop].T, x[:, :stop])

    def total(self) -> Tensor:
        return self._sum.tril() + self._sum.tril(-1).T


@dataclass
class Reference:
    """What the original block does on the original model's hidden states, window by window."""

    outputs: list[Tensor]
    magnitudes: dict[Stage, Tensor]  # mean |x| of each input channel
    energies: dict[Stage, Tensor]  # mean x^2, with every token scaled to the same length
    peaks: dict[Stage, Tensor]  # max |x|
    # A stage's input or, if it writes, its output plus the residual. None for experts.
    traces: dict[Stage, list[Tensor]]


def observe(block: DecoderBlock, hidden: list[Tensor], traced: bool) -> Reference:
    sums: dict[Stage, Tensor] = {}
    peaks: dict[Stage, Tensor] = {}
    tokens: dict[Stage, int] = defaultdict(int)
    traces: dict[Stage, list[Tensor]] = defaultdict(list)
    residuals: dict[Stage, Tensor] = {}
    store = hidden[0].device

    def read(stage: Stage, x: Tensor) -> None:
        size = x.abs()
        if len(x):
            peaks[stage] = torch.maximum(peaks[stage], size.amax(0))
            sums[stage][0] += size.sum(0)
            squares = size.square_()
            sums[stage][1] += squares.mean(1).clamp(min=1e-20).reciprocal() @ squares
            tokens[stage] += len(x)
        if traced and not (stage.writes or stage.routed):
            traces[stage].append(x.to(store))

    def written(stage: Stage, _module: object, _args: object, output: Tensor) -> None:
        traces[stage].append((output.flatten(0, -2) + residuals.get(stage, 0)).to(store))

    watchers: list[tuple[str, Callable[[Tensor], None]]] = []
    with ExitStack() as stack:
        for stage in block.architecture.stages:
            columns = block.weight(stage.layers[0]).shape[1]
            sums[stage] = torch.zeros(2, columns, device=block.device)
            peaks[stage] = torch.zeros(columns, device=block.device)
            watchers.append((stage.readers[0], partial(read, stage)))
            if traced and stage.residual:
                watchers.append((stage.residual, partial(residuals.__setitem__, stage)))
            if traced and stage.writes:
                layer = block.module.get_submodule(stage.layers[0])
                stack.enter_context(layer.register_forward_hook(partial(written, stage)))
        with watching(block, watchers):
            outputs = [block(window).to(store) for window in hidden]
    magnitudes = {stage: total[0] / max(1, tokens[stage]) for stage, total in sums.items()}
    energies = {stage: total[1] / max(1, tokens[stage]) for stage, total in sums.items()}
    return Reference(outputs, magnitudes, energies, peaks, dict(traces))
