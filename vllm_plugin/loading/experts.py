"""Filling a layer of experts. vLLM's own loaders cut and place; we catch what they copy."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.read.dummy import random_weight
from quantdock.errors import QuantdockError
from quantdock.hosting.packed_view import PackedView, Part
from quantdock.layers.experts import Expert, QuantExperts
from quantdock.weight import Weight
from quantdock.weight.sharding import cut_inputs, cut_outputs, join_outputs, select_outputs
from vllm_plugin.layers.completeness import CompletenessCheck, misfit
from vllm_plugin.layers.expert_layout import DOWN, FIRST, activation_of, gate_and_up
from vllm_plugin.layers.install import Mover, install

Matrix = Weight | Tensor
Piece = Part | Matrix  # some neighbouring rows of one projection of one expert


class _Misfit(Exception):
    """A copy whose source does not have the shape, or the orientation, of its target."""


class _Catching(Tensor):
    """A parameter, or a view of one, that hands each copy into it to its storage's receiver."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (Tensor.copy_, Tensor.__setitem__) and isinstance(args[0], cls):
            with torch._C.DisableTorchFunctionSubclass():
                target, source = (
                    args[:2] if function is Tensor.copy_ else (args[0][args[1]], args[2])
                )
                if receive := getattr(target.untyped_storage(), "quantdock_catch", None):
                    receive(target.as_subclass(Tensor), source)
                    return args[0]
        return super().__torch_function__(function, types, args, kwargs)


