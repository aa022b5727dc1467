import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, LlamaForCausalLM, pipeline

import quantdock
import quantdock.hf
import rotorquant_weights
from quantdock import CheckpointWarning, QuantdockError
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import convert
from quantdock.modeling.loader import DTYPE
from tests import awq_layouts
from tests.golden_layers import GOLDEN
from tests.modeling.folders import FORMATS, TOKENS, error, packed_layers
from tests.models import dequantized_model, quantize_folder, save_dense, tiny_model


@pytest.fixture
def folder(folders, tmp_path):
    return shutil.copytree(folders["gptq"], tmp_path / "copy")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("version", awq_layouts.VERSIONS)
def test_other_awq_layouts(version, tmp_path):
    folder, twin = awq_layouts.model_and_twin(tmp_path, version)
    model = AutoModelForCausalLM.from_pretrained(folder, **{DTYPE: torch.float32})
    assert len(packed_layers(model)) == 14
    assert error(model, dequantized_model(twin)) < 1e-3


@pytest.mark.parametrize("target", FORMATS)
def test_a_pipeline_runs_packed_and_writes_what_the_dense_twin_writes(target, folders):
    generate = pipeline("text-generation", model=str(folders[target]), device="cpu")
    twin = pipeline(
        "text-generation",
        model=dequantized_model(folders[target]),
        tokenizer=generate.tokenizer,
        device="cpu",
    )
    assert len(packed_layers(generate.model)) == 14
    assert error(generate.model, twin.model) < 1e-3
    options = {"max_new_tokens": 8, "do_sample": False}
    assert generate("Hello", **options) == twin("Hello", **options)


@pytest.mark.parametrize("target", FORMATS)
def test_save_pretrained_writes_the_same_weights(target, folders, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folders[target], device_map="auto")
    model.model.layers.to(torch.bfloat16)
    model.float().save_pretrained(tmp_path)
    source, saved = Checkpoint(folders[target]), Checkpoint(tmp_path)
    assert (saved.spec.format, saved.layers.keys()) == (source.spec.format, source.layers.keys())
    for name in source.layers:
        assert torch.equal(saved.weight(name).dequantize(), source.weight(name).dequantize())
    assert error(LlamaForCausalLM.from_pretrained(tmp_path), model) < 1e-3


@pytest.mark.parametrize("name", ["llama_w3_let_v2", "llama_w4_v1", "opt_w4_let_v2"])
def test_upstream_omniquant_folders_with_no_label(name):
    folder = GOLDEN / "checkpoints" / name
    model = quantdock.load_model(folder, dtype=torch.float32)
    twin = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).float().eval()
    state = load_file(folder / "model.safetensors") | load_file(folder / "expected.safetensors")
    assert set(twin.load_state_dict(state, strict=False).missing_keys) <= {"lm_head.weight"}
    assert packed_layers(model) and error(model, twin) < 0.01
    assert packed_layers(AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize(
    ("family", "options", "count"),
    [
        ("mixtral", {}, 32),
        ("mixtral", {"per_layer": {r"\.gate$": {}, r"experts\.1\.w2": {"bits": 8}}}, 32),
        ("gemma2", {"embeddings": True}, 14),
        ("qwen2", {"lm_head": True, "per_layer": {"k_proj": None, "v_proj": {"bits": 2}}}, 13),
    ],
)
def test_experts_heads_and_embeddings(family, options, count, tmp_path):
    folder = quantize_folder(
        save_dense(tiny_model(family), tmp_path / "dense"), tmp_path / "packed", **options
    )
    model = quantdock.load_model(folder, attn_implementation="eager")
    assert len(packed_layers(model)) >= count
    assert error(model, dequantized_model(folder)) < 1e-3
    model.save_pretrained(tmp_path / "saved")
    assert (
        error(quantdock.load_model(tmp_path / "saved", attn_implementation="eager"), model) < 1e-3
    )


def test_no_dense_layer_is_ever_built(folders, monkeypatch):
    from quantdock.weight import Weight

    monkeypatch.delattr(Weight, "dequantize")
    model = quantdock.load_model(folders["awq"])
    in_blocks = sum(
        t.nbytes for t in (*model.model.layers.parameters(), *model.model.layers.buffers())
    )
    assert in_blocks < 1.2 * sum(
        layer.nbytes for layer in Checkpoint(folders["awq"]).layers.values()
    )


def test_a_device_map_with_an_offloaded_block(folders, tmp_path):
    device_map = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], "cpu"
    )
    model = quantdock.load_model(
        folders["gptq"], device_map=device_map | {"model.layers.1": "disk"}, offload_folder=tmp_path
    )
    assert error(model, dequantized_model(folders["gptq"])) < 1e-3


