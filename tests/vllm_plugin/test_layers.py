"""Layers of every kind, and models of other families, against Transformers."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantdock.kernels import kernel_named
from tests import engines
from tests.models import dequantized_model, prompt_logprobs, quantize_folder, save_dense, tiny_model
from tests.vllm_plugin.compare import (
    EXACT,
    FLOAT32_ERROR,
    TOKENS,
    assert_serves,
    measure,
    rounded_at_load,
    scores_of,
    stored_bytes,
)
from tests.vllm_plugin.expert_adapters import errors_in_one_batch
from tests.vllm_plugin.folders import MIXED_LAYERS, edited, quantized

pytestmark = pytest.mark.engine
slow = pytest.mark.slow

PACKED_ROUTER = {r"0\.block_sparse_moe\.gate": {}}
UNEVEN_EXPERTS = {
    r"experts\.1\.w3": {"bits": 2},
    r"experts\.2\.w2": {"act_order": True},
    r"experts\.3\.w1|1\.block_sparse_moe\.experts\.0": None,
}


def test_fused_parts_that_differ_and_a_packed_head_and_embedding(tmp_path):
    folder = quantized(tmp_path, per_layer=MIXED_LAYERS, lm_head=True, embeddings=True)
    scores = assert_serves(folder, max_num_batched_tokens=16).value  # the prompt takes three chunks
    assert {"embed_tokens", "lm_head"} <= scores.packed_layers


def test_a_packed_embedding_that_is_also_the_head(tmp_path):
    assert_serves(quantized(tmp_path, "gemma2", embeddings=True))


def test_weights_stay_packed(tmp_path):
    folder = quantized(tmp_path, "mistral", {"hidden_size": 576, "head_dim": 64}, group_size=128)
    assert 0.8 < assert_serves(folder).value.packed_bytes / stored_bytes(folder) < 1.1


@slow
@pytest.mark.parametrize("family", ["qwen3", "gemma3", "opt"])
def test_families(tmp_path, family):
    assert_serves(quantized(tmp_path, family, bits=3, act_order=True))


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [
        ("gpt_neox", {}),  # its loader reorders the rows of one interleaved QKV matrix
        pytest.param("phi3", {"num_key_value_heads": 2}, marks=slow),  # fused in the file
        pytest.param(
            "qwen2_moe",  # shared experts, through vLLM's Transformers backend
            {
                "num_key_value_heads": 2,
                "num_experts": 4,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 64,
                "shared_expert_intermediate_size": 64,
            },
            marks=slow,
        ),
    ],
)
def test_models_with_loaders_of_their_own(tmp_path, model_type, shape):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 256, "pad_token_id": 0}
    depth = {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **sizes, **depth, **shape)
    dense = save_dense(AutoModelForCausalLM.from_config(config), tmp_path / "dense")
    keep = {"shared_expert_gate": None}
    assert_serves(quantize_folder(dense, tmp_path / "packed", bits=3, per_layer=keep))


@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 3, "per_layer": UNEVEN_EXPERTS},
        {"target": "awq"},
        {"target": "rotorquant"},
        pytest.param({"target": "marlin", "group_size": 128}, marks=slow),
    ],
    ids=lambda settings: settings.get("target", "gptq"),
)
def test_mixtral(tmp_path, settings):
    wide = {"hidden_size": 256, "num_key_value_heads": 4} if "marlin" in settings.values() else {}
    folder = quantized(tmp_path, "mixtral", wide, **settings)
    assert assert_serves(folder).value.packed_bytes < (
        4 if "bits" in settings else 1.5
    ) * stored_bytes(folder)


def test_mixtral_with_a_packed_router(tmp_path):
    shape = {"num_local_experts": 32, "intermediate_size": 32}
    assert_serves(quantized(tmp_path, "mixtral", shape, per_layer=PACKED_ROUTER))


@slow
def test_mixtral_with_lora_on_its_attention_only(tmp_path):
    options = {"enable_lora": True, "lora_target_modules": ["qkv_proj", "o_proj"]}
    assert_serves(quantized(tmp_path, "mixtral"), **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param(
            {"tensor_parallel_size": 2, "enable_expert_parallel": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_lora_on_experts_of_mixed_widths(tmp_path, options):
    folder = quantized(tmp_path, "mixtral", per_layer={r"experts\.1\.": {"bits": 8}})
    assert errors_in_one_batch(folder, EXACT, dtype="float32", **options).max() < 0.01


def test_mixtral_quantized_at_load(tmp_path):
    model = tiny_model("mixtral")
    scores = measure(save_dense(model, tmp_path), quantization="rotorquant").value
    assert scores.error(rounded_at_load(model)) < FLOAT32_ERROR


def test_quantizing_at_load_never_holds_the_dense_model(tmp_path):
    def dense_layers_at_each_rounding():
        from quantdock.quantize.rounding import data_free
        from vllm_plugin.layers.linear import LinearLoader

        allocate, quantize = LinearLoader._allocate, data_free.quantize_uncalibrated
        weights, counts = {}, []

        def record(loader):
            weights[loader.name] = loader.layer.weight
            allocate(loader)

        def count(*args, **kwargs):
            counts.append(sum(weight.stride(1) > 0 for weight in weights.values()))
            return quantize(*args, **kwargs)

        LinearLoader._allocate, data_free.quantize_uncalibrated = record, count
        engines.load(tmp_path, quantization="rotorquant")
        return counts

    save_dense(tiny_model(num_hidden_layers=3), tmp_path)
    counts = engines.run(dense_layers_at_each_rounding).value
    assert len(counts) == 12 and max(counts) <= 2  # o_proj arrives between k_proj and q_proj


def tiny_llava(folder):
    from transformers import (
        AutoTokenizer,
        CLIPImageProcessor,
        CLIPVisionConfig,
        LlavaConfig,
        LlavaForConditionalGeneration,
        LlavaProcessor,
    )

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    vision = CLIPVisionConfig(**sizes, num_hidden_layers=2, image_size=16, patch_size=8)
    text = tiny_model(vocab_size=320, initializer_range=0.1).config
    torch.manual_seed(0)
    config = LlavaConfig(vision_config=vision, text_config=text, image_token_index=256)
    save_dense(LlavaForConditionalGeneration(config), folder)
    tensors = load_file(folder / "model.safetensors")  # under the names of published checkpoints
    tower = re.compile(r"^vision_tower\.(vision_model\.)?")
    renamed = {tower.sub("vision_tower.vision_model.", name): t for name, t in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    images = CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    LlavaProcessor(images, tokenizer, 8, "default", num_additional_image_tokens=1).save_pretrained(
        folder
    )
    return folder


@pytest.mark.parametrize("at_load", [False, pytest.param(True, marks=slow)])
def test_a_dense_vision_tower_beside_a_quantized_language_model(tmp_path, at_load):
    from PIL import Image
    from transformers import AutoProcessor, LlavaForConditionalGeneration

    from quantdock.checkpoint.read.reader import Checkpoint
    from quantdock.checkpoint.write.convert import convert

    folder = dense = tiny_llava(tmp_path / "dense")
    if not at_load:
        folder = quantize_folder(dense, tmp_path / "packed", bits=3, per_layer={"vision": None})
        convert(Checkpoint(folder), "dense", dense := tmp_path / "decoded", dtype=torch.float32)
    reference = LlavaForConditionalGeneration.from_pretrained(dense, dtype=torch.float32)
    reference = rounded_at_load(reference) if at_load else reference
    image, prompt = Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 9), "<image>what is this?"
    inputs = AutoProcessor.from_pretrained(folder)(
        image.convert("RGB"), prompt, return_tensors="pt"
    )
    expected = reference(**inputs).logits[0, -1].log_softmax(-1).topk(5).values

    def top_logprobs():
        from vllm import SamplingParams

        method = "rotorquant" if at_load else None
        llm = engines.load(folder, dtype="float32", skip_tokenizer_init=False, quantization=method)
        request = {"prompt": prompt, "multi_modal_data": {"image": image.convert("RGB")}}
        (output,) = llm.generate(request, SamplingParams(max_tokens=1, temperature=0, logprobs=5))
        return [entry.logprob for entry in output.outputs[0].logprobs[0].values()]

    found = torch.tensor(engines.run(top_logprobs, env=EXACT).value)
    assert (found - expected).abs().max() < FLOAT32_ERROR


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("mixtral", {"quant_method": "gptq", "bits": 2, "group_size": 32, "lm_head": True}, {}),
        pytest.param("llama", None, {"quantization": "rotorquant"}, marks=slow),
    ],
)
def test_dummy_weights_need_only_a_config(tmp_path, family, settings, options):
    config = tiny_model(family).config.to_dict() | {"quantization_config": settings}
    config["architectures"] = [f"{family.title()}ForCausalLM"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = measure(tmp_path, load_format="dummy", **options)
    assert result.value.logprobs.isfinite().all() and result.value.packed_bytes > 100_000
    assert f"random {2 if settings else 4}-bit" in result.log


def test_zero_biases_and_an_untidy_config(tmp_path):
    def add_biases(tensors):
        tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(256)
        tensors["model.norm.bias"] = torch.zeros(128)

    clean = quantized(tmp_path, bits=3)
    untidy = {"quant_method": None, "Bits": "3", "group_size": 32.0, "desc_act": None}
    folder = edited(
        clean,
        tmp_path / "untidy",
        tensors=add_biases,
        config=lambda config: config.update(quantization_config=untidy),
    )
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=2)
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (folder / "pytorch_model.bin").write_bytes(b"left from an earlier download")
    with engines.serve(folder, "--dtype", "float32", env=EXACT) as server:
        found = server.prompt_logprobs(TOKENS)
    assert (found - prompt_logprobs(dequantized_model(clean), TOKENS)).abs().max() < FLOAT32_ERROR


@slow
def test_the_compile_cache_tells_kernels_and_layouts_apart(tmp_path):
    """Everything that vLLM itself hashes stays the same, the folder's name included."""

    def cache_key(folder):
        from vllm.compilation.caching import compute_env_and_config_hashes

        config = engines.load(folder, dtype="float32").llm_engine.vllm_config
        return compute_env_and_config_hashes(config)[:2]

    dense, folder = save_dense(tiny_model(), tmp_path / "dense"), tmp_path / "packed"
    quantize_folder(dense, folder)
    keys = [engines.run(cache_key, folder, env=env).value for env in (EXACT, EXACT, None)]
    folder.rename(tmp_path / "first")
    quantize_folder(dense, folder, per_layer={"o_proj": {"act_order": True}})
    keys.append(engines.run(cache_key, folder, env=EXACT).value)
    assert keys[0] == keys[1] and len(set(keys)) == 3


