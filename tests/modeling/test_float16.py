import pytest
import torch
from transformers import AutoModelForCausalLM

import quantdock
import quantdock.hf
from quantdock import QuantdockError
from tests.conformance.tiny import tiny
from tests.models import dequantized_model, quantize_folder, save_dense, tiny_model
from tests.plan.gemmas import all_logprobs, overflowing, relative_error


@pytest.mark.parametrize("family", ["gemma2", "gemma3"])
def test_a_gemma_that_overflows_is_right_by_every_way_in(family, tmp_path):
    original = overflowing(family)
    dense = save_dense(original, tmp_path / "dense")
    packed = quantize_folder(dense, tmp_path / "packed", bits=8)
    assert all_logprobs(original.half()).isnan().any()
    eager = {"attn_implementation": "eager"}
    blocks = {f"model.layers.{n}": "disk" if n % 2 else "cpu" for n in range(4)}
    rest = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    offload = {"device_map": blocks | rest, "offload_folder": tmp_path / "offload"}
    for folder, model in [
        (dense, quantdock.load_model(dense, dtype="float16", **eager)),
        (packed, quantdock.load_model(packed, dtype="float16", **eager, **offload)),
        (packed, quantdock.load_model(packed, **eager).half()),
        (packed, AutoModelForCausalLM.from_pretrained(packed, dtype=torch.float16, **eager)),
    ]:
        assert model.dtype == torch.float16
        assert relative_error(all_logprobs(model), all_logprobs(dequantized_model(folder))) < 0.01


def test_a_family_with_no_guard_never_runs_in_float16(tmp_path):
    folder = save_dense(tiny("Glm4ForCausalLM").half(), tmp_path)
    assert quantdock.load_model(folder).dtype == torch.bfloat16
    with pytest.raises(QuantdockError, match="glm4 can overflow float16"):
        quantdock.load_model(folder, dtype="float16")(torch.tensor([[5, 6]]))


@pytest.mark.parametrize("name", ["model.norm", "model.layers.0.mlp.up_proj"])
def test_a_weight_beyond_float16_is_named(name, tmp_path):
    model = tiny_model(num_hidden_layers=1)
    model.get_submodule(name).weight.view(-1)[0] = 1e5
    packed = quantize_folder(save_dense(model, tmp_path / "dense"), tmp_path / "packed")
    with pytest.raises(QuantdockError, match=f"{name}.* float16"):
        quantdock.load_model(packed, dtype="float16")
