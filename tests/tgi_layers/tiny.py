"""Tiny packed models for the real TGI, and their distance from Transformers."""

from unittest import mock

import pytest
import torch

from quantdock.layers.linear import QuantLinear
from tests import models
from tests.models import dequantized_model, quantize_folder, save_dense, tiny_model
from tests.tgi_layers import real

TOLERANCE = 0.02  # float16; one wrong layer costs these models about 0.5
GATED = {"intermediate_size": 256, "num_key_value_heads": 2}
NO_WINDOW = {"sliding_window": 256}  # TGI's windows are one token wider than Transformers'
MORE_FAMILIES = {
    "cohere": GATED,
    "gemma": GATED | {"head_dim": 32, "tie_word_embeddings": True},
    "gpt2": {"tie_word_embeddings": True},
    "gpt_neox": {"intermediate_size": 256},
    "granite": GATED | {"logits_scaling": 0.5, "attention_multiplier": 0.3},
    "olmo2": GATED,
    "phi3": GATED,
    "stablelm": GATED,
    "starcoder2": GATED | {"mlp_type": "default", "norm_type": "layer_norm"},
}


@pytest.fixture(autouse=True)
def exact_arithmetic(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setenv("QUANTDOCK_KERNEL", "cpu-exact")
    with mock.patch.dict(models._FAMILIES, MORE_FAMILIES):
        yield


def quantized(scratch, family="llama", config=None, **options):
    dense = save_dense(tiny_model(family, **(config or {})), scratch / "dense")
    return quantize_folder(dense, scratch / "packed", **options)


def error_of(folder, quantize=None):
    """With the number of packed modules in the model, which shows who loaded it."""
    model = real.load(folder, quantize)
    packed = sum(isinstance(module, QuantLinear) for module in model.model.modules())
    return real.run(model).error(dequantized_model(folder)), packed
