"""One width, group and symmetry for a whole compressed-tensors export, with the same numbers.

Stock Transformers decodes all experts, and with ``dequantize=True`` every layer, by the config's
first group. So only an export with a single group is right wherever it loads.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantdock.checkpoint.config.dialects import compressed_tensors
from quantdock.checkpoint.config.names import is_embedding, is_head
from quantdock.checkpoint.config.scheme import WHOLE, Scheme
from quantdock.checkpoint.formats import COMPRESSED_TENSORS
from quantdock.checkpoint.formats.compressed_tensors import word_count
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.writer import CheckpointWriter
from quantdock.weight import AFFINE, Weight
from quantdock.weight.packing import pack_bits
from quantdock.weight.sharding import COLUMN_BLOCK


class InUsualWidths(Checkpoint):
    """With its 5 and 6-bit layers in 8, because few of a format's readers know those widths."""

    def __init__(self, stored: Checkpoint) -> None:
        vars(self).update(vars(stored))
        self._narrow = stored
        self.layers = {n: each._replace(bits=_usual(each.bits)) for n, each in self.layers.items()}
        if self.spec and self.spec.bits:
            self.spec = replace(self.spec, bits=_usual(self.spec.bits))

    def weights(self, name: str, *arguments: Any, **options: Any) -> list[Weight]:
        weights = self._narrow.weights(name, *arguments, **options)
        return [weight.widened(self.layers[name].bits) for weight in weights]

    def tensor(self, name: str) -> Tensor:
        return self._narrow.tensor(name)


def _usual(bits: int) -> int:
    return 8 if bits > 4 else bits


def common_scheme(source: Checkpoint) -> Scheme | None:
    """The smallest that holds every layer. None unless all are integers in groups that nest."""
    layers = source.layers.values()
    if any(layer.decoding != AFFINE for layer in layers) or source.has_act_order:
        return None
    sizes = {layer.group_size for layer in layers if layer.group_size < layer.in_features}
    size = math.gcd(*sizes, *(layer.in_features for layer in layers)) if sizes else WHOLE
    if sizes and size not in sizes and size % COLUMN_BLOCK:
        return None
    has_zeros = not all(source.weight(name).is_symmetric for name in source.layers)
    return Scheme(max(layer.bits for layer in layers), size, has_zeros=has_zeros)


def under(scheme: Scheme, weight: Weight) -> Weight:
    """Wider codes keep their distance from the zero point, and smaller groups repeat scales."""
    weight = weight.widened(scheme.bits)
    assert weight.zeros is not None
    size = weight.columns if scheme.group_size == WHOLE else scheme.group_size
    groups = torch.arange(0, weight.columns, size, device="cpu") // weight.group_size
    return replace(
        weight,
        group_size=size,
        scales=weight.scales[:, groups],
        zeros=weight.zeros[:, groups],
    )


def add_layer(writer: CheckpointWriter, name: str, weight: Weight, scheme: Scheme) -> None:
    writer.add_layer(name, COMPRESSED_TENSORS, weight)
    if scheme.has_zeros and weight.is_symmetric:  # it stores none, but the scheme promises them
        assert weight.zeros is not None
        words = word_count(weight.out_features, weight.bits, straddles=True)
        zeros = pack_bits(weight.zeros.T.contiguous(), weight.bits)[:, :words].T
        writer.add(f"{name}.weight_zero_point", zeros)


def stock_config(schemes: Mapping[str, Scheme], dense: Iterable[str]) -> dict[str, Any]:
    """``dense`` names the matrices that are not packed."""
    config = compressed_tensors.write(schemes, (name for name in dense if not is_embedding(name)))
    groups = list(config["config_groups"].values())
    # For vLLM a head is no "Linear", which is all that the first group targets.
    named = {name for group in groups for name in group["targets"]}
    groups[0]["targets"] += [name for name in schemes if is_head(name) and name not in named]
    # Then Transformers fails on a narrower layer's shape, where it would misread a wider one.
    groups.sort(key=lambda each: -each["weights"]["num_bits"])
    return config | {"config_groups": {f"group_{i}": each for i, each in enumerate(groups)}}
