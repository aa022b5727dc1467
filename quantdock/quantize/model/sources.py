"""Where in a checkpoint each of a model's tensors is, and what our output calls it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from quantdock.checkpoint.read.architecture import tied_tensors
from quantdock.checkpoint.read.renaming import Naming
from quantdock.modeling.experts import SplitExperts, Stacking
from quantdock.quantize.model.dense_form import DenseForm


@dataclass(frozen=True)
class TensorSource:
    stored: str
    written: str  # the stored tensor's name in the output
    shape: tuple[int, ...]  # that the stored tensor must have
    view: Callable[[Tensor], Tensor] = lambda tensor: tensor  # the model's part of it
    expert: str | None = None  # the layer's name, where it is one matrix of a stack

    @property
    def layer(self) -> str:
        """Its name once it is packed."""
        return self.expert or self.written.removesuffix(".weight")


def match_sources(model: Any, files: DenseForm) -> dict[str, TensorSource]:
    """By name in the model, whose stacked experts and Conv1D layers become linear layers.

    A tensor that is missing, or that Transformers rearranges as it loads, gets no entry.
    """
    naming = Naming(model)
    stored = {naming.tensor(name): name for name in files.tensors}
    plain = {name: each for name, each in stored.items() if not naming.is_rearranged(each)}
    # A file that holds only the base model's tensors lacks their prefix, which engines want.
    prefix = f"{model.base_model_prefix}."
    is_base = all(name in (each, prefix + each) for name, each in stored.items())
    written = {each: name if is_base else each for name, each in stored.items()}
    sources = {
        name: TensorSource(plain[name], written[plain[name]], tuple(tensor.shape))
        for name, tensor in model.state_dict().items()
        if name in plain
    }
    for name, module in list(model.named_modules()):
        if stacking := Stacking.of(module):
            sources |= _split(model, name, stacking, stored, written, sources)
        elif isinstance(module, Conv1D):
            model.set_submodule(name, layer := _linear(module.weight.shape[::-1]))
            layer.bias = module.bias
            if source := sources.get(f"{name}.weight"):
                sources[f"{name}.weight"] = replace(source, view=torch.t)
    for name, other in tied_tensors(model):
        own, theirs = sources.get(name), sources.get(other)
        if own and theirs and not files.read(own.stored).equal(files.read(theirs.stored)):
            continue  # Transformers keeps both then
        if source := theirs or own:
            sources[name] = sources[other] = source
    return sources


def _linear(shape: tuple[int, ...]) -> nn.Linear:
    return nn.Linear(shape[1], shape[0], bias=False, device="meta").requires_grad_(False)


def _split(
    model: Any,
    name: str,
    stacking: Stacking,
    stored: dict[str, str],
    written: dict[str, str],
    sources: dict[str, TensorSource],
) -> dict[str, TensorSource]:
    apart = [each for each in stacking.spellings if f"{name}.0.{each[0]}.weight" in stored]
    parts = (apart or stacking.spellings)[0]
    stacks = {key: sources.pop(f"{name}.{key}", None) for key in (stacking.first, "down_proj")}
    shapes, found = [stacking.shape(part) for part in range(len(parts))], {}
    for expert in range(stacking.count):
        for part, layer in enumerate(parts):
            own, key = f"{name}.{expert}.{layer}.weight", stacking.parameter_of(part)
            if own in stored:
                found[own] = TensorSource(stored[own], written[stored[own]], tuple(shapes[part]))
            elif stack := stacks[key]:
                owner = stack.written.removesuffix(f".{key}")
                owner = name if owner == stack.written else owner
                view = partial(stacking.matrix, expert=expert, part=part)
                found[own] = replace(stack, view=view, expert=f"{owner}.{expert}.{layer}")
    experts = [dict(zip(parts, map(_linear, shapes), strict=True)) for _ in range(stacking.count)]
    model.set_submodule(name, SplitExperts(stacking, experts))
    return found
