"""A check that TGI does not make: that it has read every tensor."""

import re
from collections.abc import Collection

from quantdock.checkpoint.config.names import is_of_a_draft
from quantdock.checkpoint.read.reader import Checkpoint

# TGI builds a vision tower only up to the block whose output the language model takes.
_VISION_TOWER = re.compile(r"(^|\.)vision_model\.(encoder\.layers|post_layernorm|head)\.")


def check_unread(checkpoint: Checkpoint, read: Collection[str]) -> None:
    """``read`` names tensors and packed layers. Only the first rank reads every bias."""
    layers = [
        name
        for name, layer in checkpoint.layers.items()
        if not any(each in read for each in (name, *layer.tensor_names))
    ]
    dense = [name for name in checkpoint.dense_names if name not in read]
    checkpoint.drop_unplaced(
        name
        for name in (*layers, *dense)
        if not (is_of_a_draft(name, checkpoint.config.get) or _VISION_TOWER.search(name))
    )
