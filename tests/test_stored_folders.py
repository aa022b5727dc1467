"""Folders that each release wrote open whole, to the numbers that it gave."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

import quantdock
from quantdock.checkpoint.read.reader import Checkpoint
from tests.models import prompt_logprobs

RELEASED = Path(__file__).parent / "golden"
EXPECTED = {
    f"{commit}/{folder}": expected
    for commit in ("f957712", "b932bcd")
    for folder, expected in json.loads((RELEASED / commit / "expected.json").read_text()).items()
}

pytestmark = [
    pytest.mark.parametrize("name", EXPECTED),
    pytest.mark.filterwarnings("error::quantdock.CheckpointWarning"),
]


def digest(*tensors):
    data = b"".join(tensor.float().contiguous().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(data).hexdigest()


def test_every_tensor_decodes_bit_for_bit(name):
    checkpoint = Checkpoint(RELEASED / name)
    found = {tensor: digest(checkpoint.tensor(tensor)) for tensor in checkpoint.dense_names}
    for layer in checkpoint.layers:
        weight = checkpoint.weight(layer)
        # Not their product, whose last bit depends on the CPU's order of summing.
        rotation = weight.rotation and (weight.rotation.input_scales, weight.rotation.matrices())
        found[layer] = digest(weight.decode(), *(rotation or ()))
    assert found == EXPECTED[name]["sha256"]


def test_the_packed_model_gives_the_same_logprobs(name, monkeypatch):
    monkeypatch.setenv("QUANTDOCK_KERNEL", "cpu-exact")
    model = quantdock.load_model(RELEASED / name, dtype="float32")
    expected = torch.tensor(EXPECTED[name]["logprobs"])
    torch.testing.assert_close(prompt_logprobs(model, range(3, 20)), expected, atol=1e-4, rtol=0)
