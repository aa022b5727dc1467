"""Which of a class's layers a file may hold fused, or in parts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from quantdock.checkpoint.read.renaming import Naming

# Each is its parts end to end, beside the layer that reads the result. With any other neighbour,
# as in CodeGen and MiniMax, the same name stands for rows that are interleaved.
_PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_READER = {"qkv_proj": "o_proj", "gate_up_proj": "down_proj"}
_FUSED_IN = {part: fused for fused, parts in _PARTS.items() for part in parts}


class Fusion(NamedTuple):
    """Names are spelled as the file would spell them."""

    whole: str
    outputs: Mapping[str, int]  # of each part, in order
    inputs: int
    is_held_whole: bool  # by the class


class Fusions:
    def __init__(self, model: Any) -> None:
        self._modules, self._naming = dict(model.named_modules()), Naming(model)

    def of(self, stored: str) -> Fusion | None:
        """The one of which this layer is the whole or a part."""
        stem, _, kind = stored.rpartition(".")
        fused = _FUSED_IN.get(kind, kind)
        if fused not in _PARTS:
            return None
        if kind == fused and self._naming.is_rearranged(f"{stored}.weight"):  # Transformers cuts it
            return None
        owner = self._naming.layer(stored).rpartition(".")[0]
        above, _, number = owner.rpartition(".")
        if owner in self._modules:
            found = _of_layers(dict(self._modules[owner].named_children()), fused)
        else:
            found = _of_a_stack(self._modules.get(above), fused) if number.isdigit() else None
        if found is None:
            return None
        sizes, inputs, is_held_whole = found
        parts = {f"{stem}.{part}": size for part, size in zip(_PARTS[fused], sizes, strict=True)}
        return Fusion(f"{stem}.{fused}", parts, inputs, is_held_whole)


def _of_layers(children: Mapping[str, nn.Module], fused: str) -> tuple[list[int], int, bool] | None:
    layers = {name: each for name, each in children.items() if isinstance(each, nn.Linear)}
    parts = [layers[name] for name in _PARTS[fused] if name in layers]
    if _READER[fused] not in layers:
        return None
    if fused in layers and not parts:
        first, others = layers[_READER[fused]].in_features, len(_PARTS[fused]) - 1
        rest = (layers[fused].out_features - first) // others
        return [first, *[rest] * others], layers[fused].in_features, True
    if fused in layers or len(parts) < len(_PARTS[fused]):
        return None
    return [part.out_features for part in parts], parts[0].in_features, False


def _of_a_stack(experts: Any, fused: str) -> tuple[list[int], int, bool] | None:
    """Every host takes single experts in parts, unless their rows are interleaved."""
    stack, down = getattr(experts, fused, None), getattr(experts, _READER[fused], None)
    if not all(isinstance(each, nn.Parameter) and each.ndim == 3 for each in (stack, down)):
        return None
    assert stack is not None and down is not None
    is_transposed = stack.shape[2] == 2 * down.shape[1]
    inner, hidden = down.shape[1:] if is_transposed else down.shape[:0:-1]
    return ([inner] * 2, hidden, False) if getattr(experts, "is_concatenated", True) else None
