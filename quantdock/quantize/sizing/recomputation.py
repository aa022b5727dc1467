"""A backward pass through a whole model that holds one block, and one hidden state, at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from quantdock.quantize.journal import save_tensors
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.streams import hidden_first


class Spill:
    """Keeps each block's input on disk between the forward pass and the backward one."""

    def __init__(self, folder: Path) -> None:
        self._paths = (folder / str(number) for number in itertools.count())

    @contextmanager
    def saving(self, hidden: Tensor) -> Iterator[None]:
        def pack(tensor: Tensor) -> Tensor | Path:
            if tensor.data_ptr() != hidden.data_ptr() or tensor.shape != hidden.shape:
                return tensor
            save_tensors(tensor.detach(), path := next(self._paths))
            return path

        def unpack(saved: Tensor | Path) -> Tensor:
            return torch.load(saved, weights_only=True) if isinstance(saved, Path) else saved

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
        hidden = hidden.new_empty(0)  # the graph keeps the hooks


def recomputed(
    model: StreamedModel, name: str, spill: Spill, forward: Any, *args: Any, **kwargs: Any
) -> Any:
    """Runs a block without keeping it. The backward pass loads it and runs it again."""

    def load_and_run(hidden: Tensor, *others: Any) -> Any:
        with model.loaded(name):
            return forward(hidden.clone(), *others, **kwargs)

    block: nn.Module = model.blocks[name]
    args = hidden_first(block, args, kwargs)
    with spill.saving(args[0]):
        return checkpoint(load_and_run, *args, use_reentrant=False)
