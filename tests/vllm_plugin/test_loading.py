"""Each load format, and reloading, against Transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import engines
from tests.models import dequantized_model, quantize_folder, save_dense, tiny_model
from tests.vllm_plugin.compare import (
    EXACT,
    FLOAT32_ERROR,
    measure,
    rounded_at_load,
    scores_of,
)
from tests.vllm_plugin.folders import MIXED_LAYERS, edited, pair

pytestmark = pytest.mark.engine
slow = pytest.mark.slow

EVERYTHING = {"per_layer": MIXED_LAYERS, "lm_head": True, "embeddings": True}
MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"},
    **{f"mlp.{x}_proj": f"feed_forward.w{i}" for i, x in enumerate(["gate", "down", "up"], 1)},
}


@pytest.mark.parametrize(
    ("options", "file"),
    [
        ({"load_format": "pt"}, "model.pt"),
        ({"load_format": "runai_streamer"}, "model.safetensors"),
        pytest.param({"load_format": "npcache"}, "pytorch_model.bin", marks=slow),
        pytest.param({"load_format": "safetensors"}, "model.safetensors", marks=slow),
        pytest.param({"safetensors_load_strategy": "eager"}, "model.safetensors", marks=slow),
        pytest.param(
            {"model_loader_extra_config": {"enable_multithread_load": True}},
            "model.safetensors",
            marks=slow,
        ),
    ],
    ids=lambda value: str(next(iter(value.values()))) if isinstance(value, dict) else value,
)
def test_a_format_reads_its_own_files_and_no_others(tmp_path, options, file):
    folder, other = pair(tmp_path, **EVERYTHING)
    reference = dequantized_model(folder)
    if file != "model.safetensors":
        torch.save(load_file(folder / "model.safetensors"), folder / file)
        shutil.copy(other / "model.safetensors", folder)
    shutil.copy(other / "model.safetensors", folder / "older.safetensors")
    assert measure(folder, **options).value.error(reference) < FLOAT32_ERROR


def test_mistrals_own_names_and_rotary_order(tmp_path):
    dense = save_dense(tiny_model("mistral"), tmp_path / "dense")
    reference = dequantized_model(quantize_folder(dense, tmp_path / "twin", bits=3))

    def interleave(tensors):
        for name, weight in tensors.items():
            if "q_proj" in name or "k_proj" in name:
                tensors[name] = weight.view(-1, 2, 16, 128).transpose(1, 2).reshape(weight.shape)

    native = edited(dense, tmp_path / "native", tensors=interleave)
    folder, tensors = quantize_folder(native, tmp_path / "packed", bits=3), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for ours, theirs in MISTRAL_NAMES.items():
            name = name.replace(ours, theirs)
        tensors[name] = tensor
    save_file(tensors, folder / "consolidated.safetensors")
    assert measure(folder, load_format="mistral").value.error(reference) < FLOAT32_ERROR


def test_a_packed_head_is_used_though_the_config_ties_it(tmp_path):
    folder, _ = pair(tmp_path, lm_head=True)
    tied = edited(folder, tmp_path / "tied", config=lambda c: c.update(tie_word_embeddings=True))
    assert measure(tied).value.error(dequantized_model(folder)) < FLOAT32_ERROR


def addresses(model):
    return {name: t.data_ptr() for name, t in model.named_buffers() if ".packed." in name}


def reloaded(first, reloads, options):
    """Scores after each of ``reloads``, which are arguments of vLLM's ``reload_weights``."""
    llm = engines.load(first, dtype="float32", max_model_len=64, **options)
    before, found = llm.apply_model(addresses), []
    for arguments in reloads:
        if file := arguments.pop("tensors_of", None):
            arguments["weights_iterator"] = load_file(file / "model.safetensors").items()
        try:
            llm.collective_rpc("reload_weights", kwargs=arguments)
        except ValueError as error:
            found.append(str(error))
        llm.reset_prefix_cache()
        found.append(scores_of(llm))
    assert before[0] and llm.apply_model(addresses) == before  # CUDA graphs keep these
    return found


@pytest.mark.parametrize(
    ("family", "settings", "env"),
    [
        ("llama", EVERYTHING, {}),
        ("mixtral", {"per_layer": {"o_proj": None}}, {}),
        pytest.param("qwen2", {"target": "rotorquant"}, {}, marks=slow),
        pytest.param("gemma2", {"embeddings": True}, {}, marks=slow),
        pytest.param("qwen2", EVERYTHING, {"VLLM_RELOAD_MODE": "direct"}, marks=slow),
    ],
)
def test_reloading_from_a_folder_and_from_tensors(tmp_path, family, settings, env):
    first, second = pair(tmp_path, family, **settings)
    reloads = [{"weights_path": str(second)}, {"tensors_of": first}, {}]
    found = engines.run(reloaded, first, reloads, {}, env=EXACT | env).value
    for scores, folder in zip(found, [second, first, second], strict=True):
        assert scores.error(dequantized_model(folder)) < FLOAT32_ERROR


@slow
@pytest.mark.parametrize("options", [{}, {"load_format": "dummy"}])
def test_reloading_dense_weights_rounds_them_again(tmp_path, options):
    models = [tiny_model(seed=seed) for seed in (0, 1)]
    first, second = (save_dense(model, tmp_path / str(i)) for i, model in enumerate(models))
    options = {"quantization": "rotorquant", **options}
    (scores,) = engines.run(reloaded, first, [{"tensors_of": second}], options, env=EXACT).value
    assert scores.error(rounded_at_load(models[1])) < FLOAT32_ERROR


def test_a_checkpoint_packed_otherwise_is_refused_before_anything_changes(tmp_path):
    first, _ = pair(tmp_path)
    other = quantize_folder(
        tmp_path / "dense1", tmp_path / "other", per_layer={"1.*up": {"bits": 3}}
    )
    reloads = [{"weights_path": str(other)}]
    message, scores = engines.run(reloaded, first, reloads, {}, env=EXACT).value
    assert "layers.1.mlp.up_proj is 256 x 128, 3-bit in groups of 32 there" in message
    assert scores.error(dequantized_model(first)) < FLOAT32_ERROR


def test_the_index_decides_which_shard_a_tensor_comes_from(tmp_path):
    folder, other = pair(tmp_path)
    reference = dequantized_model(folder)
    right, stale = (load_file(each / "model.safetensors") for each in (folder, other))
    (folder / "model.safetensors").unlink()
    index = {name: f"{i % 2}.safetensors" for i, name in enumerate(right)}
    for file in set(index.values()):
        save_file({n: (right if index[n] == file else stale)[n] for n in right}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    scores = measure(folder, safetensors_load_strategy="eager").value
    assert scores.error(reference) < FLOAT32_ERROR
