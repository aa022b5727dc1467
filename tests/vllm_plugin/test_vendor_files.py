"""Makers' own layouts in real vLLM, beyond their rows in the table of hosts."""

import json
import shutil
from importlib.resources import files
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from quantdock.modeling.evaluation import load_tokenizer, render_chat
from tests import engines, vendor_files
from tests.published.folders import FOLDERS
from tests.vendor_files import PARAMS, save, twin_of
from tests.vllm_plugin.compare import EXACT, FLOAT32_ERROR, measure, scores_of
from tests.vllm_plugin.test_routing import chosen_methods

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:.*(asks for|leaves out)")]

VISION = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_channels": 3,
    "image_size": 1024,
    "patch_size": 16,
    "rope_theta": 1e4,
    "image_token_id": 10,
    "adapter_bias": False,
}


def assert_is_the_twin(scores, folder):
    assert scores.error(AutoModelForCausalLM.from_pretrained(twin_of(folder))) < FLOAT32_ERROR


def with_vision_and_tekken(root):
    folder = vendor_files.mistral_own(root, keeps_both=True, vocab_size=131072)
    shutil.copy(files("mistral_common") / "data/tekken_240911.json", folder / "tekken.json")
    for path in *folder.glob("tokenizer*"), folder / "chat_template.jinja":
        path.unlink()
    block = "vision_encoder.transformer.layers.0"
    layers = [*(f"attention.w{n}" for n in "qkvo"), *(f"feed_forward.w{n}" for n in "123")]
    shapes = {f"{block}.{layer}": (64, 64) for layer in layers}
    shapes |= {f"{block}.{name}_norm": (64,) for name in ("attention", "ffn")}
    shapes |= {"vision_encoder.ln_pre": (64,), "vision_encoder.patch_conv": (64, 3, 16, 16)}
    shapes |= {
        "vision_language_adapter.w_in": (128, 64),
        "vision_language_adapter.w_out": (128, 128),
    }
    tower = {f"{name}.weight": torch.randn(shape) / 8 for name, shape in shapes.items()}
    save(load_file(folder / "consolidated.safetensors") | tower, folder, "consolidated.safetensors")
    params = PARAMS | {"vocab_size": 131072, "vision_encoder": VISION}
    (folder / "params.json").write_text(json.dumps(params))
    return folder


def test_gpt_oss_from_tensors_that_vllm_has_read(tmp_path):
    scores = measure(folder := vendor_files.gpt_oss(tmp_path), safetensors_load_strategy="eager")
    assert_is_the_twin(scores.value, folder)
    assert scores.value.packed_layers == {"routed_experts"}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"enable_expert_parallel": True}], ids=str)
def test_gpt_oss_on_ranks_that_cut_through_its_blocks(options, tmp_path):
    folder = vendor_files.gpt_oss(tmp_path, intermediate_size=96)
    assert_is_the_twin(measure(folder, tensor_parallel_size=2, **options).value, folder)


@pytest.mark.slow
@pytest.mark.parametrize("build", [vendor_files.gpt_oss, vendor_files.modelopt_fp8])
def test_dummy_weights_and_a_reload(build, tmp_path):
    folder = build(tmp_path)

    def reloaded():
        llm = engines.load(folder, dtype="float32", max_model_len=64)
        llm.collective_rpc("reload_weights")
        return scores_of(llm)

    assert_is_the_twin(engines.run(reloaded, env=EXACT).value, folder)
    assert measure(folder, load_format="dummy").value.packed_bytes


@pytest.mark.slow
def test_mistrals_folder_as_on_the_hub(tmp_path, cli):
    """With both layouts, of which vLLM takes the one that its config is from."""
    folder = with_vision_and_tekken(tmp_path)
    own = measure(folder, skip_tokenizer_init=False, limit_mm_per_prompt={"image": 0})
    assert "PixtralForConditionalGeneration" in own.log
    for result in own, measure(folder, config_format="hf"):
        assert_is_the_twin(result.value, folder)
        assert result.value.packed_bytes

    for name in "config.json", "model.safetensors":
        (folder / name).unlink()
    tokenizer = load_tokenizer(folder)
    assert tokenizer("Hello world").input_ids == [1, 22177, 4304]  # by mistral-common
    assert render_chat([{"role": "user", "content": "Hi"}], tokenizer, "") == "<s>[INST]Hi[/INST]"
    code, _, error = cli("chat", folder, "--prompt=Hello", "--max-new-tokens=2")
    assert code == 0, error
    assert cli("convert", folder, "--to=dense", "--dtype=float32", "-o", tmp_path / "out")[0] == 0
    assert_is_the_twin(measure(tmp_path / "out").value, folder)


@pytest.mark.slow
def test_vllm_keeps_only_what_it_can_serve_on_that_card(tmp_path):
    oss, bfloat16 = vendor_files.gpt_oss(tmp_path / "oss"), {"dtype": "bfloat16"}
    unlabelled = vendor_files.fp8_without_config(tmp_path / "unlabelled")
    rows = [  # the method on Hopper, and on Turing
        (oss, bfloat16, "gpt_oss_mxfp4", "quantdock"),
        (oss, {}, "quantdock", "quantdock"),
        (vendor_files.modelopt_fp8(tmp_path / "fp8"), {}, "modelopt", "quantdock"),
        (FOLDERS["mo-mixed"], {}, "modelopt_mixed", "quantdock"),
        (unlabelled, {}, "quantdock", "quantdock"),
        (unlabelled, {"quantization": "fp8"}, "quantdock", "quantdock"),
        (vendor_files.stacked_fp8(tmp_path / "stacks"), {}, "fp8", "fp8"),
        (vendor_files.mistral_own(tmp_path / "mistral"), {}, "fp8", "fp8"),
        (vendor_files.in_parts(tmp_path / "parts"), {}, "omniquant", "omniquant"),
    ]
    cases = {f"{row[0]} {row[1]}": row[:2] for row in rows}

    def on_a_card(capability):
        from vllm.platforms import current_platform

        facts = {
            "is_cpu": lambda: False,
            "is_cuda": lambda: True,
            "has_device_capability": lambda needed: needed <= capability,
        }
        from vllm_plugin.routing import decision

        def judged(*arguments, original=decision._platform_refusal):
            with patch.multiple(current_platform, **facts):
                return original(*arguments)

        with patch.object(decision, "_platform_refusal", judged):
            return chosen_methods(cases)

    for column, capability in (2, 90), (3, 75):
        expected = dict(zip(cases, (row[column] for row in rows), strict=True))
        assert engines.run(on_a_card, capability).value == expected
