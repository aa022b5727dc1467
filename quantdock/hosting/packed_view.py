"""How packed layers find their place in a model, without our knowing its names or its cuts.

The model is handed a tensor that looks like the layer's dense ``weight`` and holds no numbers, only
the row and the column that each element comes from. The model's own loader renames, permutes, fuses
and shards it as it would the weight. What it finally copies into a layer says which rows and
columns that layer needs. An operation that computes, rather than moves, gets the decoded weight.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from quantdock.checkpoint.read.stream import PackedLayer
from quantdock.errors import QuantdockError
from quantdock.hosting.plan.float16 import check_packed_fits_float16
from quantdock.weight import Weight
from quantdock.weight.sharding import cut_inputs, select_outputs

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_GATHERS = (aten.index.Tensor, aten.index_select.default, aten.repeat.default, aten.flip.default)
_OF_STORAGE = (aten.as_strided.default, aten.view.dtype)


class Part(NamedTuple):
    """Some outputs of one packed layer, with a run of its inputs."""

    layer: PackedLayer
    rows: Tensor
    columns: range

    def weights(self, device: torch.device, dtype: torch.dtype) -> list[Weight]:
        weights = select_among(_decoded(self.layer, device, dtype), self.rows)
        return [cut_inputs(weight, self.columns.start, self.columns.stop) for weight in weights]


def select_among(weights: Sequence[Weight], rows: Tensor) -> list[Weight]:
    """Some outputs of weights that stand side by side."""
    selected = []
    for owner, run in _runs(rows, [weight.out_features for weight in weights]):
        weight = weights[owner]
        is_all = torch.equal(run, torch.arange(weight.out_features, device="cpu"))
        selected.append(weight if is_all else select_outputs(weight, run.to(weight.codes.device)))
    return selected


def watch(weight: Tensor, receive: Callable[[Tensor, PackedView], bool]) -> None:
    """``receive`` is offered each view that is copied into ``weight``, and says if it took it."""
    weight.untyped_storage().quantdock_receive = receive  # type: ignore[attr-defined]


def unwatch(weight: Tensor) -> None:
    vars(weight.untyped_storage()).pop("quantdock_receive", None)


class PackedView(Tensor):
    layers: tuple[PackedLayer, ...]
    rows: Tensor  # of each element, counted through all of ``layers``
    columns: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        layers: tuple[PackedLayer, ...],
        rows: Tensor,
        columns: Tensor,
        dtype: torch.dtype,
        device: torch.device,
    ) -> PackedView:
        view = Tensor._make_wrapper_subclass(cls, rows.shape, dtype=dtype, device=device)
        view.layers, view.rows, view.columns = layers, rows, columns
        return view

    @classmethod
    def of(cls, layer: PackedLayer, dtype: torch.dtype) -> PackedView:
        sizes = layer.info.out_features, layer.info.in_features
        axes = (torch.arange(size, dtype=torch.int32, device="cpu") for size in sizes)
        rows, columns = torch.meshgrid(*axes, indexing="ij")  # broadcast, so they take no memory
        return cls((layer,), rows, columns, dtype, rows.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedView({self.layers[0].name}, {list(self.shape)})"

    def parts(self) -> list[Part] | None:
        """The view as runs of rows, or None unless it is rows that share one run of columns."""
        if self.ndim != 2 or not self.numel():
            return None
        if not (_is_constant(self.rows, 1) and _is_constant(self.columns, 0)):
            return None
        first = int(self.columns[0, 0])
        columns = range(first, first + self.shape[1])
        if (self.columns[0].diff() != 1).any():
            return None
        runs = _runs(self.rows[:, 0].long(), [layer.info.out_features for layer in self.layers])
        return [Part(self.layers[owner], run, columns) for owner, run in runs]

    def dense(self) -> Tensor:
        weights = (w for layer in self.layers for w in _decoded(layer, self.device, self.dtype))
        whole = torch.cat([weight.dequantize(self.dtype) for weight in weights])
        return whole[self.rows.to(self.device), self.columns.to(self.device)].contiguous()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # inference mode leaves composite operators whole
        if isinstance(first, PackedView):
            if operator._schema.is_mutable:
                raise QuantdockError(
                    f"the model's loader changes {first.layers[0].name} in place ({operator}), "
                    "which a packed layer does not allow"
                )
            if (result := first._moved(operator, args[1:], kwargs)) is not None:
                return result
        elif operator is aten.copy_.default and not first.is_meta:
            receive = getattr(first.untyped_storage(), "quantdock_receive", None)
            if receive is not None and receive(first, args[1]):
                return first
        elif operator is aten.cat.default and (result := _joined(*args, **kwargs)) is not None:
            return result
        args, kwargs = tree_map_only(PackedView, PackedView.dense, (args, kwargs))
        return operator(*args, **kwargs)

    def _moved(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of an operator that only moves elements, or None for any other."""
        if operator in (aten.clone.default, aten._to_copy.default):
            dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
            stays = dtype.is_floating_point and dtype.itemsize > 1
            return (
                PackedView(self.layers, self.rows, self.columns, dtype, device) if stays else None
            )
        if operator in _RESHAPES:
            operator = _reshaped
        elif operator in _OF_STORAGE or not (operator.is_view or operator in _GATHERS):
            return None
        if any(isinstance(leaf, PackedView) for leaf in tree_leaves(args)):
            return None
        args = tree_map_only(Tensor, Tensor.cpu, args)
        rows, columns = (operator(ids, *args, **kwargs) for ids in (self.rows, self.columns))
        if isinstance(rows, Tensor):
            return PackedView(self.layers, rows, columns, self.dtype, self.device)
        pieces = zip(rows, columns, strict=True)
        return [PackedView(self.layers, *piece, self.dtype, self.device) for piece in pieces]


