"""PEFT on packed models, against PEFT on their dense twins."""

import shutil
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import quantdock
import quantdock.hf
from quantdock import QuantdockError
from quantdock.checkpoint.read.reader import Checkpoint
from tests.golden_layers import GOLDEN
from tests.modeling.folders import FORMATS, TOKENS, error, packed_layers
from tests.models import dequantized_model, quantize_folder, save_dense, tiny_model

BATCH = torch.tensor([TOKENS])


@pytest.fixture(scope="module", autouse=True)
def without_gptqmodel():
    """PEFT would import it, which is slow and changes Transformers for every later test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "gptqmodel", None)
        yield


def with_lora(model, **options):
    torch.manual_seed(0)
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings))


def gradients(model):
    model(BATCH, labels=BATCH).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same_gradients(model, twin):
    found, expected = gradients(model), gradients(twin)
    assert found.keys() == expected.keys()
    found, expected = (torch.cat([each[n].flatten() for n in found]) for each in (found, expected))
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(
    ("target", "options"),
    [*((target, {}) for target in FORMATS), ("gptq", {"use_dora": True}), ("awq", {"bias": "all"})],
)
def test_gradients_are_the_dense_twins(target, options, folders, monkeypatch):
    monkeypatch.delenv("QUANTDOCK_KERNEL")
    model = with_lora(quantdock.load_model(folders[target]), **options)
    assert len(packed_layers(model)) == 14
    assert_same_gradients(model, with_lora(dequantized_model(folders[target]), **options))


def test_gradients_pass_through_packed_experts_and_head_with_checkpointing(tmp_path):
    dense = save_dense(tiny_model("mixtral"), tmp_path / "dense")
    folder = quantize_folder(dense, tmp_path / "packed", lm_head=True)
    model = prepare_model_for_kbit_training(quantdock.load_model(folder))
    model.gradient_checkpointing_enable()
    models = (with_lora(m, target_modules=["q_proj"]) for m in (model, dequantized_model(folder)))
    assert_same_gradients(*(model.train() for model in models))


@pytest.fixture(scope="module")
def adapter(folders, tmp_path_factory):
    """Trained by Transformers' own Trainer, and its folder."""
    from transformers import Trainer, TrainingArguments

    folder = tmp_path_factory.mktemp("adapter")
    model = with_lora(quantdock.load_model(folders["gptq"]), init_lora_weights=True)
    before = model(BATCH, labels=BATCH).loss
    settings = TrainingArguments(
        folder, max_steps=6, learning_rate=0.01, use_cpu=True, report_to=[], save_strategy="no"
    )
    Trainer(model, settings, train_dataset=[{"input_ids": TOKENS, "labels": TOKENS}]).train()
    assert model(BATCH, labels=BATCH).loss < 0.7 * before
    model.save_pretrained(folder)
    return folder


def embedded(adapter, base):
    folder = shutil.copytree(base, adapter / "both", dirs_exist_ok=True)
    for path in adapter.glob("adapter_*"):
        shutil.copy(path, folder)
    return folder


