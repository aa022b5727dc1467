"""A block's anatomy, from watching it run on a few tokens."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantdock.checkpoint.config.names import is_router
from quantdock.quantize.model.anatomy import Stage
from quantdock.quantize.model.block import Block
from quantdock.quantize.model.streams import Call, main_part

_NARROWEST = 32
_TINY_OUTPUTS, _TINY_RATIO = 128, 32  # such as the gates of linear attention, one for each head


@dataclass(frozen=True, eq=False)
class Event:
    """One run of a module that has a weight."""

    name: str
    module: Any
    x: Tensor
    y: Tensor
    expert: str | None  # the one that it is part of

    @property
    def is_norm(self) -> bool:
        return bool(self.module.weight.ndim == 1 and self.x.numel() == self.y.numel())

    @property
    def experts(self) -> str | None:
        return self.expert and self.expert.rpartition(".")[0]

    def reads(self, tensor: Tensor) -> bool:
        return self.x.flatten().equal(tensor.flatten())


def trace(block: Block, call: Call) -> tuple[list[Event], Tensor]:
    """The events in order and the block's output. Of each list of experts, one stands for all."""
    events: list[Event] = []
    inputs: dict[str, Tensor] = {}
    examples: dict[str | None, str | None] = {}

    def before(name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point() and args[0].numel():
            inputs[name] = args[0].clone()

    def after(name: str, module: nn.Module, _: object, output: Any) -> None:
        if name in inputs:
            expert = re.match(r"(.*\.)?experts\.\d+(?=\.)", name)
            y = main_part(output).clone()
            event = Event(name, module, inputs.pop(name), y, expert and expert[0])
            if examples.setdefault(event.experts, event.expert) == event.expert:
                events.append(event)

    with ExitStack() as stack:
        for name, module in block.module.named_modules():
            if module._parameters.get("weight") is not None:
                stack.enter_context(module.register_forward_pre_hook(partial(before, name)))
                stack.enter_context(module.register_forward_hook(partial(after, name)))
        output = block(call)
    runs = Counter(event.name for event in events)
    return [event for event in events if runs[event.name] == 1], output


def has_unseen_layers(block: Block, events: list[Event]) -> bool:
    seen = tuple(f"{event.experts or event.name}." for event in events)
    layers = (name for name, each in block.module.named_modules() if isinstance(each, nn.Linear))
    return not all(f"{name}.".startswith(seen) for name in layers)


def is_worth_packing(name: str, layer: nn.Module) -> bool:
    """Routers and tiny projections save little, and are sensitive to rounding."""
    if not isinstance(layer, nn.Linear) or is_router(name):
        return False
    outputs, inputs = layer.weight.shape
    is_tiny = outputs < _TINY_OUTPUTS and inputs >= _TINY_RATIO * outputs
    return min(outputs, inputs) >= _NARROWEST and not is_tiny


def _is_plain(event: Event) -> bool:
    """A subclass may compute something else."""
    expected = nn.functional.linear(event.x, event.module.weight, event.module.bias)
    return expected.shape == event.y.shape and _distance(event.y, expected) < 1e-4


def _distance(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def sharing_inputs(events: list[Event]) -> list[list[Event]]:
    """The layers to quantize, by their input."""
    groups: list[list[Event]] = []
    for event in events:
        if is_worth_packing(event.name, event.module) and _is_plain(event):
            alike = (g for g in groups if g[0].expert == event.expert and event.reads(g[0].x))
            if (group := next(alike, None)) is None:
                groups.append(group := [])
            group.append(event)
    return groups


def in_each_expert(block: Block, events: list[Event]) -> Iterator[tuple[str, ...]]:
    """The names that one expert's layers have in every expert of its list."""
    example, experts = events[0].expert, events[0].experts
    assert example and experts
    for number, _ in block.module.get_submodule(experts).named_children():
        yield tuple(f"{experts}.{number}{event.name.removeprefix(example)}" for event in events)


def reads_the_routed_tokens(group: list[Event], events: list[Event]) -> bool:
    expert = group[0].expert
    return bool(expert) and next(e for e in events if e.expert == expert).reads(group[0].x)


def stages_of(
    block: Block, group: list[Event], events: list[Event], output: Tensor
) -> Iterator[Stage]:
    first = group[0]
    if first.expert:
        each = list(in_each_expert(block, group))
        if reads_the_routed_tokens(group, events):
            each = [tuple(layer for layers in each for layer in layers)]
        yield from (Stage(layers, experts=first.experts) for layers in each)
        return
    writes = len(group) == 1 and first.y.shape[-1] == output.shape[-1]
    residual, scale = _residual(first, events, output) if writes else (None, 1.0)
    yield Stage(tuple(event.name for event in group), None, writes, residual, scale)


def _residual(writer: Event, events: list[Event], output: Tensor) -> tuple[str | None, float]:
    """Looks for an earlier input and a later one that differ by a multiple of this output."""
    at, y = events.index(writer), writer.y.flatten()
    for earlier in (event for event in events[:at] if event.x.shape == writer.y.shape):
        for later in (*(event.x for event in events[at + 1 :]), output):
            if later.numel() == len(y):
                added = later.flatten() - earlier.x.flatten()
                scale = float(added @ y / (y @ y))
                if abs(scale) > 1e-3 and _distance(added, scale * y) < 1e-3:
                    return earlier.name, float(f"{scale:.4g}")
    return None, 1.0


def norm_offsets(events: list[Event]) -> dict[str, float]:
    """A norm that gives something with a weight of zero multiplies by one more than its weight."""
    offsets = {}
    for event in events:
        if event.is_norm and "norm" in type(event.module).__name__.lower() and not event.expert:
            zeros = {name: torch.zeros_like(p) for name, p in event.module.named_parameters()}
            try:
                output = torch.func.functional_call(event.module, zeros, (event.x,))
            except (TypeError, AttributeError):  # it needs a gate too
                output = torch.func.functional_call(event.module, zeros, (event.x, event.x))
            offsets[event.name] = float(main_part(output).any())
    return offsets
