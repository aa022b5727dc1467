"""Folders as people really have them, and damaged ones."""

import json
import os
import warnings

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from quantdock import CheckpointWarning, QuantdockError
from quantdock.checkpoint.formats import quantization_config, write_layer
from quantdock.checkpoint.read.ownership import holds_packed_layers
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.weight.synthetic import random_weight
from tests.golden_layers import (
    INTACT,
    LAYER,
    config_of,
    expected_weight,
    golden_folder,
    packed_tensors,
    write_folder,
)

NAME = "gptq_v1_cuda_w4"


@pytest.fixture
def folder(tmp_path):
    return golden_folder(tmp_path / "mon modèle (v2) [é]", NAME)


def take_tensors(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def shard(folder, stem="model", suffix=".safetensors", save=save_file):
    """One tensor a file, so that the layer spans shards."""
    tensors = take_tensors(folder)
    files = {
        name: f"{stem}-{i:05}-of-{len(tensors):05}{suffix}" for i, name in enumerate(tensors, 1)
    }
    for name, file in files.items():
        save({name: tensors[name]}, folder / file)
    (folder / f"{stem}{suffix}.index.json").write_text(json.dumps({"weight_map": files}))
    return files


def assert_reads(folder):
    assert torch.equal(
        Checkpoint(folder).weight(LAYER).dequantize(torch.float16), expected_weight(NAME)
    )


def test_shards_with_and_without_their_index(folder):
    files = shard(folder)
    assert_reads(folder)
    (folder / "model.safetensors.index.json").unlink()
    assert_reads(folder)
    (folder / files[f"{LAYER}.bias"]).unlink()
    with pytest.raises(QuantdockError, match="one of 5 shards, but only 4"):
        Checkpoint(folder)


def test_pickled_shards(folder):
    shard(folder, "pytorch_model", ".bin", torch.save)
    torch.save(ValueError(), folder / "training_args.bin")
    assert_reads(folder)


def test_the_old_pickle_format(folder):
    torch.save(take_tensors(folder), folder / "llama-4bit.pt", _use_new_zipfile_serialization=False)
    assert_reads(folder)


def test_pickled_code_never_runs(folder, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(take_tensors(folder) | {"extra": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(QuantdockError, match=r"pytorch_model\.bin.*pickled code"):
        Checkpoint(folder)
    assert not (tmp_path / "ran").exists()


def test_stray_files_are_ignored(folder):
    save_file({f"{LAYER}.scales": torch.zeros(1)}, folder / "consolidated.safetensors")
    (folder / "._model.safetensors").write_bytes(b"\0\5")
    assert_reads(folder)


def test_autogptqs_name_beside_the_dense_models_leftovers(folder):
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    index = {"weight_map": {f"{LAYER}.weight": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file({f"{LAYER}.weight": torch.zeros(64, 128)}, folder / "model.safetensors")
    assert_reads(folder)
    save_file(load_file(folder / "gptq_model-4bit-32g.safetensors"), folder / "other.safetensors")
    with pytest.raises(QuantdockError, match=r"32g\.safetensors and other\.safetensors both hold"):
        Checkpoint(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-7], "truncated"),
        (lambda data: b"", "truncated"),
        (
            lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "Git LFS pointer",
        ),
    ],
)
def test_damaged_shards_are_named(damage, message, folder):
    path = folder / shard(folder)[f"{LAYER}.qweight"]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(QuantdockError, match=f"{path.name} is .*{message}"):
        Checkpoint(folder)
    path.unlink()
    with pytest.raises(QuantdockError, match=f"{path.name}: No such file"):
        Checkpoint(folder)


@pytest.mark.parametrize(
    "outside", ["../model.safetensors", "{}/model.safetensors", "a\\..\\..\\b"]
)
def test_an_index_cannot_leave_its_folder(outside, folder):
    golden_folder(folder.parent, NAME)
    files = shard(folder) | {f"{LAYER}.bias": outside.format(folder.parent)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with pytest.raises(QuantdockError, match="points outside its folder"):
        Checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        (NAME, "qzeros", None, "qzeros is missing"),
        (NAME, "scales", lambda t: t.index_fill(0, torch.tensor([1]), torch.nan), "NaN"),
        (NAME, "g_idx", lambda t: t + 1, "g_idx runs from 1 to 4, but there are 4 groups"),
        (NAME, "g_idx", lambda t: t - 1, "g_idx runs from -1"),
        (NAME, "g_idx", lambda t: t[:64], r"g_idx has shape \[64\]"),
        (NAME, "qweight", lambda t: t.float(), "qweight is torch.float32"),
        (NAME, "bias", lambda t: t[:32], r"bias has shape \[32\]"),
        ("awq_gemm", "qzeros", lambda t: t[:2], r"qzeros has shape \[2, 8\]"),
        ("awq_gemv_fast", "qzeros", lambda t: -t, "-scale . zero"),
        ("awq_gemm", "qweight", lambda t: t[:-1], "inputs do not make whole groups"),
        ("marlin_g128", "B", lambda t: t[:-1], "240 inputs do not make whole groups of 128"),
        ("marlin_g128", "s", lambda t: t / 0, "NaN or infinity"),
    ],
)
def test_damaged_layers_are_named(name, suffix, change, message, tmp_path):
    tensors = packed_tensors(name)
    original = tensors.pop(suffix)
    write_folder(
        tmp_path, tensors | ({suffix: change(original)} if change else {}), config_of(name)
    )
    with pytest.raises(QuantdockError, match=f"layer {LAYER}: .*{message}"):
        Checkpoint(tmp_path).weight(LAYER)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (NAME, {"bits": 3}, "says 3 bits, but the tensors' shapes say 4"),
        (NAME, {"group_size": 64}, r"scales has shape \[4, 64\].*imply \[2, 64\]"),
        (NAME, {"quant_method": "awq", "checkpoint_format": None}, "scales has shape"),
        ("awq_gemv", {"group_size": 64}, "scales has shape"),
        ("awq_gemv", {"version": "gemm"}, "scales has shape"),
        ("marlin_g128", {"checkpoint_format": "gptq"}, r"no tensor is named \*\.qweight"),
    ],
)
def test_configs_that_contradict_the_tensors(name, changes, message, tmp_path):
    with pytest.raises(QuantdockError, match=message):
        Checkpoint(golden_folder(tmp_path, name, **changes))


