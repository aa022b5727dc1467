"""Add, drop, rename or reshape anything: the numbers stay, or a message names the change."""

import json
import warnings

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import quantdock
from quantdock import CheckpointWarning, QuantdockError
from tests.modeling.folders import FORMATS, TOKENS
from tests.models import prompt_logprobs, quantize_folder, save_dense, tiny_model

RESHAPES = [
    lambda t: t[: len(t) // 2],
    lambda t: t[..., : t.shape[-1] // 2],
    lambda t: t[1:],
    lambda t: t[:0],
    lambda t: torch.cat([t, t]),
    lambda t: t.transpose(0, -1),
    lambda t: t.flatten(),
    lambda t: t[None],
]
SUFFIXES = [
    *("weight", "bias", "qweight", "qzeros", "scales", "g_idx", "scaled_zeros", "codebook", "s"),
    *("weight_scale_inv", "weight_packed", "input_scale", "lora_A.weight", "zeros", "extra"),
]
OWNERS = ["model.layers.0.self_attn.q_norm", "model.layers.1.mlp.up_proj", "projector", "model"]
KEYS = ["rotation", "adapter", "activation", "lm_head", "version", "weight_shift", "damp_percent"]
VALUES = [2, 3, 4, 64, -1, True, False, "hadamard", "gptq_v2", "gptq", "awq", "gemv", {"rank": 4}]
# A setting that shapes the tensors may be named by what it does to them.
SYMPTOMS = {
    "group_size": ["groups", "the config and the other tensors"],
    "checkpoint_format": ["layout", "zero points", "the config says"],
    "version": ["layout", "the config and the other tensors"],
    "quant_method": ["layout", "the config", "no config says"],
    "bits": ["bit width"],
}


@pytest.fixture(scope="module")
def valid(tmp_path_factory):
    root = tmp_path_factory.mktemp("valid")
    shape = {"hidden_size": 256, "num_key_value_heads": 4, "num_hidden_layers": 1}
    dense = save_dense(tiny_model(**shape, attention_bias=True), root / "dense")
    found = {}
    for target, options in FORMATS.items():
        folder = quantize_folder(dense, root / target, target, **options)
        config = json.loads((folder / "config.json").read_text())
        found[target] = config, load_file(folder / "model.safetensors"), scores(folder)
    return lambda target: found[target]


def scores(folder):
    return prompt_logprobs(quantdock.load_model(folder, dtype=torch.float32), TOKENS)


def change_tensors(tensors, how, draw):
    """Gives the words, one of which must be in a message."""
    name = draw(st.sampled_from(sorted(tensors)))
    owner, tensor = name.rpartition(".")[0], tensors[name]
    new = f"{draw(st.sampled_from([owner] * 4 + OWNERS))}.{draw(st.sampled_from(SUFFIXES))}"
    if how in ("add", "rename"):
        assume(new not in tensors)
        tensors[new] = tensor.clone()
    if how in ("drop", "rename"):
        del tensors[name]
    if how == "reshape":
        tensors[name] = draw(st.sampled_from(RESHAPES))(tensor).contiguous()
        assume(tensors[name].shape != tensor.shape)  # or it is simply another valid tensor
    owners = {"add": [new], "rename": [name, new]}.get(how, [name])
    return [*owners, *(f"layer {each.rpartition('.')[0]}" for each in owners)]


def change_settings(stated, how, draw):
    key = draw(st.sampled_from(KEYS if how == "add" else sorted(stated)))
    if how in ("add", "reshape"):
        stated[key] = draw(st.sampled_from(VALUES))
    elif how == "rename":
        stated[f"my_{key}"] = stated.pop(key)
    else:
        del stated[key]
    return [key, *SYMPTOMS.get(key, ())]


@settings(max_examples=min(1500, 2 * settings().max_examples))
@given(
    st.sampled_from(list(FORMATS)),
    st.sampled_from(["add", "drop", "rename", "reshape"]),
    st.sampled_from([change_tensors, change_settings]),
    st.data(),
)
def test_the_same_numbers_or_a_message_that_names_the_change(
    valid, tmp_path_factory, target, how, change, data
):
    config, tensors, expected = valid(target)
    stated, tensors = dict(config["quantization_config"]), dict(tensors)
    words = change(tensors if change is change_tensors else stated, how, data.draw)
    folder = tmp_path_factory.getbasetemp() / "changed"
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CheckpointWarning)
        try:
            if torch.allclose(scores(folder), expected, atol=1e-4):
                return
            messages = [str(each.message) for each in caught]
        except QuantdockError as error:
            messages = [str(error), *(str(each.message) for each in caught)]
    assert any(word in message for word in words for message in messages), (words, messages)
