"""The true shapes of layers that a format padded without recording it."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch

from quantdock.checkpoint.config.names import usual_name
from quantdock.checkpoint.read.layouts.fusions import Fusions
from quantdock.checkpoint.read.renaming import Naming
from quantdock.checkpoint.read.skeleton import empty_model
from quantdock.errors import QuantdockError
from quantdock.weight.exl3 import RING
from quantdock.weight.packing import round_up

Shape = tuple[int, int]  # outputs, inputs


def unpadded_shapes(folder: Path, stored: Mapping[str, Shape], multiple: int) -> dict[str, Shape]:
    """A size that the model does not explain stays as stored, and its host refuses any misfit."""
    try:
        with torch.device("meta"):
            model = empty_model(folder)
    except QuantdockError:  # an engine may still know the model
        return dict(stored)
    sizes = defaultdict[str, set[int]](set)  # of the matrices in and below each module
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.ndim > 1 and not name.endswith("bias"):
            for end in range(name.count(".") + 1):
                sizes[name.rsplit(".", end)[0]].update(parameter.shape[-2:])
    modules, naming, shapes = dict(model.named_modules()), Naming(model), {}
    fusions = Fusions(model)
    for layer, (outputs, inputs) in stored.items():
        name = naming.layer(usual_name(layer))
        if isinstance(module := modules.get(name), torch.nn.Embedding):
            shapes[layer] = outputs, _unpadded(inputs, {module.embedding_dim}, RING)
            continue
        if isinstance(module, torch.nn.Linear):
            possible = {module.out_features}, {module.in_features}
        elif fusion := fusions.of(layer):
            possible = {fusion.outputs.get(layer, sum(fusion.outputs.values()))}, {fusion.inputs}
        else:  # one expert of a stack
            while name and name not in sizes:
                name = name.rpartition(".")[0]
            possible = sizes[name], sizes[name]
        shapes[layer] = (
            _unpadded(outputs, possible[0], multiple),
            _unpadded(inputs, possible[1], multiple),
        )
    return shapes


def _unpadded(stored: int, possible: set[int], multiple: int) -> int:
    fitting = [size for size in possible if round_up(size, multiple) == stored]
    return fitting[0] if len(fitting) == 1 else stored
