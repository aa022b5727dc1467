"""EXL3 files against GPTQModel's decoder, in Transformers and on the command line."""

import io
import json
import re
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantdock
from quantdock.checkpoint.config.reading import parse_spec
from quantdock.checkpoint.read.dummy import random_weight
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import convert
from quantdock.cli.parts.summary import summarize
from quantdock.errors import QuantdockError
from tests import exl3_files
from tests.exl3_files import CODEBOOKS, HALF_WIDTHS, PADDED, oracle, twin
from tests.models import dequantized_model, prompt_logprobs, save_tokenizer
from tests.published.make_exl3 import original
from tests.vllm_plugin.compare import TOKENS

PUBLISHED = Path(__file__).parents[1] / "published/exl3"

pytestmark = pytest.mark.filterwarnings("error::quantdock.CheckpointWarning")


def saved(folder, tensors, config=None, **settings):
    save_file({f"layer.{name}": t for name, t in tensors.items()}, folder / "model.safetensors")
    config = {"quantization_config": {"quant_method": "exl3", **settings}, **(config or {})}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_decodes(folder, tensors, name="layer"):
    found = Checkpoint(folder).weight(name).dequantize()
    torch.testing.assert_close(found, oracle(tensors), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    ("codebook", "bits"), [*product(CODEBOOKS, range(1, 9)), *product(["mul1"], HALF_WIDTHS)]
)
def test_decodes_as_the_oracle_does(tmp_path, codebook, bits):
    tensors = exl3_files.layer(384, 256, bits, codebook)
    assert_decodes(saved(tmp_path, tensors, codebook=codebook), tensors)


@pytest.mark.parametrize("bits", range(1, 9))
def test_an_embedding_decodes_as_the_oracle_does(tmp_path, bits):
    tensors = exl3_files.embedding(37, 512, bits)
    tensors["trellis"][5:9] = 0  # tokens that were never trained
    assert_decodes(saved(tmp_path, tensors, codebook="mcg"), tensors, "layer.rows")


def test_the_first_files_keep_signs_as_bits(tmp_path):
    tensors = exl3_files.layer(128, 256, 3, "3inst")
    old = {"trellis": tensors["trellis"]}
    for side in "su", "sv":
        negative = tensors[f"{side}h"] < 0
        old[side] = (negative.view(-1, 16) << torch.arange(16)).sum(1).short()
        tensors[f"{side}h"] = torch.where(negative, -1, 1).half()
    assert_decodes(saved(tmp_path, old), tensors)


def test_the_config_that_gptqmodel_writes(tmp_path):
    from gptqmodel.nn_modules.exllamav3_torch import ExllamaV3TorchLinear
    from gptqmodel.quantization.config import EXL3Config

    tensors = exl3_files.layer(128, 128, 2, "mcg")
    module = ExllamaV3TorchLinear(in_features=128, out_features=128, name="layer", tensors=tensors)
    config = EXL3Config(bits=2.25, tensor_storage={"layer": module.tensor_storage_entry()})
    config.save_pretrained(tmp_path)
    assert_decodes(saved(tmp_path, tensors, **config.to_dict()), tensors)


def test_a_config_as_people_type_it_and_a_layer_with_a_codebook_of_its_own(tmp_path):
    tensors = exl3_files.layer(128, 128, 2, "3inst")
    storage = {"layer": {"stored_tensors": {"layer.trellis": {}}}}
    settings = {"quant_method": "EXL3", "Bits": "2.5", "codebook": "MCG ", "head_bits": None}
    assert_decodes(saved(tmp_path, tensors, **settings, tensor_storage=storage), tensors)


