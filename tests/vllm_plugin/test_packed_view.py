"""Whatever a model's loader does to a view, the result is what it would be for the dense weight."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantdock import QuantdockError
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.read.stream import PackedLayer
from quantdock.hosting.packed_view import PackedView, watch
from tests.vllm_plugin.folders import quantized

NAMES = ["model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.k_proj"]
# Each takes the weight and a second one. These keep whole rows, so the layer can stay packed.
KEEP_ROWS = {
    "rotary": lambda w, _: w.view(2, -1, 2, w.shape[1]).transpose(1, 2).reshape(w.shape),
    "rank's rows": lambda w, _: w.narrow(0, len(w) // 2, len(w) // 2),
    "chunks": lambda w, _: torch.cat(w.chunk(4)[::-1]),
    "fused": lambda w, other: torch.cat([other[:, : w.shape[1]], w]),
    "heads": lambda w, _: w.view(4, -1, w.shape[1]).repeat_interleave(2, 0).flatten(0, 1),
    "picked": lambda w, _: w[torch.arange(len(w)).roll(3)],
    "expert": lambda w, _: w.unsqueeze(0).unbind()[0].contiguous().clone(),
    "twice transposed": lambda w, _: w.t().contiguous().data.T.to(torch.float32),
}
OTHERS = {
    "rank's inputs": lambda w, _: w[:, w.shape[1] // 2 :],
    "scaled": lambda w, _: w * 0.5 + 1,
    "padded": lambda w, _: torch.cat([w, torch.zeros(16, w.shape[1])]),
    "columns": lambda w, _: w.flip(1),
    "flat": lambda w, _: w.flatten().view(w.shape[1], -1).T,
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("views")
    return Checkpoint(quantized(root, shape={"num_hidden_layers": 1}, bits=3, act_order=True))


def views(checkpoint):
    return [PackedView.of(PackedLayer(checkpoint, name, {}), torch.float32) for name in NAMES]


def copied(view):
    """What a layer would compute with, and whether it stayed packed."""
    target, taken = torch.zeros(view.shape), []

    def take(_, view):
        taken.extend(view.parts() or ())
        return bool(taken)

    watch(target, take)
    target.copy_(view)
    weights = [w.dequantize() for part in taken for w in part.weights(target.device, torch.float32)]
    return (torch.cat(weights), True) if taken else (target, False)


@given(st.lists(st.sampled_from([*KEEP_ROWS, *OTHERS]), max_size=3), st.booleans())
def test_any_chain_of_operations(checkpoint, steps, inference):
    with torch.inference_mode(inference):
        (view, second), (dense, other) = (
            views(checkpoint),
            [checkpoint.weight(name).dequantize() for name in NAMES],
        )
        for step in steps:
            operation = (KEEP_ROWS | OTHERS)[step]
            view, dense = operation(view, second), operation(dense, other)
        found, stayed_packed = copied(view)
    assert torch.equal(found, dense)
    assert stayed_packed or not set(steps) <= set(KEEP_ROWS)


def test_a_change_in_place_is_refused(checkpoint):
    with pytest.raises(QuantdockError, match=r"changes \S+q_proj in place"):
        views(checkpoint)[0].mul_(2)