class ExpertsLoader:
    """Fills one layer of experts, and packs it as soon as this rank's are all there."""

    def __init__(self, layer: Any, name: str, completeness: CompletenessCheck) -> None:
        self.layer, self.name, self._completeness = layer, name, completeness
        self._moe = layer.moe_config
        kinds = ("weight", "bias") if self._moe.has_bias else ("weight",)
        names = (f"{projection}_{kind}" for projection in (FIRST, DOWN) for kind in kinds)
        self._parameters: dict[str, Any] = {name: getattr(layer, name) for name in names}
        self._takes_adapters = layer.quant_method.moe_kernel is not None
        self._rounds = layer.quant_method.rounds
        self._device = layer.w2_weight.device
        self._quantize: Callable[[Tensor], Weight] | None = None
        self.move: Mover | None = None
        self._uncut_down: Tensor | None = None
        self._pieces: dict[tuple[str, int], dict[int, Piece]] = {}  # by their first row
        self._rows_left = self._all_rows = sum(
            p.shape[:2].numel() for p in self._parameters.values()
        )

    @property
    def reloads_itself(self) -> bool:
        return hasattr(self.layer, "packed")

    def quantize_on_arrival(self, quantize: Callable[[Tensor], Weight]) -> None:
        self._quantize = quantize

    def mark_unloaded(self) -> None:
        """What has arrived is known without marks."""

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        for name, parameter in self._parameters.items():
            parameter.untyped_storage().quantdock_catch = functools.partial(self._catch, name)
            stand_in: Any = nn.Parameter(parameter.data.as_subclass(_Catching), requires_grad=False)
            load = functools.partial(self._load, parameter.weight_loader)
            load.supports_moe_loading = True  # type: ignore[attr-defined]
            vars(stand_in).update(vars(parameter), weight_loader=load)
            vars(self.layer).pop(name, None)
            self.layer._parameters[name] = stand_in
        try:
            yield
        finally:
            for parameter in self._parameters.values():
                del parameter.untyped_storage().quantdock_catch
            self._hide_parameters()

    def finish(self) -> None:
        if not self.reloads_itself:
            self._name_what_is_missing()

    def finish_reload(self) -> None:
        if self._pieces:
            self._name_what_is_missing()

    def fill_randomly(self, spec: Spec) -> None:
        inner, hidden = self._moe.intermediate_size_per_partition, self._moe.hidden_dim
        whole, share = inner * self._moe.tp_size, self._own_share()

        def draw(expert: int, role: str) -> Matrix:
            name = f"{self.layer.layer_name}.{expert}.{self._name(role)}"
            is_down = role == "down"
            shape = (hidden, whole) if is_down else (whole, hidden)
            if (weight := random_weight(spec, name, *shape, self._device)) is None:
                shape = (hidden, inner) if is_down else (inner, hidden)
                return torch.randn(shape, device=self._device) / shape[1]
            return (cut_inputs if is_down else cut_outputs)(weight, *share)

        def expert(i: int) -> Expert:
            *gate, up, down = (draw(i, role) for role in (*self._first_roles(), "down"))
            sizes = inner if gate else None, inner, hidden
            biases = [torch.zeros(n) if n and self._moe.has_bias else None for n in sizes]
            return Expert(gate[0] if gate else None, up, down, *biases)

        self._pack(expert)
        self._hide_parameters()

    def _load(
        self, load: Callable[..., Any], param: Any, loaded_weight: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        self._uncut_down = loaded_weight if loaded_weight.ndim == 2 else None
        is_packed = isinstance(loaded_weight, PackedView)
        try:
            # gpt-oss's loader transposes its dense weights; packers have done that already.
            for source in (loaded_weight, loaded_weight.mT) if is_packed else (loaded_weight,):
                with contextlib.suppress(_Misfit):
                    return load(param, source, *args, **kwargs)
        finally:
            self._uncut_down = None
        inner = self._moe.intermediate_size_per_partition * self._moe.tp_size
        expected = f"experts of {self._moe.hidden_dim} features with {inner} inner ones"
        if isinstance(loaded_weight, PackedView):
            raise misfit(loaded_weight.layers[0], expected)
        raise QuantdockError(
            f"{self._completeness.source}: a tensor of {self.name} is {list(loaded_weight.shape)}, "
            f"but the model in config.json has {expected}"
        )

    def _catch(self, name: str, target: Tensor, source: Tensor) -> None:
        parameter = self._parameters[name]
        is_whole_rows = parameter.ndim == 2 or target.shape[-1] == parameter.shape[2]
        if target.shape != source.shape or not is_whole_rows:
            raise _Misfit
        if target.ndim == parameter.ndim:  # several experts
            for each in zip(target.unbind(), source.unbind(), strict=True):
                self._catch(name, *each)
            return
        if target.stride(0) != 1:
            raise QuantdockError(f"the model's loader scatters the rows of {self.name}")
        expert, start = divmod(target.storage_offset(), parameter.shape[1])
        pieces = self._pieces.setdefault((name, expert), {})
        for piece in self._pieces_of(name, source):
            if start in pieces:
                raise QuantdockError(
                    f"{self._completeness.source}: two tensors give {self.name} its expert {expert}"
                )
            pieces[start] = piece
            start += _height(piece)
        self._rows_left -= len(target)
        if self._rows_left == 0:
            self._name_what_is_missing()
            self._pack(self._expert)

    def _pieces_of(self, name: str, source: Tensor) -> list[Piece]:
        if isinstance(source, PackedView):
            if parts := source.parts():
                self._completeness.record(parts, has_bias=self._moe.has_bias)
                return [*parts]
            if source.T.parts():  # type: ignore[attr-defined]
                raise _Misfit
            source = source.dense()
        dtype = self.layer.params_dtype
        if self._quantize is None or source.ndim == 1:
            return [source.to(self._device, dtype, copy=True)]  # a loader may reuse its buffer
        uncut, uncut_shape = self._uncut_down, (len(source), source.shape[1] * self._moe.tp_size)
        if name.startswith(DOWN) and uncut is not None and uncut.shape == uncut_shape:
            whole = self._quantize(uncut.to(self._device, dtype))  # the same on any ranks
            return [cut_inputs(whole, *self._own_share())]
        return [self._quantize(source.to(self._device, dtype))]

    def _expert(self, number: int) -> Expert:
        def read(name: str, cuts: tuple[slice, ...]) -> list[Any]:
            if name not in self._parameters:
                return [None] * len(cuts)
            pieces = [piece for _, piece in sorted(self._pieces.pop((name, number)).items())]
            held, dtype = list[Matrix](), self.layer.params_dtype
            for each in pieces:
                held += each.weights(self._device, dtype) if isinstance(each, Part) else [each]
            return [_rows(held, cut) for cut in cuts]

        first, whole = gate_and_up(self.layer), (slice(None),)
        *gate, up = read(f"{FIRST}_weight", first)
        gate_bias, up_bias = [None, *read(f"{FIRST}_bias", first)][-2:]
        (down,), (down_bias,) = read(f"{DOWN}_weight", whole), read(f"{DOWN}_bias", whole)
        return Expert(gate[0] if gate else None, up, down, gate_bias, up_bias, down_bias)

    def _pack(self, expert: Callable[[int], Expert]) -> None:
        layer, self._rows_left = self.layer, self._all_rows
        packed = QuantExperts(
            map(expert, range(layer.local_num_experts)),
            dtype=layer.params_dtype,
            activation=activation_of(layer),
            weights_on_inputs=layer.apply_router_weight_on_input,
            top_k=layer.top_k,
            in_steps=self._takes_adapters,
            rounds=self._rounds,
        )
        install(layer, self.name, packed, self.move)

    def _name_what_is_missing(self) -> None:
        experts = range(self.layer.local_num_experts)
        for expert, (name, parameter) in itertools.product(experts, self._parameters.items()):
            pieces, row = self._pieces.get((name, expert), {}), 0
            while row in pieces:
                row += _height(pieces[row])
            if row != parameter.shape[1]:
                roles = self._first_roles() if name.startswith(FIRST) else ("down",)
                role = self._name(roles[row * len(roles) // parameter.shape[1]])
                what = f"{role}{' bias' * name.endswith('bias')} of its expert {expert}"
                raise self._completeness.missing(f"{self.layer.layer_name} the {what} on this rank")

    def _hide_parameters(self) -> None:
        for name, parameter in self._parameters.items():
            self.layer._parameters[name] = parameter
            if self.reloads_itself:
                del self.layer._parameters[name]
                if self._takes_adapters:  # which ask for the shapes
                    vars(self.layer)[name] = parameter.data

    def _own_share(self) -> tuple[int, int]:
        share, rank = self._moe.intermediate_size_per_partition, self._moe.tp_rank
        return rank * share, (rank + 1) * share

    def _first_roles(self) -> tuple[str, ...]:
        """vLLM calls the only first projection of an expert its gate."""
        return ("gate", "up") if self._moe.is_act_and_mul else ("gate",)

    def _name(self, role: str) -> str:
        return str(getattr(self.layer, f"ckpt_{role}_proj_name"))


def _height(piece: Piece) -> int:
    if isinstance(piece, Part):
        return len(piece.rows)
    return piece.out_features if isinstance(piece, Weight) else len(piece)


def _rows(pieces: list[Matrix], cut: slice) -> Matrix:
    """Rows of the pieces laid end to end. They stay packed unless they are packed differently."""
    ends = list(itertools.accumulate(map(_height, pieces)))
    rows, found = torch.arange(ends[-1], device="cpu")[cut], list[Matrix]()
    for piece, start, stop in zip(pieces, [0, *ends], ends, strict=False):
        own = rows[(rows >= start) & (rows < stop)] - start
        if len(own) == stop - start:
            found.append(piece)
        elif len(own):
            found.append(select_outputs(piece, own) if isinstance(piece, Weight) else piece[own])
    packed = [each for each in found if isinstance(each, Weight)]
    if len(packed) == len(found) and len(joined := join_outputs(packed)) == 1:
        return joined[0]
    return torch.cat([each.dequantize() if isinstance(each, Weight) else each for each in found])