LISTED = {"layer": {"stored_tensors": {"layer.trellis": {}, "layer.mcg": {}}}}
TABLE = dict.fromkeys(["suh", "svh", "mcg"]) | exl3_files.embedding(4, 256, 2)
DAMAGES = [
    ({"svh": None}, {}, "layer layer: the tensor svh is missing"),
    ({"mcg": None}, {"codebook": "mcg"}, "its tensor mcg is missing"),
    ({"mcg": None}, {"tensor_storage": LISTED}, "its tensor mcg is missing"),
    ({"mul1": torch.tensor(1).int()}, {}, "both mcg and mul1"),
    ({"mcg": torch.tensor(5).int()}, {}, "mcg is 0x5"),
    ({"mcg": torch.ones(2).int()}, {}, "mcg has shape [2]"),
    ({"suh": torch.ones(64).half()}, {}, "suh has shape [64]"),
    ({"suh": torch.full((128,), torch.nan).half()}, {}, "NaN or infinity"),
    ({"trellis": torch.ones(8, 8, 72).short()}, {}, "tiles of 1 to 8 bits"),
    ({"trellis": torch.ones(8, 8, 40).short()}, {}, "2.5 bits, which need the tensor mul1"),
    (TABLE | {"signs": None}, {}, "the tensor signs is missing"),
    (TABLE | {"suh": torch.ones(128).half()}, {}, "both signs, as an embedding does, and suh"),
    (TABLE | {"signs": torch.ones(1, 160).half()}, {}, "signs has shape [1, 160]"),
    (TABLE | {"signs": torch.ones(2, 256).half()}, {}, "expected rows of 2 rings"),
    (TABLE | {"trellis": torch.full((4, 33), -1).short()}, {}, "scales in trellis holds NaN"),
    (TABLE | {"weight": torch.ones(4, 256)}, {}, "stands beside the same layer packed"),
    ({"trellis": torch.ones(8, 7, 32).short()}, {}, "multiples of 128"),
    ({"trellis": torch.ones(8, 8, 32)}, {}, "trellis is torch.float32"),
    ({"scale": torch.ones(1)}, {}, "layer.scale (torch.float32) is no part of"),
    ({}, {"codebook": "mul2"}, "the codebook 'mul2' is not supported"),
    ({}, {"rotation": "hadamard"}, "rotation changes the weights"),
    ({}, {"bits": "many"}, "bits is 'many'"),
    ({}, {"config": {"quantization_config": None}}, "holds EXL3 layers, but no config says so"),
    ({}, {"config": {"text_config": {"model_type": "mistral4"}}}, "rescales the experts"),
    ({}, {"config": {"model_type": "mimo_v2"}}, "rescales the experts of mimo_v2"),
    ({}, {"config": {"model_type": "mimo_v2_flash"}}, "rescales the experts of mimo_v2_flash"),
    ({}, {"config": {"dflash_config": {"attention_value_scale": 0.7}}}, "rescales o_proj"),
    ({"svh": torch.zeros(128).half()}, {}, "svh is all zeros"),
]


@pytest.mark.parametrize(("changes", "settings", "cause"), DAMAGES, ids=[d[2] for d in DAMAGES])
def test_damage_is_refused_by_name(tmp_path, changes, settings, cause):
    tensors = exl3_files.layer(128, 128, 2, "mcg") | changes
    saved(tmp_path, {name: t for name, t in tensors.items() if t is not None}, **settings)
    with pytest.raises(QuantdockError, match=re.escape(cause)):
        checkpoint = Checkpoint(tmp_path)
        checkpoint.weight(*checkpoint.layers)


@pytest.mark.parametrize(
    ("family", "codebook", "shape"),
    [
        ("llama", "3inst", {"num_key_value_heads": 4}),
        ("qwen2", "mcg", PADDED),
        ("gemma2", "mul1", PADDED | {"embedding_bits": 3}),
        ("llama", "mul1", {"hidden_size": 384, "embedding_bits": 5}),
        ("mixtral", "mul1", PADDED),
    ],
)
def test_a_model_runs_packed_and_converts(tmp_path, monkeypatch, family, codebook, shape):
    monkeypatch.setenv("QUANTDOCK_KERNEL", "cpu" if codebook == "mul1" else "cpu-exact")
    folder = exl3_files.folder(tmp_path, family, codebook, **shape)
    packed = quantdock.load_model(folder, dtype=torch.float32, attn_implementation="eager")
    matrices = [name for name, each in packed.named_parameters() if each.ndim > 1]
    assert sum(".gate." not in name for name in matrices) == ("embedding_bits" not in shape)
    wanted = prompt_logprobs(twin(folder), TOKENS)
    for model in packed, dequantized_model(folder):
        torch.testing.assert_close(prompt_logprobs(model, TOKENS), wanted, atol=1e-3, rtol=0)


def test_layers_left_in_16_bits_lose_their_padding_too(tmp_path):
    folder = exl3_files.folder(tmp_path, "qwen2", widths=(16, 2.5), **PADDED)
    wanted = prompt_logprobs(twin(folder), TOKENS)
    for model in quantdock.load_model(folder, dtype=torch.float32), dequantized_model(folder):
        torch.testing.assert_close(prompt_logprobs(model, TOKENS), wanted, atol=1e-3, rtol=0)