LOADERS = {
    "peft": lambda adapter, base: PeftModel.from_pretrained(quantdock.load_model(base), adapter),
    "auto": lambda adapter, _: AutoModelForCausalLM.from_pretrained(adapter),
    "class": lambda adapter, _: LlamaForCausalLM.from_pretrained(adapter),
    "load_model": lambda adapter, _: quantdock.load_model(adapter),
    "auto, in one folder": lambda *both: AutoModelForCausalLM.from_pretrained(embedded(*both)),
    "load_model, in one folder": lambda *both: quantdock.load_model(embedded(*both)),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_every_way_to_load_an_adapter_keeps_it(loader, adapter, folders):
    model = LOADERS[loader](adapter, folders["gptq"])
    assert len(packed_layers(model)) == 14
    assert error(model, dequantized_model(folders["gptq"])) > 1
    assert (
        error(model, PeftModel.from_pretrained(dequantized_model(folders["gptq"]), adapter)) < 1e-3
    )


def test_an_adapters_stray_tensor_is_named(adapter, tmp_path):
    shutil.copy(adapter / "adapter_config.json", tmp_path)
    tensors = load_file(adapter / "adapter_model.safetensors")
    tensors["base_model.model.model.layers.7.mlp.up_proj.lora_A.weight"] = torch.ones(4, 256)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(QuantdockError, match=r"no place for model\.layers\.7"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_needs_dense_layers_and_says_so(safe_merge, adapter, folders):
    packed = PeftModel.from_pretrained(quantdock.load_model(folders["gptq"]), adapter)
    with pytest.raises(QuantdockError, match="dequantize=True"):
        packed.merge_and_unload(safe_merge=safe_merge)
    dense = quantdock.load_model(folders["gptq"], dequantize=True)
    assert error(PeftModel.from_pretrained(dense, adapter).merge_and_unload(), packed) < 1e-3


def test_a_packed_layers_weight_can_be_read_and_never_written(folders):
    name = "model.layers.0.mlp.up_proj"
    weight = quantdock.load_model(folders["gptq"]).get_submodule(name).weight
    expected = Checkpoint(folders["gptq"]).weight(name).dequantize()
    torch.testing.assert_close(torch.ones(256) @ weight.T, expected.sum(1))
    assert weight[0, :3].tolist() == expected[0, :3].tolist()
    with pytest.raises(QuantdockError, match="cannot be changed"):
        weight.data[0, :3] = 0


@pytest.mark.parametrize("target", FORMATS)
def test_a_state_dict_makes_one_model_another(target, folders, tmp_path):
    other = tiny_model(seed=1, hidden_size=256, num_key_value_heads=4, attention_bias=True)
    other = quantize_folder(
        save_dense(other, tmp_path / "d"), tmp_path / "p", target, **FORMATS[target]
    )
    model, state = quantdock.load_model(folders[target]), quantdock.load_model(other).state_dict()
    model.load_state_dict(dict(state))
    assert error(model, dequantized_model(other)) < 1e-3
    del state[next(name for name in state if name.endswith((".scales", ".s")))]
    with pytest.raises(QuantdockError, match=r"q_proj: the tensor s(cales)? is missing"):
        model.load_state_dict(state)


def test_a_state_dict_that_is_packed_otherwise_is_refused(folders):
    model = quantdock.load_model(folders["gptq_v2"])
    with pytest.raises(QuantdockError, match="packs it differently"):
        model.load_state_dict(quantdock.load_model(folders["gptq"]).state_dict())
    with pytest.raises(QuantdockError, match="zero points do not follow"):
        model.load_state_dict(load_file(folders["gptq_v2"] / "model.safetensors"))


@pytest.mark.filterwarnings("ignore::quantdock.CheckpointWarning")
def test_zero_points_that_only_their_own_format_holds_are_saved(tmp_path):
    folder = shutil.copytree(GOLDEN / "checkpoints/llama_w4_v1", tmp_path / "source")
    name, tensors = "model.layers.0.mlp.up_proj", load_file(folder / "model.safetensors")
    tensors[f"{name}.qzeros"] = tensors[f"{name}.qzeros"].index_fill(0, torch.tensor(0), -1)
    save_file(tensors, folder / "other.tmp")
    (folder / "other.tmp").replace(folder / "model.safetensors")
    assert Checkpoint(folder, zero_points="v1").weight(name).zeros.max() == 16
    model = quantdock.load_model(folder, zero_points="v1")
    model.save_pretrained(tmp_path / "saved")
    assert error(quantdock.load_model(tmp_path / "saved", zero_points="v1"), model) == 0
    with pytest.raises(QuantdockError, match="lost zero points"):  # saving hides no damage
        quantdock.load_model(tmp_path / "saved")