def test_the_base_model_alone(folders):
    base, whole = AutoModel.from_pretrained(folders["awq"]), dequantized_model(folders["awq"])
    tokens = torch.tensor([TOKENS])
    assert len(packed_layers(base)) == 14
    torch.testing.assert_close(base(tokens)[0], whole.model(tokens)[0], atol=1e-3, rtol=0)


def test_the_checkpoint_beats_a_passed_config(dense, tmp_path):
    from transformers import GPTQConfig

    folder = quantize_folder(dense, tmp_path / "packed", bits=4)
    with pytest.warns(CheckpointWarning, match="4-bit.*ignored"):
        model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=GPTQConfig(bits=2))
    assert model.config.quantization_config["bits"] == 4
    assert error(model, dequantized_model(folder)) < 1e-3


def test_dense_models_are_left_alone(dense):
    assert (
        type(AutoModelForCausalLM.from_pretrained(dense).model.layers[0].mlp.up_proj)
        is torch.nn.Linear
    )


def test_a_dense_model_may_repeat_a_key(dense, tmp_path):
    copy = shutil.copytree(dense, tmp_path / "copy")
    text = (copy / "config.json").read_text()
    (copy / "config.json").write_text('{"vocab_size": 1,' + text[1:])
    assert error(AutoModelForCausalLM.from_pretrained(copy), dequantized_model(dense)) < 1e-4