def test_awqs_activation_scales_are_refused_by_name(tmp_path):
    golden_folder(tmp_path, "awq_gemm")
    tensors = take_tensors(tmp_path) | {"transformer.h.0.mlp.act.scales": torch.full((64,), 2.0)}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(QuantdockError, match=r"h\.0\.mlp\.act\.scales .*Falcon"):
        Checkpoint(tmp_path)


def test_omniquants_unpacked_output_is_a_dense_model(tmp_path):
    tensors = {"weight": torch.ones(2, 2), "weight_quantizer.scales": torch.ones(2, 1)}
    checkpoint = Checkpoint(write_folder(tmp_path, tensors, None))
    assert (checkpoint.spec, checkpoint.dense_names) == (None, [f"{LAYER}.weight"])
    assert not holds_packed_layers(tmp_path)


def test_a_router_narrower_than_a_word(tmp_path):
    weight = random_weight(4, 128, bits=4, group_size=32)
    write_folder(tmp_path, write_layer("gptq_v2", weight), {"checkpoint_format": "gptq_v2"})
    assert torch.equal(Checkpoint(tmp_path).weight(LAYER).dequantize(), weight.dequantize())


def test_groups_of_uneven_sizes(tmp_path):
    tensors = packed_tensors(NAME)
    tensors["g_idx"] = torch.randint(4, (128,), generator=torch.Generator().manual_seed(0)).int()
    plain = Checkpoint(golden_folder(tmp_path / "plain", NAME)).weight(LAYER)
    groups = tensors["g_idx"].long()
    expected = (plain.codes - plain.zeros[:, groups]) * plain.scales[:, groups].float()
    uneven = Checkpoint(write_folder(tmp_path / "uneven", tensors, config_of(NAME))).weight(LAYER)
    assert torch.equal(uneven.dequantize(), expected)


def test_a_hub_name_with_a_revision():
    from tests.models import SMOL

    assert Checkpoint(SMOL, "main").files.headers["model.embed_tokens.weight"].shape == (49152, 576)


def stored_layer(name):
    if name in INTACT:
        return packed_tensors(name), config_of(name)
    weight = random_weight(32, 64, bits=3, group_size=32, rotation=name)
    return write_layer("rotorquant", weight), quantization_config(
        "rotorquant", 3, 32, rotation=name
    )


CHANGES = {
    "drop": lambda t: None,
    "halve rows": lambda t: t[: len(t) // 2],
    "halve columns": lambda t: t[..., : t.shape[-1] // 2],
    "one row less": lambda t: t[1:],
    "double": lambda t: torch.cat([t, t]),
    "transpose": lambda t: t.transpose(0, -1),
    "flatten": lambda t: t.flatten(),
    "scalar": lambda t: t.flatten()[0],
    "empty": lambda t: t[:0],
    "another type": lambda t: t.int() if t.is_floating_point() else t.double(),
}


@given(
    st.sampled_from([*INTACT, "butterfly", "rotor", "planar"]),
    st.sampled_from(list(CHANGES)),
    st.data(),
)
def test_a_reshaped_tensor_is_refused_or_changes_nothing(tmp_path_factory, name, change, data):
    tensors, config = stored_layer(name)
    folder = tmp_path_factory.getbasetemp() / "reshaped"
    suffix = data.draw(st.sampled_from(sorted(tensors)))
    is_shuffled = suffix == "g_idx" and (tensors[suffix].diff() < 0).any()
    if is_shuffled and change in ("drop", "empty"):
        config["desc_act"] = True  # the only trace that there was an order
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CheckpointWarning)
        expected = Checkpoint(write_folder(folder, tensors, config)).weight(LAYER).dequantize()
        original = tensors.pop(suffix)
        changed = CHANGES[change](original)
        # A square matrix, transposed, is simply another valid layer.
        assume(change != "transpose" or changed.shape != original.shape)
        write_folder(folder, tensors | ({} if changed is None else {suffix: changed}), config)
        try:
            found = Checkpoint(folder).weight(LAYER).dequantize()
        except QuantdockError:
            return
    if found.shape != expected.shape:
        # With one group a row, only the model's config records the inputs, and hosts check those.
        assert name in ("marlin_channel", "marlin_g128_single_group") and suffix == "B"
    else:
        assert torch.equal(found, expected)


@given(
    st.sampled_from([NAME, "awq_gemv_fast", "butterfly"]),
    st.integers(0, 500),
    st.binary(min_size=1, max_size=3),
)
def test_damaged_bytes_never_escape_as_another_error(tmp_path_factory, name, at, noise):
    path = (
        write_folder(tmp_path_factory.getbasetemp() / "bytes", *stored_layer(name))
        / "model.safetensors"
    )
    data = path.read_bytes()
    path.write_bytes(data[:at] + noise + data[at + len(noise) :])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CheckpointWarning)
        try:
            assert Checkpoint(path.parent).weight(LAYER).dequantize().isfinite().all()
        except QuantdockError as error:
            assert str(path.parent) in str(error)
