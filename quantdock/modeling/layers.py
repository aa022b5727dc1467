"""What stands in a Transformers model where it had dense matrices."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from quantdock.checkpoint.formats import TARGETS, layout_of, read_layer
from quantdock.checkpoint.formats.compressed_tensors import scheme_of
from quantdock.errors import QuantdockError, naming
from quantdock.layers.dense_view import DenseView
from quantdock.layers.embedding import ROW_KERNEL, look_up_rows, serves_as_table
from quantdock.layers.linear import QuantLinear
from quantdock.weight import Weight


class LinearSlot(nn.Linear):
    """Empty while Transformers loads and places the rest of the model; then it gets ``layer``.

    It is an ``nn.Linear`` with a bias of its own, so that PEFT and Transformers treat it as one.
    """

    _is_hf_initialized = True
    _hf_quantized_needs_local_tp = True  # under tensor parallelism, it takes plain tensors

    def __init__(self, in_features: int, out_features: int, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        self.register_parameter("bias", bias)
        self.layer: QuantLinear | None = None
        self.saved_as: str | None = None  # the target in which a state dict holds it

    def fill(self, weights: list[Weight], dtype: torch.dtype) -> None:
        self.layer = QuantLinear(weights, dtype=dtype).train(self.training)
        for part in self.layer.parts:
            part.may_train = True

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if self.layer is None:
            return torch.empty(0)
        parts, part = self.layer.parts, self.layer.parts[0]
        if torch.compiler.is_compiling():  # for its dtype or device: it cannot be decoded there
            return torch.empty(0, dtype=part.dtype, device=part.device)
        return DenseView(
            lambda: torch.cat([each.unpack().dequantize(each.dtype) for each in parts]),
            (self.layer.out_features, self.layer.in_features),
            part.dtype,
            part.device,
        )

    def forward(self, x: Tensor) -> Tensor:
        assert self.layer is not None
        part, own = self.layer.parts[0], self.bias
        bias = None if own is None else own.to(part.device, part.dtype)
        if x.device == part.device and x.dtype == part.dtype:
            return self.layer.forward(x, bias)
        # A layer that the device map left on the CPU runs there, instead of being copied each call.
        return self.layer.forward(x.to(part.device, part.dtype), bias).to(x.device, x.dtype)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The layer as a checkpoint stores it, which is what makes ``save_pretrained`` work."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.layer is None or self.saved_as is None:
            return
        weight = self.layer.parts[0].unpack()
        for suffix, tensor in TARGETS[self.saved_as].write(weight).items():
            # Copies: fused layers share a rotation, and Transformers refuses shared memory.
            destination[prefix + suffix] = tensor.cpu().clone(memory_format=torch.contiguous_format)
        if (notes := getattr(destination, "_metadata", None)) is not None:
            notes[prefix[:-1]] |= {"target": self.saved_as, "rotation": _rotation_of(weight)}

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *reports: Any,
    ) -> None:
        target = local_metadata.get("target", self.saved_as)
        if self.layer is not None and target is not None:
            held = {
                k.removeprefix(prefix): t for k, t in state_dict.items() if k.startswith(prefix)
            }
            layout = layout_of(target, held)
            suffixes = [suffix for suffix in layout.suffixes if suffix in held]
            tensors = {suffix: state_dict.pop(prefix + suffix).cpu() for suffix in suffixes}
            if tensors:
                with naming(f"layer {prefix[:-1]}"):
                    self._replace(target, tensors, local_metadata)
            missing_keys += [prefix + suffix for suffix in layout.required if suffix not in tensors]
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, *reports
        )

    def _replace(self, target: str, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        assert self.layer is not None
        part = self.layer.parts[0]
        old = part.unpack()
        rotation = notes.get("rotation", _rotation_of(old))
        new = read_layer(target, tensors, rotation, scheme_of(old)).to(part.device)
        if (new.out_features, new.in_features) != (self.out_features, self.in_features):
            raise QuantdockError(
                f"it is {new.out_features} x {new.in_features} in the state dict, but "
                f"{self.out_features} x {self.in_features} in the model"
            )
        # The model's config goes on describing these.
        if (target, new.layout, _rotation_of(new)) != (
            self.saved_as,
            old.layout,
            _rotation_of(old),
        ):
            raise QuantdockError(
                "the state dict packs it differently: load it with from_pretrained"
            )
        if "target" not in notes and _only_zeros_differ(old, new):
            raise QuantdockError(
                f"its zero points do not follow the convention of {target}: load the folder that "
                "they came from with from_pretrained"
            )
        self.fill([new], part.dtype)


def _rotation_of(weight: Weight) -> str:
    return weight.rotation.kind if weight.rotation else ""


def _only_zeros_differ(old: Weight, new: Weight) -> bool:
    if old.zeros is None or new.zeros is None:
        return False
    return torch.equal(old.scales, new.scales) and not torch.equal(old.zeros, new.zeros)


class _RowsSlot(LinearSlot):
    tied_heads: tuple[LinearSlot, ...] = ()

    def fill(self, weights: list[Weight], dtype: torch.dtype) -> None:
        for head in self.tied_heads:
            head.fill(weights, dtype)
            if head.layer is not None and serves_as_table(head.layer):
                self.layer = head.layer
                return
        self.layer = QuantLinear(weights, dtype=dtype, kernel=ROW_KERNEL)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self.layer is not None and not serves_as_table(self.layer):  # on its new device
            part = self.layer.parts[0]
            self.layer = QuantLinear([part.unpack()], dtype=part.dtype, kernel=ROW_KERNEL)
        return self


class TableSlot(nn.Embedding):
    """An embedding that stays packed. A subclass that scales its output still does so."""

    rows: _RowsSlot

    @classmethod
    def take_over(cls, table: nn.Embedding) -> _RowsSlot:
        own = type(table)
        del table.weight
        table.__class__ = cls if own is nn.Embedding else type(own.__name__, (own, cls), {})
        table.rows = _RowsSlot(table.embedding_dim, table.num_embeddings, None)
        table.padding_idx = None  # or Transformers would zero that row as it initialises the rest
        return table.rows

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.rows.weight

    def forward(self, token_ids: Tensor) -> Tensor:
        assert self.rows.layer is not None
        part = self.rows.layer.parts[0]
        return look_up_rows(part, token_ids.to(part.device))