def test_token_false_reaches_the_hub(folders, monkeypatch):
    asked = []

    def record(result):
        return lambda *_, **options: asked.append(options.get("token")) or result

    monkeypatch.setattr("quantdock.modeling.adapters.find_adapter_config_file", record(None))
    monkeypatch.setattr("quantdock.hf.cached_file", record(folders["awq"] / "config.json"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", record(folders["awq"]))
    assert packed_layers(LlamaForCausalLM.from_pretrained("someone/model", token=False))
    assert packed_layers(quantdock.load_model("someone/model", token=False))
    assert set(asked) == {False}


def test_a_hub_model_with_no_label_does_not_get_random_weights(tmp_path, monkeypatch):
    folder, repository = GOLDEN / "checkpoints/llama_w4_v1", tmp_path / "models--someone--model"
    shutil.copytree(folder, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    # As at a first download, when only the config has arrived.
    config = shutil.copy(folder / "config.json", tmp_path)
    monkeypatch.setattr("quantdock.hf.cached_file", lambda *_, **__: config)
    model = AutoModelForCausalLM.from_pretrained(
        "someone/model", cache_dir=tmp_path, local_files_only=True
    )
    assert error(model, quantdock.load_model(folder)) == 0


@pytest.mark.parametrize("load", [quantdock.load_model, AutoModelForCausalLM.from_pretrained])
def test_a_misspelt_activation_is_blamed_by_line_and_key(folder, load):
    edit_config(folder, hidden_act="sillu")
    with pytest.raises(QuantdockError, match=r'config\.json, line 1: hidden_act is "sillu"'):
        load(folder)


def test_a_rotated_gptq_file_never_reaches_transformers_own_loader(folder):
    settings = json.loads((folder / "quantize_config.json").read_text())
    edit_config(folder, quantization_config=settings | {"rotation": "hadamard"})
    with pytest.raises(QuantdockError, match="rotation 'hadamard'"):
        AutoModelForCausalLM.from_pretrained(folder)


def test_fp8_beside_packed_layers(dense, tmp_path):
    folder = quantize_folder(dense, tmp_path / "packed", per_layer={"o_proj": None})
    twin, tensors = dequantized_model(folder), load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("o_proj.weight")]:
        scales = torch.tensor([[1, 2], [4, 8]]) / 1000
        spread = torch.kron(scales, torch.ones(128, 128))
        tensors |= {name: (tensors[name] / spread).to(torch.float8_e4m3fn)}
        tensors[f"{name}_scale_inv"] = scales
        twin.get_parameter(name).data = tensors[name].float() * spread
    save_file(tensors, folder / "other.tmp")
    (folder / "other.tmp").replace(folder / "model.safetensors")
    assert error(quantdock.load_model(folder), twin) < 1e-3


def test_autogptq_file_names_and_a_side_file(folder, folders):
    (folder / "model.safetensors").rename(folder / "gptq_model-3bit-32g.safetensors")
    edit_config(folder, quantization_config=None)
    assert (
        error(AutoModelForCausalLM.from_pretrained(folder), dequantized_model(folders["gptq"]))
        < 1e-3
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_bias": False}, r"k_proj\.bias is not zero"),
        ({"mlp_bias": True}, r"down_proj\.bias .* missing"),
        ({"intermediate_size": 512}, r"down_proj contradicts .* not \[256, 512\]"),
        ({"num_hidden_layers": 3}, r"layers\.2\..* missing"),
        ({"num_hidden_layers": 1}, r"no place for model\.layers\.1"),
        ({"vocab_size": 300}, "contradicts config.json"),
        (
            {"model_type": "mine", "auto_map": {"AutoModelForCausalLM": "mine.Mine"}},
            "trust-remote-code",
        ),
    ],
)
def test_a_config_that_contradicts_the_tensors_is_refused(changes, message, folder):
    edit_config(folder, **changes)
    with pytest.raises(QuantdockError, match=message):
        quantdock.load_model(folder)


def test_a_real_bias_on_a_norm_is_refused(folder):
    tensors = load_file(folder / "model.safetensors") | {"model.norm.bias": torch.ones(256)}
    save_file(tensors, folder / "other.tmp")
    (folder / "other.tmp").replace(folder / "model.safetensors")
    with pytest.raises(QuantdockError, match=r"model\.norm\.bias is not zero"):
        quantdock.load_model(folder)


def test_chat_and_generate(folders, cli, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folders["rotorquant"])
    ids = torch.tensor([tokenizer("system: Be brief\nuser: Hi\nassistant:")["input_ids"]])
    expected = dequantized_model(folders["rotorquant"]).generate(
        ids, max_new_tokens=6, do_sample=False
    )
    code, out, _ = cli(
        "chat",
        folders["rotorquant"],
        "--prompt",
        "Hi",
        "--system",
        "Be brief",
        "--max-new-tokens",
        6,
    )
    assert (code, out) == (
        0,
        tokenizer.decode(expected[0, ids.shape[1] :], skip_special_tokens=True) + "\n",
    )
    code, out, _ = cli(
        "convert", folders["marlin"], "--to", "awq", "-o", tmp_path / "awq", "--generate"
    )
    assert code == 0 and len(out.partition("The capital of France is")[2]) > 1
    code, _, err = cli("chat", GOLDEN / "checkpoints" / "llama_w4_v1", "--prompt", "Hi")
    assert code == 1 and "no tokenizer" in err


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("gemma2", torch.bfloat16), ("mixtral", torch.float32), ("llama", torch.float16)],
)
def test_rotorquant_weights_fill_the_base_model(family, dtype, tmp_path):
    base = save_dense(tiny_model(family), tmp_path / "base")
    folder = quantize_folder(base, tmp_path / "package", "rotorquant")
    package = rotorquant_weights.load_quantized_package(folder)
    model = AutoModelForCausalLM.from_pretrained(package["model_id"], **{DTYPE: dtype})
    state = rotorquant_weights.dequantize_to_state_dict(package, dtype=dtype, device="cpu")
    model.load_state_dict(state, strict=True)
    convert(Checkpoint(folder), "dense", tmp_path / "twin", dtype=dtype)
    twin = AutoModelForCausalLM.from_pretrained(tmp_path / "twin", **{DTYPE: dtype})
    assert {tensor.dtype for tensor in state.values()} == {dtype}
    assert error(model, twin) == 0


def test_foreign_rotorquant_packages_are_refused_unopened(folders, tmp_path):
    torch.save({"model_id": "x"}, tmp_path / "weights.pt")
    for path in tmp_path / "weights.pt", tmp_path, folders["gptq"]:
        with pytest.raises(QuantdockError, match="quantdock quantize"):
            rotorquant_weights.load_quantized_package(path)
