"""Checks that TGI does not make: that the tensors fit the config, and that it reads them all."""

import re
from collections.abc import Collection

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from quantdock.checkpoint.config.spec import is_head
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.errors import QuantdockError
from tgi_layers.tensors import TensorSource

_BLOCK = re.compile(r"\.layers\.(\d+)\.")
# TGI builds a vision tower only up to the block whose output the language model takes.
_VISION_TOWER = re.compile(r"(^|\.)vision_model\.(encoder\.layers|post_layernorm|head)\.")


def check_shapes(checkpoint: Checkpoint) -> None:
    """TGI compares none with the config, and fails only at the first request, if at all."""
    try:
        config = AutoConfig.for_model(**checkpoint.config)
        with torch.device("meta"):
            expected = AutoModelForCausalLM.from_config(config).state_dict()
    except Exception:  # of any kind, for an architecture that only TGI knows
        return
    source = TensorSource(checkpoint)
    for name in source.names:
        if name in expected and (wanted := list(expected[name].shape)) != source.shape(name):
            raise QuantdockError(
                f"{checkpoint.folder}: {name} is {source.shape(name)}, but config.json says "
                f"{wanted}: check that it belongs to these weights"
            )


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
        and not _is_tied_head(checkpoint, name)
    )


def _is_of_a_draft(checkpoint: Checkpoint, name: str) -> bool:
    """DeepSeek stores blocks for speculation after its last one."""
    config, block = checkpoint.config, _BLOCK.search(name)
    if block is None or not config.get("num_nextn_predict_layers"):
        return False
    return bool(int(block[1]) >= config["num_hidden_layers"])


def _is_tied_head(checkpoint: Checkpoint, name: str) -> bool:
    if not (name.endswith(".weight") and is_head(name.removesuffix(".weight"))):
        return False
    if checkpoint.config.get("tie_word_embeddings", True):
        return True
    # Some of TGI's models tie it whatever the config says, which is right for a copy.
    head, headers = checkpoint.tensor(name), checkpoint.files.headers
    return any(
        other != name
        and headers[other].shape == head.shape
        and checkpoint.tensor(other).equal(head)
        for other in checkpoint.dense_names
    )
