"""A checkpoint against its model's class. Stock Transformers, which loads it, is the oracle."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from quantdock import QuantdockError, load_model
from quantdock.checkpoint.read.architecture import check_against_model
from quantdock.checkpoint.read.reader import Checkpoint
from tests.conformance.tiny import tiny
from tests.golden_layers import GOLDEN, golden_folder
from tests.models import quantize_folder, save_dense, tiny_model
from tests.published.folders import FOLDERS

PHI3 = {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"], "rope_parameters": None}


def edit(folder, change=dict, **config):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    stated = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | config))
    return folder


def without(pattern):
    return lambda tensors: {n: t for n, t in tensors.items() if not re.search(pattern, n)}


def test_what_the_real_writers_saved_passes():
    kept = (*GOLDEN.glob("checkpoints/*"), *GOLDEN.glob("f957712/*/"), *FOLDERS.values())
    assert len(kept) > 30
    for folder in kept:
        check_against_model(Checkpoint(folder))


@pytest.mark.parametrize(
    "architecture",
    [
        "GPT2LMHeadModel",  # transposed matrices, and a tied head
        "MixtralForCausalLM",  # renamed and stacked as it loads
        "GptOssForCausalLM",  # stacked in the file
        "Gemma3ForConditionalGeneration",  # moved under other parents
    ],
)
def test_a_tensor_that_transformers_would_miss_is_missed(architecture, tmp_path):
    (model := tiny(architecture)).save_pretrained(tmp_path)
    check_against_model(Checkpoint(tmp_path))
    whole = load_file(tmp_path / "model.safetensors")
    for name in sorted(whole)[:: len(whole) // 4]:
        edit(tmp_path, lambda _, name=name: {n: t for n, t in whole.items() if n != name})
        try:
            report = type(model).from_pretrained(tmp_path, output_loading_info=True)[1]
        except RuntimeError:  # a stack of another size
            report = {"missing_keys": [name]}
        assert report["missing_keys"]
        with pytest.raises(QuantdockError, match="missing"):
            check_against_model(Checkpoint(tmp_path))


@pytest.mark.parametrize(
    ("change", "config", "cause"),
    [
        (without(r"\.up_proj"), PHI3, r"gate_up_proj.* missing .*gate_proj.*split or fused"),
        (without(r"layers\.1\."), {}, r"layers\.1\..* are missing from LlamaForCausalLM"),
    ],
    ids=["Phi-3 without one part", "a whole layer"],
)
def test_no_command_passes_what_would_load_with_random_weights(
    change, config, cause, cli, tmp_path
):
    folder = quantize_folder(save_dense(tiny_model(), tmp_path / "dense"), tmp_path / "packed")
    edit(folder, change, **config)
    for command in ["inspect"], ["convert", "--to=dense", "--verify", "-o", tmp_path / "out"]:
        code, _, error = cli(*command, folder)
        assert code and re.search(cause, error)
    with pytest.raises(QuantdockError, match=cause):
        load_model(folder)


@pytest.mark.parametrize(
    ("family", "change", "config", "cause"),
    [
        ("llama", without(r"0\.mlp\.up_proj"), {}, r"up_proj\.weight is missing"),
        ("llama", dict, {"num_hidden_layers": 1}, r"no place for model\.layers\.1\."),
        ("llama", dict, {"intermediate_size": 128}, "shape of layer .* contradicts config.json"),
        ("mixtral", without(r"0\.block_sparse_moe\.experts\.3\."), {}, "a tensor is missing"),
        ("opt", without(r"0\.fc1\.bias"), {}, r"fc1\.bias is missing"),
    ],
)
def test_a_packed_model_that_does_not_fill_its_class(family, change, config, cause, tmp_path):
    folder = quantize_folder(save_dense(tiny_model(family), tmp_path / "dense"), tmp_path / "gptq")
    check_against_model(Checkpoint(folder))
    with pytest.raises(QuantdockError, match=cause):
        check_against_model(Checkpoint(edit(folder, change, **config)))


def test_a_layer_alone_a_draft_and_a_part_that_the_class_lacks_pass(tmp_path):
    check_against_model(Checkpoint(golden_folder(tmp_path / "layer", "awq_gemm")))
    folder = save_dense(tiny_model(), tmp_path / "dense")
    edit(folder, lambda tensors: tensors | {"mtp.layers.0.proj.weight": torch.ones(2, 2)})
    check_against_model(Checkpoint(folder))
    assert not AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)[1][
        "missing_keys"
    ]
    edit(folder, lambda tensors: without("lm_head")(tensors) | {"fc.weight": torch.ones(2, 2)})
    check_against_model(Checkpoint(folder))