def _decoded(layer: PackedLayer, device: torch.device, dtype: torch.dtype) -> list[Weight]:
    weights = layer.weights(device)
    for weight in weights if dtype == torch.float16 else ():
        check_packed_fits_float16(layer.name, weight)
    return weights


def _runs(rows: Tensor, heights: Sequence[int]) -> list[tuple[int, Tensor]]:
    """Of rows that are counted through several matrices: each run's matrix, and its rows there."""
    starts = torch.tensor([0, *itertools.accumulate(heights)], device="cpu")
    owners = torch.bucketize(rows, starts, right=True) - 1
    owners, lengths = owners.unique_consecutive(return_counts=True)
    runs = zip(owners.tolist(), rows.split(lengths.tolist()), strict=True)
    return [(owner, run - starts[owner]) for owner, run in runs]


def _is_constant(ids: Tensor, axis: int) -> bool:
    return ids.stride(axis) == 0 or bool((ids == ids.narrow(axis, 0, 1)).all())


def _reshaped(ids: Tensor, shape: Sequence[int]) -> Tensor:
    """Without writing out the rows' numbers for every column."""
    shape = torch.empty(ids.shape, device="meta").view(*shape).shape if shape else ()
    if shape and ids.ndim and shape[-1] == ids.shape[-1] and ids.stride(-1) == 0:
        return ids[..., :1].reshape(*shape[:-1], 1).expand(shape)
    return ids.reshape(shape)


def _joined(views: Sequence[Any], dim: int = 0) -> PackedView | None:
    if not all(isinstance(view, PackedView) for view in views):
        return None
    layers = tuple(dict.fromkeys(layer for view in views for layer in view.layers))
    if len({layer.info.in_features for layer in layers}) > 1:
        return None
    starts = itertools.accumulate((layer.info.out_features for layer in layers), initial=0)
    start_of = dict(zip(layers, starts, strict=False))

    def renumbered(view: PackedView) -> Tensor:
        numbers = [torch.arange(each.info.out_features) + start_of[each] for each in view.layers]
        return torch.cat(numbers).to("cpu", torch.int32)[view.rows]

    rows = torch.cat([renumbered(view) for view in views], dim)
    columns = torch.cat([view.columns for view in views], dim)
    return PackedView(layers, rows, columns, views[0].dtype, views[0].device)
