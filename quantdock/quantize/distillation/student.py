"""A packed model, whole on one device, with all that its files leave free made trainable."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.checkpoint import checkpoint

from quantdock.checkpoint.config.names import is_expert
from quantdock.checkpoint.store.tensors import TensorFiles
from quantdock.errors import QuantdockError
from quantdock.quantize.distillation import ranks
from quantdock.quantize.distillation.layer import WIDEST_MOVING, Adjusted, TrainedWeight
from quantdock.quantize.distillation.storage import (
    CODES,
    INPUT_SCALES,
    SCALES,
    Place,
    free_parts,
    tensors_of,
)
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.streams import hidden_first, run_on
from quantdock.quantize.model.whole import quick_dtype, quick_products
from quantdock.weight import Weight

NORMS = "norms"  # and every other dense vector, such as a bias


class _Layer(NamedTuple):
    trained: TrainedWeight
    places: dict[str, Place]


def stored_files(model: StreamedModel) -> TensorFiles:
    """As they are on disk, where a checkpoint shows stacks apart and drops padding."""
    source = model.stored.checkpoint
    files = None if source.files.is_translated else TensorFiles(model.folder, packed=True)
    if files is None or files.headers.keys().isdisjoint(source.dense_names):
        raise QuantdockError(f"{model.folder} is in a layout that quantdock reads but cannot write")
    if not source.layers:
        raise QuantdockError(f"{model.folder} is not quantized: use `quantdock quantize`")
    return files


def mean_bits(model: StreamedModel) -> float:
    layers = model.stored.checkpoint.layers.values()
    sizes = [(each.out_features * each.in_features, each.stored_bits) for each in layers]
    return sum(count * bits for count, bits in sizes) / sum(count for count, _ in sizes)


class Student:
    """It takes ``model`` over. Codes move only if ``is_roomy``, as that takes 2 bytes for each."""

    def __init__(
        self, model: StreamedModel, is_roomy: bool, advance: Callable[[], None] = lambda: None
    ) -> None:
        self._model, self._is_roomy, self._files = model, is_roomy, stored_files(model)
        self.device, self._dtype = model.device, quick_dtype(model.device)
        self.bits = mean_bits(model)
        self.code_rate = torch.zeros((), device=self.device)
        self._layers: dict[str, _Layer] = {}
        self._dense: dict[str, Adjusted] = {}
        self._parts: dict[str, list[Adjusted]] = defaultdict(list)
        self._load(None, [name for name in model.sources if model.block_of(name) is None])
        for name, block in model.blocks.items():
            self._load(name, [each for each in model.names_in(name) if each in model.sources])
            vars(block)["forward"] = partial(checkpointed, block)
            advance()
        self.moving = [each for each, _ in self._layers.values() if each.positions is not None]

    def _load(self, block: str | None, names: list[str]) -> None:
        model, parameters = self._model, []
        layers = {name: model.packed_layer(name) for name in names}
        shared: list[Adjusted] = []  # fused layers must keep one rotation
        for name in names:
            if (layer := layers[name]) and layer not in self._layers:
                weights = model.stored.checkpoint.weights(layer, self.device)
                if len(weights) == 1:
                    self._layers[layer] = self._layer(layer, weights[0], block, shared)
            if layer and layer in self._layers:
                self._install(name, self._layers[layer].trained, self._dtype)
            else:
                parameters.append(name)
        tensors = model.read(parameters, self._dtype)
        for name, tensor in tensors.items():
            if (adjusted := self._adjusted(name, tensor)) is not None:
                is_narrow = adjusted.dtype == self._dtype
                self._install(name, adjusted, self._dtype if is_narrow else torch.float32)
            else:
                model.holding({name: tensor})

    def _layer(
        self, name: str, weight: Weight, block: str | None, shared: list[Adjusted]
    ) -> _Layer:
        names = self._model.stored.checkpoint.layers[name].tensor_names
        stored = {n: self._files.load(n).to(self.device) for n in names if n in self._files.headers}
        places, scales, inputs = free_parts(weight, stored), None, None
        # Ranks would wait for each other at an expert that only some of them have reached.
        is_reached = block is not None and not (ranks.count() > 1 and is_expert(name))
        if not (self._is_roomy and is_reached and weight.bits <= WIDEST_MOVING) or (
            weight.layout.has_trellis
        ):
            places.pop(CODES, None)
        if SCALES in places:
            self._parts[SCALES].append(scales := Adjusted(weight.scales, places[SCALES].dtype))
        if INPUT_SCALES in places and weight.rotation is not None:
            start = weight.rotation.input_scales
            if (inputs := next((each for each in shared if each.start.equal(start)), None)) is None:
                shared.append(inputs := Adjusted(start, places[INPUT_SCALES].dtype))
                self._parts[INPUT_SCALES].append(inputs)
        rate = self.code_rate if CODES in places else None
        return _Layer(
            TrainedWeight(weight, self._dtype, scales, inputs, rate, self._is_roomy), places
        )

    def _adjusted(self, name: str, tensor: Tensor) -> Adjusted | None:
        """For a vector that the files hold just as the model does."""
        stored, (path, _, attribute) = self._model.sources[name].stored, name.rpartition(".")
        if stored in self._dense:  # tied
            return self._dense[stored]
        header = self._files.headers.get(stored)
        is_parameter = attribute in self._model.module.get_submodule(path)._parameters
        if not (header and is_parameter and tensor.ndim == 1 and header.shape == tensor.shape):
            return None
        if not (header.dtype.is_floating_point and tensor.isfinite().all()):  # some are bounds
            return None
        units = tensor.abs().clamp(min=tensor.abs().mean() / 10)
        self._dense[stored] = adjusted = Adjusted(tensor, header.dtype, units)
        self._parts[NORMS].append(adjusted)
        return adjusted

    def _install(self, name: str, maker: nn.Module, dtype: torch.dtype) -> None:
        path, _, attribute = name.rpartition(".")
        owner = self._model.module.get_submodule(path)
        anchor = torch.empty(0, dtype=dtype, device=self.device)
        setattr(owner, attribute, nn.Parameter(anchor))
        register_parametrization(owner, attribute, maker, unsafe=True)

    def __call__(self, windows: Tensor) -> Tensor:
        with quick_products(self.device):
            return run_on(self._model, windows)

    @property
    def trained_parts(self) -> list[str]:
        parts = (SCALES, INPUT_SCALES, NORMS)
        return [CODES] * bool(self.moving) + [part for part in parts if part in self._parts]

    def parameters(self) -> list[Tensor]:
        return [each.change for own in self._parts.values() for each in own]

    def state(self) -> list[Tensor]:
        """All that training changes, in place."""
        changes = [change.data for change in self.parameters()]
        return changes + [each.positions for each in self.moving if each.positions is not None]

    @torch.no_grad()
    def tensors(self) -> dict[str, Tensor]:
        """Those of the files that are trained, as they would be now."""

        def fetched(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: each.to("cpu", non_blocking=True) for name, each in tensors.items()}

        found = fetched({name: each.stored() for name, each in self._dense.items()})
        for trained, places in self._layers.values():
            found |= fetched(tensors_of(trained.weight(), places)) if places else {}
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return found


def checkpointed(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Only a block's input is kept, so only one block at a time is dense."""
    hidden, *rest = hidden_first(block, args, kwargs)

    def run(hidden: Tensor) -> Any:
        # A copy, as some blocks add to their input where it is.
        return type(block).forward(block, hidden.clone(), *rest, **kwargs)

    return checkpoint(run, hidden, use_reentrant=False, preserve_rng_state=False)
