import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from quantdock import QuantdockError
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.read.stream import Assembler, PackedLayer
from tests.models import quantize_folder, save_dense, tiny_model

LAYER = "model.layers.0.mlp.up_proj"


def packed_folder(root, seed=0):
    dense = save_dense(tiny_model(seed=seed, num_hidden_layers=1), root / "dense")
    return quantize_folder(dense, root / "packed", bits=3, act_order=True)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [packed_folder(tmp_path_factory.mktemp("stream"), seed) for seed in (0, 1)]


def assert_is(checkpoint, arrived):
    assert sorted(name for name, _ in arrived) == sorted(
        [*checkpoint.layers, *checkpoint.dense_names]
    )
    for name, item in arrived:
        if isinstance(item, PackedLayer):
            assert torch.equal(item.weights()[0].dequantize(), checkpoint.weight(name).dequantize())
        else:
            assert torch.equal(item, checkpoint.tensor(name))


@given(st.randoms(), st.integers(0, 30))
def test_the_numbers_are_the_streams_in_any_order_and_in_any_pieces(folders, random, cut):
    tensors = list(load_file(folders[1] / "model.safetensors").items())
    random.shuffle(tensors)
    assemble = Assembler(Checkpoint(folders[0]))
    assert_is(Checkpoint(folders[1]), [*assemble(tensors[:cut]), *assemble(tensors[cut:])])
    assemble.check_nothing_is_half_read()


def test_the_index_decides_between_two_copies(folders, tmp_path):
    right, stale = (load_file(folder / "model.safetensors") for folder in folders)
    moved = {name: right.pop(name) for name in list(right) if name.startswith(LAYER)}
    shards = {"a.safetensors": right | {n: stale[n] for n in moved}, "b.safetensors": moved}
    for file, tensors in shards.items():
        save_file(tensors, tmp_path / file)
    index = dict.fromkeys(right, "a.safetensors") | dict.fromkeys(moved, "b.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (tmp_path / "config.json").write_text((folders[0] / "config.json").read_text())
    checkpoint = Checkpoint(tmp_path)
    stream = [item for tensors in shards.values() for item in tensors.items()]
    assert_is(Checkpoint(folders[0]), list(Assembler(checkpoint, checkpoint.files.paths)(stream)))


def test_half_a_layer_and_a_tensor_of_another_shape_are_named(folders):
    tensors = load_file(folders[0] / "model.safetensors")
    assemble = Assembler(Checkpoint(folders[0]))
    list(assemble(item for item in tensors.items() if item[0] != f"{LAYER}.scales"))
    with pytest.raises(QuantdockError, match=f"without {LAYER}.scales"):
        assemble.check_nothing_is_half_read()
    with pytest.raises(QuantdockError, match=rf"{LAYER}.scales is torch.float16 \[1, 256\]"):
        list(assemble([(f"{LAYER}.scales", tensors[f"{LAYER}.scales"][:1])]))