def test_a_stale_dense_file_beside_it_is_passed_over(tmp_path):
    tensors = exl3_files.layer(128, 128, 2, "3inst")
    (saved(tmp_path, tensors) / "model.safetensors").rename(tmp_path / "output.safetensors")
    save_file({"layer.weight": torch.ones(128, 128)}, tmp_path / "model.safetensors")
    assert_decodes(tmp_path, tensors)


@pytest.mark.parametrize("variant", ["w2", "w4"])
def test_a_head_may_be_dropped_only_if_it_is_the_embedding(variant, tmp_path):
    """A layer that the real quantizer rounded stands for the head, and its original is tied."""
    layer = "model.layers.0.mlp.up_proj"
    stored = load_file(PUBLISHED / variant / "model.safetensors")
    head = {n.replace(layer, "lm_head"): t for n, t in stored.items() if n.startswith(layer)}
    shutil.copy(PUBLISHED / variant / "config.json", tmp_path)
    table = original().get_submodule(layer).weight.detach()

    def drop(embedding):
        save_file(head | {"model.embed_tokens.weight": embedding}, tmp_path / "model.safetensors")
        Checkpoint(tmp_path).drop_unplaced(["lm_head"])

    drop(table)
    with pytest.raises(QuantdockError, match="lm_head differs from the embedding"):
        drop(table.roll(1, 0))


def test_a_float16_copy_of_a_bfloat16_embedding_may_be_dropped(tmp_path):
    table = torch.logspace(-7, 0, 128 * 128).view(128, 128).T.contiguous().bfloat16()
    tensors = {f"layer.{name}": t for name, t in exl3_files.layer(128, 128, 2, "3inst").items()}
    tensors |= {"model.embed_tokens.weight": table}

    def drop(head):
        save_file(tensors | {"lm_head.weight": head}, saved(tmp_path, {}) / "model.safetensors")
        Checkpoint(tmp_path).drop_unplaced(["lm_head.weight"])

    drop(table.half())
    with pytest.raises(QuantdockError, match="differs from the embedding"):
        drop(table.half() * 1.01)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("padded")
    return exl3_files.folder(root, widths=(3, 2.5), embedding_bits=5, **PADDED)


def test_gradients_pass_through(folder):
    def gradient(model):
        embedded = torch.randn(1, 5, 192, generator=torch.Generator().manual_seed(0))
        model(inputs_embeds=embedded.requires_grad_()).logits.square().mean().backward()
        return embedded.grad

    packed = quantdock.load_model(folder, dtype=torch.float32)
    torch.testing.assert_close(gradient(packed), gradient(twin(folder)))


def test_inspect(folder):
    summary = summarize(Checkpoint(folder), torch.device("cpu"))
    assert (summary["description"], summary["kernel"]) == ("EXL3 2.5/3/5-bit", "cpu+reference")
    assert "exl3" in summary["needs_quantdock"]["TGI"]


def test_eval_and_chat(folder, cli, tmp_path, monkeypatch):
    twin(folder).save_pretrained(dense := save_tokenizer(tmp_path / "dense", 288))
    (text := tmp_path / "text.txt").write_text("A sentence to score. " * 40)
    code, out, error = cli("eval", folder, "--baseline", dense, "--text", text, "--json")
    assert code == 0 and abs(json.loads(out)["kl_divergence"]) < 1e-5, error
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    code, out, error = cli("chat", folder, "--max-new-tokens", 4)
    assert code == 0 and out.endswith("\n"), error


@pytest.mark.parametrize("target", ["gptq", "awq", "marlin", "compressed-tensors"])
def test_no_packed_format_can_hold_it(folder, tmp_path, target):
    with pytest.raises(QuantdockError, match=f"cannot become {target} without changing weights"):
        convert(Checkpoint(folder), target, tmp_path / "output")


def test_saving_it_packed_is_refused(folder, tmp_path, caplog):
    with pytest.raises(ValueError, match="not serializable"):
        quantdock.load_model(folder).save_pretrained(tmp_path)
    assert "cannot be saved as EXL3" in caplog.text


def test_dummy_weights_follow_the_config():
    spec = parse_spec({"quant_method": "exl3", "bits": 3.1, "head_bits": 6})
    layouts = [random_weight(spec, name, 100, 128).layout for name in ("mlp.up_proj", "lm_head")]
    assert [(each.bits, each.is_exl3) for each in layouts] == [(3, True), (6, True)]
    assert random_weight(parse_spec({"quant_method": "exl3"}), "lm_head", 128, 128) is None
