"""A quantized model is a source like its dense twin: the same weights come out, byte for byte."""

import json

import pytest
import torch
from safetensors.torch import load_file

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.modeling.conversion import convert_model
from tests import exl3_files, vendor_files
from tests.conformance.tiny import tiny
from tests.conformance.twins import write_twins
from tests.golden_layers import GOLDEN
from tests.models import save_dense
from tests.published.folders import FOLDERS, with_tokenizer
from tests.quantize.tiny import in_fp8, quantize, slow
from tests.vllm_plugin.folders import edited, quantized

pytestmark = pytest.mark.filterwarnings("ignore:.*the config asks for")

QUICK = {"method": "rtn", "held_out": 0}
CALIBRATED = {"samples": 3, "sequence_length": 16, "held_out": 1}


def assert_alike(source, twin, root, **settings):
    """Gives the source's report."""
    report = quantize(source, root / "of-source", **settings)
    expected = quantize(twin, root / "of-twin", **settings)
    ours, theirs = (load_file(root / f"of-{n}" / "model.safetensors") for n in ("source", "twin"))
    assert {n: t.dtype for n, t in ours.items()} == {n: t.dtype for n, t in theirs.items()}
    assert not [name for name in ours if not ours[name].equal(theirs[name])]
    assert report.by_text == expected.by_text
    ours, theirs = (Checkpoint(root / f"of-{n}") for n in ("source", "twin"))
    assert ours.spec == theirs.spec
    assert ours.config.get("tie_word_embeddings") == theirs.config.get("tie_word_embeddings")
    return report


def decoded(source, root):
    convert_model(Checkpoint(source), "dense", root / "twin")
    return root / "twin"


KEPT = FOLDERS | {
    path.name: path for path in GOLDEN.glob("*/*/") if "rotorquant_v1" not in str(path)
}
OFTEN = ["fp8-block", "ct-embedding", "ct-w4-mixtral", "opt_w4_let_v2", "sized"]


@pytest.mark.parametrize("name", [*OFTEN, *slow(*((n,) for n in KEPT if n not in OFTEN))])
def test_files_of_the_real_packers(name, tmp_path):
    source = with_tokenizer(KEPT[name], tmp_path / "source")
    assert_alike(source, decoded(source, tmp_path), tmp_path, **QUICK)


@pytest.mark.parametrize("name", vendor_files.BUILDERS)
def test_layouts_of_the_model_makers(name, tmp_path):
    source = vendor_files.BUILDERS[name](tmp_path)
    if (source / "params.json").exists():  # which means bfloat16 unless it says otherwise
        (source / "params.json").write_text(json.dumps(vendor_files.PARAMS | {"dtype": "float32"}))
    assert_alike(source, vendor_files.twin_of(source), tmp_path, **QUICK)


def test_dense_parts_of_a_fused_layer(tmp_path):
    source = vendor_files.in_parts(tmp_path, lambda n, rows: ({f"{n}.weight": rows}, rows), None)
    assert_alike(source, vendor_files.twin_of(source), tmp_path, **QUICK)


def test_exl3(tmp_path):
    source = exl3_files.folder(tmp_path)
    assert_alike(source, decoded(source, tmp_path), tmp_path, **QUICK)


def test_a_packed_head_and_embedding_of_a_tied_model(tmp_path):
    source = quantized(
        tmp_path, shape={"tie_word_embeddings": False}, lm_head=True, embeddings=True
    )
    source = edited(source, tmp_path / "tied", config=lambda c: c.update(tie_word_embeddings=True))
    assert_alike(source, decoded(source, tmp_path), tmp_path, **QUICK)


@pytest.mark.parametrize(
    "architecture",
    [
        "GptOssForCausalLM",
        *slow(("GPT2LMHeadModel",), ("Llama4ForCausalLM",), ("Phi3ForCausalLM",)),
    ],
)
def test_stacked_experts_and_transposed_layers(architecture, tmp_path):
    twin, source = write_twins(tiny(architecture), tmp_path)
    assert_alike(source, twin, tmp_path, **QUICK)


@pytest.mark.parametrize("settings", [{}, *slow(({"bits": 3.5},), ({"method": "rotorquant"},))])
def test_fp8_is_calibrated_as_its_twin_and_named(settings, tmp_path):
    model = save_dense(tiny("LlamaForCausalLM").bfloat16(), tmp_path / "dense")
    source, twin = in_fp8(model, tmp_path)
    report = assert_alike(source, twin, tmp_path, **CALIBRATED, **settings)
    assert report.lines()[0] == "Source: FP8, group 128"
    stored = load_file(source / "model.safetensors").values()
    assert report.source_bytes == sum(tensor.nbytes for tensor in stored)
    for folder, precision in ("of-source", "FP8, group 128"), ("of-twin", "bfloat16"):
        card = (tmp_path / folder / "README.md").read_text()
        assert f"Precision of the original: `{precision}`" in card


@pytest.mark.parametrize("block", ["model.layers.2.", "mtp.layers.0.", "model.draft.0."])
def test_an_mtp_block_is_kept_whole_and_declared_dense(block, tmp_path):
    model = tiny("DeepseekV3ForCausalLM", num_hidden_layers=2).bfloat16()
    last = "model.layers.1."

    def add(tensors):
        tensors |= {n.replace(last, block): t.clone() for n, t in tensors.items() if last in n}
        tensors[f"{block}eh_proj.weight"] = torch.ones(128, 256, dtype=torch.bfloat16)
        tensors[f"{block}enorm.weight"] = torch.zeros(128, dtype=torch.bfloat16)

    label = {"config": lambda config: config.update(num_nextn_predict_layers=1)}
    dense = edited(save_dense(model, tmp_path / "dense"), tmp_path / "mtp", tensors=add, **label)
    source, twin = in_fp8(dense, tmp_path)
    report = assert_alike(source, twin, tmp_path, **QUICK)
    before, after = load_file(twin / "model.safetensors"), Checkpoint(tmp_path / "of-source")
    kept = [name for name in before if name.startswith(block)]
    assert f"{block}mlp.gate.e_score_correction_bias" in kept
    assert all(before[name].equal(after.tensor(name)) for name in kept)
    assert after.spec.scheme_of(f"{block}mlp.experts.0.up_proj") is None
    assert block.rstrip(".") in report.dense_layers


def test_zero_points_can_be_overridden(cli, tmp_path):
    def mislabel(config):
        config["quantization_config"]["checkpoint_format"] = "gptq"

    true = quantized(tmp_path, target="gptq_v2")
    source = edited(true, tmp_path / "mislabelled", config=mislabel)
    (source / "quantize_config.json").unlink()
    command = "quantize", source, "--method", "rtn", "--bits", 8, "-o", tmp_path / "out"
    code, _, error = cli(*command)
    assert code == 1 and "--zero-points v2" in error
    assert cli(*command, "--zero-points", "v2")[0] == 0
    layer = "model.layers.0.mlp.up_proj"
    ours, theirs = (
        Checkpoint(each).weight(layer).dequantize() for each in (tmp_path / "out", true)
    )
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_a_format_that_we_cannot_read_is_refused_before_its_weights(cli, dense, tmp_path):
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    source = edited(
        dense(), tmp_path / "s", config=lambda c: c.update(quantization_config=settings)
    )
    (source / "model.safetensors").unlink()
    code, _, error = cli("quantize", source, "-o", tmp_path / "out")
    assert code == 1 and "bitsandbytes" in error
