"""A packed layer's ``weight``, for code that expects a matrix there."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from quantdock.errors import QuantdockError

_READ_ONLY = (
    "a packed layer's weight cannot be changed: to merge an adapter or edit the weights, load the "
    "model with quantdock.load_model(path, dequantize=True)"
)


class DenseView(Tensor):
    """Has a shape, a dtype and a device for free, and is decoded whenever its values are read."""

    decode: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: type["DenseView"],
        decode: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "DenseView":
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        view.decode = decode
        return view

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        parameters = operator._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | (kwargs or {})
        for each in parameters:
            is_written = each.alias_info is not None and each.alias_info.is_write
            if is_written and any(isinstance(t, cls) for t in tree_leaves(given.get(each.name))):
                raise QuantdockError(_READ_ONLY)
        args, kwargs = tree_map_only(cls, lambda view: view.decode(), (args, kwargs or {}))
        result = operator(*args, **kwargs)
        if not operator.is_view:
            return result
        # Or a write to a slice would be lost without a word.
        return tree_map_only(Tensor, lambda t: cls(lambda: t, t.shape, t.dtype, t.device), result)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, _: Tensor) -> None:
        raise QuantdockError(_READ_ONLY)

    def tolist(self) -> list[Any]:
        return self.decode().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.decode().numpy(force=force)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.decode())
