"""A check that TGI does not make: that it has read every tensor."""

import re
from collections.abc import Collection

from quantdock.checkpoint.read.reader import Checkpoint

_BLOCK = re.compile(r"\.layers\.(\d+)\.")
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
        if not (_is_of_a_draft(checkpoint, name) or _VISION_TOWER.search(name))
    )


def _is_of_a_draft(checkpoint: Checkpoint, name: str) -> bool:
    """DeepSeek stores blocks for speculation after its last one."""
    config, block = checkpoint.config, _BLOCK.search(name)
    if block is None or not config.get("num_nextn_predict_layers"):
        return False
    return bool(int(block[1]) >= config["num_hidden_layers"])
