"""A backward pass through a whole model that holds one block, and one hidden state, at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from quantdock.quantize.journal import save_tensors
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.streams import hidden_first


@contextmanager
def _spilling(hidden: Tensor, folder: Path) -> Iterator[None]:
    """Keeps a block's input on disk between the forward pass and the backward one."""

    def pack(tensor: Tensor) -> Tensor | Path:
        if tensor.data_ptr() != hidden.data_ptr() or tensor.shape != hidden.shape:
            return tensor
        save_tensors(tensor.detach(), path := folder / uuid4().hex)
        return path

    def unpack(saved: Tensor | Path) -> Tensor:
        return torch.load(saved, weights_only=True) if isinstance(saved, Path) else saved

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
    hidden = hidden.new_empty(0)  # the graph keeps the hooks


def recomputed(
    model: StreamedModel, name: str, spill: Path, forward: Any, *args: Any, **kwargs: Any
) -> Any:
    """Runs a block without keeping it. The backward pass loads it and runs it again."""

    def load_and_run(hidden: Tensor, *others: Any) -> Any:
        with model.loaded(name):
            return forward(hidden.clone(), *others, **kwargs)

    args = hidden_first(model.blocks[name], args, kwargs)
    with _spilling(args[0], spill):
        return checkpoint(load_and_run, *args, use_reentrant=False)