@slow
def test_compiled_with_inductor(tmp_path):
    folder = quantized(tmp_path, per_layer=MIXED_LAYERS, lm_head=True, embeddings=True)
    assert_serves(folder, compilation_config={"mode": 3})


@slow
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_every_mlp_gets_its_activation_fused(tmp_path, family):
    """In the graph that vLLM compiles for a GPU. This kernel only does the two steps in turn."""

    def serve(folder):
        from vllm.platforms import current_platform

        def keep_vllms_own_compiler(config, check=current_platform.check_and_update_config):
            check(config)
            compilation = config.compilation_config
            compilation.mode, compilation.backend, compilation.compile_sizes = 3, "eager", []

        current_platform.check_and_update_config = keep_vllms_own_compiler
        kernel_named("cpu-exact").fuses_gate = lambda *_: True
        settings = {"compilation_config": {"mode": 3}, "max_model_len": 64}
        return scores_of(engines.load(folder, dtype="float32", **settings))

    folder = quantized(tmp_path, family)
    result = engines.run(serve, folder, env=EXACT | {"VLLM_CACHE_ROOT": str(tmp_path / "cache")})
    reference = dequantized_model(folder)
    assert f"fused the activations of {reference.config.num_hidden_layers} MLPs" in result.log
    assert result.value.error(reference) < FLOAT32_ERROR
