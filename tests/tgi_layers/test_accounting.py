"""Every tensor is used, a harmless leftover, or named in an error, whoever loads the model."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.errors import QuantdockError
from tests.checkpoint.damages import NAMED_DAMAGE
from tests.models import dequantized_model, quantize_folder, save_dense, tiny_model
from tests.tgi_layers import real
from tests.tgi_layers.layers import edit_config, edit_tensors
from tgi_layers.loading.accounting import check_unread

TOLERANCE = 0.02
LAYER = "model.layers.1.mlp.up_proj"
# The model type and --quantize that lead to each of the three loaders.
LOADERS = {
    "TGI's": ("llama", None),
    "ours": ("llama", "omniquant"),
    "Transformers": ("qwen3", None),
}
each_loader = pytest.mark.parametrize("loader", LOADERS)


def in_tgi(test):
    return pytest.mark.engine(real.needs_server(test))


@pytest.fixture(scope="module", autouse=True)
def exact_arithmetic():
    with mock.patch.dict(os.environ, real.EXACT):
        yield


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    def make(model_type):
        scratch = tmp_path_factory.mktemp(model_type)
        return quantize_folder(save_dense(tiny_model(model_type), scratch / "d"), scratch / "q")

    return {model_type: make(model_type) for model_type in ("llama", "qwen3")}


def copy(packed, loader, scratch):
    return shutil.copytree(packed[LOADERS[loader][0]], Path(scratch, "model"))


def error(folder, loader, reference):
    return real.run(real.load(folder, LOADERS[loader][1]), new_tokens=2).error(reference)


@pytest.mark.parametrize(
    ("name", "config", "harmless"),
    [
        ("model.layers.2.enorm.weight", {"num_nextn_predict_layers": 1}, True),
        ("model.layers.2.enorm.weight", {}, False),
        ("model.layers.1.enorm.weight", {"num_nextn_predict_layers": 1}, False),
        ("vision_tower.vision_model.post_layernorm.weight", {}, True),
        ("vision_tower.vision_model.embeddings.class_embedding", {}, False),
    ],
)
def test_what_tgi_may_leave_unread(packed, tmp_path, name, config, harmless):
    folder = copy(packed, "ours", tmp_path)
    edit_config(folder, config)
    edit_tensors(folder, lambda tensors: tensors.setdefault(name, torch.ones(128)))
    checkpoint = Checkpoint(folder)
    read = set(checkpoint.files.headers) - {name}
    if harmless:
        assert check_unread(checkpoint, read) is None
    else:
        with pytest.raises(QuantdockError, match=f"no place for {name}"):
            check_unread(checkpoint, read)


def test_a_head_may_go_unread_only_if_it_is_the_embedding(packed, tmp_path):
    folder = copy(packed, "ours", tmp_path)
    edit_config(folder, {"tie_word_embeddings": True})
    read = set(Checkpoint(folder).files.headers) - {"lm_head.weight"}
    with pytest.raises(QuantdockError, match=r"lm_head\.weight differs from the embedding"):
        check_unread(Checkpoint(folder), read)
    edit_tensors(folder, lambda t: t["lm_head.weight"].copy_(t["model.embed_tokens.weight"]))
    check_unread(Checkpoint(folder), read)


@in_tgi
@each_loader
@pytest.mark.parametrize("damage", NAMED_DAMAGE)
def test_damaged_values_are_refused(packed, loader, damage, tmp_path):
    change, cause = NAMED_DAMAGE[damage]
    change(folder := copy(packed, loader, tmp_path))
    with pytest.raises(QuantdockError, match=cause):
        real.load(folder, LOADERS[loader][1])


@in_tgi
@each_loader
def test_a_tensor_that_the_model_has_no_place_for_is_named(packed, loader, tmp_path):
    folder, name = copy(packed, loader, tmp_path), "model.layers.0.self_attn.sinks"
    reference, leftover = dequantized_model(folder), "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(folder, lambda tensors: tensors.update({leftover: torch.ones(16)}))
    assert error(folder, loader, reference) < TOLERANCE
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(4)}))
    with pytest.raises(QuantdockError, match=f"no place for {name}"):
        real.load(folder, LOADERS[loader][1])


@in_tgi
@each_loader
def test_the_index_decides_which_file_a_tensor_comes_from(packed, loader, tmp_path):
    folder = copy(packed, loader, tmp_path)
    reference, first = dequantized_model(folder), load_file(folder / "model.safetensors")
    second = {"model.embed_tokens.weight": first.pop("model.embed_tokens.weight")}
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    index = dict.fromkeys(first, names[0]) | dict.fromkeys(second, names[1])
    second |= {f"{LAYER}.weight": torch.ones(256, 128), "model.norm.weight": torch.zeros(128)}
    for name, tensors in zip(names, (first, second), strict=True):
        save_file(tensors, folder / name, {"format": "pt"})
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    assert error(folder, loader, reference) < TOLERANCE


@in_tgi
@each_loader
def test_fp8_layers_beside_packed_ones_keep_their_scales(packed, loader, tmp_path):
    folder = copy(packed, loader, tmp_path)
    reference = dequantized_model(folder)
    codes = torch.randn(256, 128, generator=torch.Generator().manual_seed(0)) * 50
    codes, scales = codes.to(torch.float8_e4m3fn), torch.tensor([[1e-3], [3e-3]])
    reference.get_submodule(LAYER).weight.data = codes.float() * scales.repeat_interleave(128, 0)

    def swap(tensors):
        for name in [name for name in tensors if name.startswith(LAYER)]:
            del tensors[name]
        tensors.update({f"{LAYER}.weight": codes, f"{LAYER}.weight_scale_inv": scales})

    edit_tensors(folder, swap)
    assert error(folder, loader, reference) < TOLERANCE


@in_tgi
@pytest.mark.parametrize(
    ("target", "setting"), [("gptq_v2", {"checkpoint_format": "gptq_p"}), ("gptq", {"sym": True})]
)
def test_what_stock_tgi_misreads_comes_to_us(tmp_path, target, setting):
    folder = quantize_folder(save_dense(tiny_model(), tmp_path / "d"), tmp_path / "q", target)
    reference = dequantized_model(folder)
    edit_config(folder, quantization=setting)
    model = real.load(folder, "gptq")
    assert model.quantize == "quantdock"
    assert real.run(model).error(reference) < TOLERANCE


CHANGES = {
    "add": lambda tensors, name: tensors.update({f"{name}_2": tensors[name].clone()}),
    "drop": lambda tensors, name: tensors.pop(name),
    "rename": lambda tensors, name: tensors.update({f"old.{name}": tensors.pop(name)}),
    "reshape": lambda tensors, name: tensors.update({name: tensors[name][1:].clone()}),
}


@in_tgi
@each_loader
@given(data=st.data(), change=st.sampled_from(sorted(CHANGES)))
def test_a_changed_tensor_gives_the_same_numbers_or_is_named(packed, loader, data, change):
    with tempfile.TemporaryDirectory() as scratch:
        folder = copy(packed, loader, scratch)
        reference = dequantized_model(folder)
        name = data.draw(st.sampled_from(sorted(Checkpoint(folder).files.headers)))
        edit_tensors(folder, lambda tensors: CHANGES[change](tensors, name))
        try:
            model = real.load(folder, LOADERS[loader][1])
        except (QuantdockError, RuntimeError) as refusal:
            assert name.rpartition(".")[0] in str(refusal)
        else:
            assert real.run(model, new_tokens=2).error(reference) < TOLERANCE
