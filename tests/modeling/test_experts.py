"""Packed experts in Transformers, against the model's own experts on the decoded weights."""

import copy
import sys

import pytest
import torch

import quantdock
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.modeling.layers import LinearSlot
from tests.conformance.tiny import tiny
from tests.modeling.folders import TOKENS, error, packed_layers
from tests.models import dequantized_model, prompt_logprobs, quantize_folder, save_dense, tiny_model
from tests.quantize.tiny import quantize

MIXED = {r"0\..*experts\.1\.": None, r"experts\.2\.w2": None, r"experts\.3\.w1": {"bits": 8}}


def packed_mixtral(root, seed=0, **options):
    dense = save_dense(tiny_model("mixtral", seed), root / "dense")
    return quantize_folder(dense, root / "packed", **options)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return packed_mixtral(tmp_path_factory.mktemp("mixed"), per_layer=MIXED)


@pytest.fixture
def without_loop(monkeypatch):
    def refuse_experts(model):
        for name, module in model.named_modules():
            if ".experts." in name and isinstance(module, LinearSlot):
                monkeypatch.setattr(module, "forward", lambda _: pytest.fail("a call of its own"))
        return model

    return refuse_experts


def test_dense_experts_leave_the_others_packed(mixed, without_loop, tmp_path):
    model = without_loop(quantdock.load_model(mixed))
    assert len(packed_layers(model)) == len(Checkpoint(mixed).layers) == 32 - 5
    assert error(model, dequantized_model(mixed)) < 1e-3
    assert error(quantdock.load_model(mixed, dequantize=True), model) < 1e-3
    model.save_pretrained(tmp_path)
    assert error(quantdock.load_model(tmp_path), model) == 0


@pytest.mark.parametrize(
    "kind",
    ["GptOssForCausalLM", "Llama4ForCausalLM", "NemotronHForCausalLM", "Qwen3MoeForCausalLM"],
)
def test_every_kind_of_expert_runs_together_and_alone(kind, without_loop, tmp_path):
    folder = tmp_path / "packed"
    quantize(save_dense(tiny(kind), tmp_path / "dense"), folder, method="rtn", held_out=0)
    model, tokens = quantdock.load_model(folder), torch.tensor([TOKENS])
    assert any(".experts." in name for name in Checkpoint(folder).layers)
    with_gradients = model(tokens).logits
    with torch.no_grad():
        expected = quantdock.load_model(folder, dequantize=True)(tokens).logits
        torch.testing.assert_close(without_loop(model)(tokens).logits, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(with_gradients, expected, atol=1e-3, rtol=0)


def test_layers_and_stacks_share_their_memory(tmp_path):
    block = quantdock.load_model(packed_mixtral(tmp_path)).model.layers[0].mlp.experts
    for each in block, block.bfloat16(), copy.deepcopy(block):
        assert len({buffer.untyped_storage().data_ptr() for buffer in each.buffers()}) == 3


def test_new_weights_and_adapters_take_effect(mixed, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gptqmodel", None)  # PEFT would import it, which is slow
    from peft import LoraConfig, get_peft_model

    model, other = quantdock.load_model(mixed), packed_mixtral(tmp_path, 1, per_layer=MIXED)
    model.load_state_dict(quantdock.load_model(other).state_dict())
    twin = dequantized_model(other)
    assert error(model, twin) < 1e-3
    settings = LoraConfig(r=4, target_modules=["w2"], init_lora_weights=False)
    model = get_peft_model(model, settings).eval()
    for block, dense in zip(model.get_base_model().model.layers, twin.model.layers, strict=True):
        changes = [expert.w2.get_delta_weight("default") for expert in block.mlp.experts]
        dense.mlp.experts.down_proj.data += torch.stack(changes)
    assert error(model, twin) < 1e-3 and error(model, dequantized_model(other)) > 0.01


@pytest.mark.gpu
def test_experts_move_to_a_gpu(mixed, without_loop, monkeypatch):
    monkeypatch.delenv("QUANTDOCK_KERNEL")
    model = without_loop(quantdock.load_model(mixed).to("cuda", torch.float16))
    found, expected = (prompt_logprobs(each, TOKENS) for each in (model, dequantized_model(mixed)))
    assert (found - expected).abs().median() < 0.02  # a near tie may route a token otherwise
