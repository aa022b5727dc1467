"""Many forward passes of a model, each paused where it enters a block.

The model's own code runs between blocks, so each block gets exactly what the model would give it:
masks, positions, a token's own embeddings for that block, or keys that an earlier block kept.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from quantdock.errors import QuantdockError
from quantdock.quantize.model.streamed_model import StreamedModel


class StopForward(Exception):
    """Ends a forward pass that has given what was wanted."""


def run_on(model: StreamedModel, windows: Tensor) -> Tensor:
    """The model's first output: logits, or an embedder's hidden states."""
    names = ["input_ids", *["decoder_input_ids"] * bool(model.module.config.is_encoder_decoder)]
    inputs: dict[str, Any] = dict.fromkeys(names, windows.to(model.device))
    if getattr(model.config, "use_cache", None) is not None or model.writes_text:
        inputs["use_cache"] = False
    output: Tensor = model.module(**inputs)[0]
    return output


def hidden_first(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """The positional arguments, with the hidden state taken out of ``kwargs`` if it is there."""
    if args:
        return args
    return (kwargs.pop(list(inspect.signature(type(module).forward).parameters)[1]),)


def main_part(output: Any) -> Tensor:
    main: Tensor = output if isinstance(output, Tensor) else output[0]
    return main


def kept_on(device: torch.device, output: Any) -> Any:
    """A module's output with a copy of its main part there, and without its maps of attention."""
    main = main_part(output).to(device, copy=True)
    if not isinstance(output, tuple | list):
        return main if isinstance(output, Tensor) else output
    return (main, *(None if _is_attention_map(each) else each for each in output[1:]))


def _is_attention_map(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.ndim != 4 or value.shape[2] != value.shape[3]:
        return False
    return bool(value[0, 0, -1].min() >= 0 and 0 < value[0, 0, -1].sum() < 1.01)


@dataclass(eq=False)
class Call:
    """One window's arguments for one block."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None  # what the model goes on with

    @property
    def hidden(self) -> Tensor:
        hidden: Tensor = self.args[0]
        return hidden

    def others(self) -> list[Any]:
        return tree_leaves((self.args[1:], self.kwargs))


class Streams:
    """One forward pass for each window, pausing at every block and at ``head``."""

    def __init__(self, model: StreamedModel, store: torch.device, head: str | None = None) -> None:
        self._model, self._store = model, store
        self._pauses = model.blocks | ({head: model.module.get_submodule(head)} if head else {})
        self._passes: list[greenlet] = []
        self.calls: list[Call] = []
        self.outputs: list[Tensor] = []  # the model's own, once the passes have ended

    def __enter__(self) -> Streams:
        return self

    def __exit__(self, *_: object) -> None:
        self.keep(slice(0))

    @property
    def block(self) -> str | None:
        """The one at which all passes wait."""
        name = self.calls[0].name if self.calls else None
        return name if name in self._model.blocks else None

    def start(
        self, windows: Iterable[Tensor], embeddings: Mapping[str, Tensor] | None = None
    ) -> None:
        """A pass takes a window, or a batch of them. ``embeddings`` replace those in the files."""
        batches = map(torch.atleast_2d, windows)
        self._passes = [greenlet(partial(run_on, self._model, each)) for each in batches]
        self._go_on([()] * len(self._passes), embeddings or {})

    def advance(self) -> None:
        """Once every call has its output."""
        if not self.calls:
            return
        stack, _, number = self.calls[0].name.rpartition(".")
        is_last = int(number) + 1 == len(self._model.module.get_submodule(stack))
        calls, self.calls = self.calls[::-1], []
        answers = ((kept_on(self._model.device, calls.pop().output),) for _ in self._passes)
        self._go_on(answers, {} if is_last else None)

    def finish(self, number: int) -> Tensor:
        """One pass's output. If it waits at the head, the model must hold that."""
        if self.outputs:
            return self.outputs[number]
        call = self.calls[number]
        logits = self._pauses[call.name](call.hidden.to(self._model.device))
        output: Tensor = self._passes[number].switch(logits)
        return output

    def keep(self, numbers: slice) -> None:
        """End the other passes now, as unwinding one later would change torch's modes."""
        kept = self._passes[numbers]
        for each in self._passes:
            if each not in kept and each:
                each.throw()
        self._passes, self.calls, self.outputs = kept, self.calls[numbers], self.outputs[numbers]

    def _go_on(
        self, answers: Iterable[tuple[Any, ...]], embeddings: Mapping[str, Tensor] | None
    ) -> None:
        """The matrices outside the blocks are loaded unless ``embeddings`` is None."""
        with ExitStack() as stack:
            if embeddings is not None and self._passes:
                stack.enter_context(self._model.loaded(None))
                stack.enter_context(self._model.holding(embeddings))
            for name, module in self._pauses.items():
                stack.enter_context(patch.object(module, "forward", partial(_pause, name, module)))
            for each, answer in zip(self._passes, answers, strict=True):
                self._receive(each.switch(*answer))

    def _receive(self, reached: Call | Tensor) -> None:
        if isinstance(reached, Tensor):
            self.outputs.append(reached.to(self._store))
            return
        # Through `data`, because the paused pass still refers to these tensors.
        reached.hidden.data = reached.hidden.data.to(self._store)
        if self.calls:
            if reached.name != self.calls[0].name:
                raise QuantdockError(f"the text decides whether the model runs {reached.name}")
            for own, first in zip(reached.others(), self.calls[0].others(), strict=False):
                if _are_equal(own, first):
                    own.data = first.data  # one mask and one rotary table serve all windows
        self.calls.append(reached)


def _pause(name: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    driver = getcurrent().parent
    assert driver is not None
    return driver.switch(Call(name, hidden_first(module, args, kwargs), kwargs))


def _are_equal(one: Any, other: Any) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return False
    alike = (one.dtype, one.device) == (other.dtype, other.device)
    return alike and one.data_ptr() != other.data_ptr() and one.equal(other)
