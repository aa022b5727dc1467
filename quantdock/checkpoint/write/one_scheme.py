"""One width, group and symmetry for a whole compressed-tensors export, with the same numbers.

Stock Transformers decodes all experts, and with ``dequantize=True`` every layer, by the config's
first group. So only an export with a single group is right wherever it loads.
"""

import math

from quantdock.checkpoint.config.scheme import WHOLE, Scheme
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.weight import AFFINE
from quantdock.weight.sharding import COLUMN_BLOCK


def written_bits(bits: int) -> int:
    """5 and 6 bits are written as 8, because few of a format's readers know those widths."""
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
    return Scheme(written_bits(max(layer.bits for layer in layers)), size, has_zeros=has_zeros)
