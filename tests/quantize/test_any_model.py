"""Models that the quantizer has no table for."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import quantdock.hf
from quantdock import CheckpointWarning, QuantdockError
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.quantize.model.observe import observe, watching
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.streams import Streams
from quantdock.quantize.model.survey import survey
from quantdock.quantize.recipe import Recipe
from tests.conformance import quantized
from tests.conformance.sweep import WORKS
from tests.conformance.tiny import tiny
from tests.models import save_dense
from tests.quantize.tiny import TOKENS, contents, divergence, interrupt, quantize, slow, stop_at

CPU = torch.device("cpu")
# Its last blocks reuse the keys of earlier ones, and each has experts beside a dense layer.
GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "per_layer_config": {1: {"head_dim": 64}, 3: {"head_dim": 64}},
    "num_kv_shared_layers": 2,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 96,
}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("".join(map(chr, quantized.CALIBRATED.tolist())))
    return tmp_path / "text.txt"


def surveyed(model, folder):
    streamed = StreamedModel(save_dense(model, folder), CPU)
    streamed.open_files()
    with torch.no_grad():
        return streamed, survey(streamed, Recipe())


@pytest.mark.parametrize(
    ("architecture", "changes", "producers"),
    [
        (
            "Phi3ForCausalLM",
            {},
            ["input_layernorm", "qkv_proj", "post_attention_layernorm", "gate_up_proj"],
        ),
        # Its norms come after each part, and it clamps its values.
        ("Olmo2ForCausalLM", {}, [None, "v_proj", None, "up_proj"]),
        ("OlmoForCausalLM", {"clip_qkv": 8.0}, [None, None, None, "up_proj"]),
        ("GPT2LMHeadModel", {}, ["ln_1", "c_attn", "ln_2", None]),
        ("GPTNeoXForCausalLM", {}, ["input_layernorm", None, "post_attention_layernorm", None]),
        ("BertModel", {}, [None, "value", None, None]),  # its norms feed the residual too
    ],
)
def test_a_fold_is_kept_only_where_it_changes_nothing(tmp_path, architecture, changes, producers):
    _, found = surveyed(tiny(architecture, **changes), tmp_path)
    stages = next(iter(found.blocks.values())).anatomy.stages
    assert [each.fold and each.fold.producer.rpartition(".")[2] for each in stages] == producers


def test_nothing_is_folded_beside_a_layer_that_text_does_not_reach(tmp_path):
    model = tiny("LlamaForCausalLM")
    model.model.layers[0].for_images = torch.nn.Linear(128, 128)
    streamed = StreamedModel(save_dense(model, tmp_path), CPU)
    streamed.blocks["model.layers.0"].for_images = torch.nn.Linear(128, 128, device="meta")
    streamed.open_files()
    with torch.no_grad():
        first, second = (block.anatomy for block in survey(streamed, Recipe()).blocks.values())
    assert not first.folds() and len(second.folds()) == 4 and first.layers == second.layers


def test_a_scaled_residual_is_found(tmp_path):
    _, found = surveyed(tiny("GraniteForCausalLM", residual_multiplier=0.22), tmp_path)
    writers = [stage for stage in found.blocks["model.layers.0"].anatomy.stages if stage.writes]
    assert [(each.residual, each.residual_scale) for each in writers] == [
        ("input_layernorm", 0.22),
        ("post_attention_layernorm", 0.22),
    ]


@torch.no_grad()
def test_an_expert_that_no_token_is_routed_to_is_calibrated_too(tmp_path):
    model = tiny("DeepseekV3ForCausalLM", n_group=1)
    model.model.layers[1].mlp.gate.e_score_correction_bias[3] = -100
    streamed, found = surveyed(model, tmp_path)
    seen = []
    with Streams(streamed, CPU) as streams:
        streams.start(quantized.TESTED)
        for name, block in found.blocks.items():
            watchers = [("mlp.experts.3.down_proj", seen.append)] * name.endswith("1")
            with streamed.loaded(name), watching(block, watchers):
                block(streams.calls[0])
                assert not seen
                reference = observe(block, streams.calls, traced=False)
            streams.advance()
    assert sum(len(x.unique(dim=0)) for x in seen) >= 2 * 128
    assert all(energies.min() > 0 for energies in reference.energies.values())


@pytest.mark.parametrize(
    ("architecture", "changes", "method"),
    [
        ("Gemma4ForCausalLM", GEMMA_4, "omniquant"),
        ("GptOssForCausalLM", {}, "rotorquant"),
        *slow(("Llama4ForCausalLM", {}, "awq"), ("GraniteMoeHybridForCausalLM", {}, "omniquant")),
    ],
)
def test_the_file_is_the_model_that_was_measured(
    cli, tmp_path, monkeypatch, architecture, changes, method
):
    """Resumed, and then read packed, decoded at load and converted to dense."""
    monkeypatch.setenv("QUANTDOCK_KERNEL", "cpu-exact")
    model = tiny(architecture, **changes)
    source, output = save_dense(model, tmp_path / "dense"), tmp_path / "out"
    (text := tmp_path / "text.txt").write_text("abcdefg " * 40)  # every window is the same
    settings = {"method": method, "calibration": text, "samples": 2, "held_out": 1}
    stop_at(monkeypatch, method, 1, interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize(source, output, **settings)
    report = quantize(source, output, **settings)
    quantize(source, tmp_path / "whole", **settings)
    assert contents(output) == contents(tmp_path / "whole")
    assert (
        cli("convert", output, "--to", "dense", "--dtype", "float32", "-o", tmp_path / "twin")[0]
        == 0
    )
    assert (
        Checkpoint(tmp_path / "twin").files.headers.keys()
        == Checkpoint(source).files.headers.keys()
    )

    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    packed = quantdock.load_model(output, **options)
    assert not [name for name, p in packed.named_parameters() if p.ndim == 3 and "expert" in name]
    decoded = quantdock.load_model(output, dequantize=True, **options)
    tokens = torch.tensor(list(map(ord, "abcdefg " * 8)))[:-1]
    for each in packed, decoded, type(model).from_pretrained(tmp_path / "twin", **options):
        reported = report.by_text["text.txt"].kl_divergence
        assert divergence(model, each, tokens) == pytest.approx(reported, rel=0.02)


def test_a_tower_and_a_draft_are_copied_as_they_are(tmp_path):
    source = save_dense(tiny("Qwen3_5MoeForConditionalGeneration").bfloat16(), tmp_path / "dense")
    before = {name: t.clone() for name, t in load_file(source / "model.safetensors").items()}
    before["mtp.fc.weight"] = torch.ones(128, 256, dtype=torch.bfloat16)
    save_file(before, source / "model.safetensors", {"format": "pt"})
    report = quantize(source, tmp_path / "out", samples=3, sequence_length=16, held_out=1)
    after = load_file(tmp_path / "out" / "model.safetensors")
    kept = [name for name in before if "visual" in name or "mtp" in name]
    assert len(kept) > 10 and all(before[name].equal(after[name]) for name in kept)
    (dense,) = (line for line in report.lines() if line.startswith("Left dense"))
    assert "visual.blocks.*," in f"{dense}," and "mlp.gate," in dense and "in_proj_a" in dense


@pytest.mark.parametrize("architecture", ["BertForSequenceClassification", "Qwen2Model"])
def test_a_classifier_or_an_embedder_keeps_its_head(tmp_path, text, architecture):
    model = tiny(architecture)
    source = save_dense(model, tmp_path / "dense")
    with pytest.raises(QuantdockError, match="cannot write its own text: give --calibration"):
        quantize(source, tmp_path / "out")
    with pytest.raises(QuantdockError, match="has none to pack"):
        quantize(source, tmp_path / "out", calibration=text, head_bits=4)
    report = quantize(source, tmp_path / "out", calibration=text, bits=6)
    packed = type(model).from_pretrained(tmp_path / "out", dtype=torch.float32)
    with torch.no_grad():
        expected, found = (each(quantized.TESTED)[0] for each in (model, packed))
    assert (found - expected).norm() < 0.15 * expected.norm()
    assert 0 < report.output_errors["text.txt"] < 0.15 and not report.by_text


def test_an_encoder_and_its_decoder(tmp_path, text):
    config = transformers.T5Config(
        vocab_size=256, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4
    )
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    source, errors = save_dense(model, tmp_path / "dense"), {}
    for method in "rtn", "omniquant":
        quantize(source, tmp_path / method, method=method, calibration=text)
        assert len(Checkpoint(tmp_path / method).layers) == 2 * (6 + 10)
        packed = type(model).from_pretrained(tmp_path / method)
        inputs = dict.fromkeys(["input_ids", "decoder_input_ids"], quantized.TESTED)
        with torch.no_grad():
            errors[method] = (packed(**inputs).logits - model(**inputs).logits).norm()
    assert errors["omniquant"] < errors["rtn"]


def test_a_model_that_reads_no_text_can_only_be_rounded(tmp_path):
    model = tiny("ViTForImageClassification", image_size=32)
    model.save_pretrained(source := tmp_path / "dense")
    with pytest.raises(QuantdockError, match="--method rtn"):
        quantize(source, tmp_path / "out")
    with pytest.warns(CheckpointWarning, match="does not run on text alone"):
        quantize(source, tmp_path / "out", method="rtn", bits=8)
    packed, pixels = type(model).from_pretrained(tmp_path / "out"), torch.randn(2, 3, 32, 32)
    assert len(Checkpoint(tmp_path / "out").layers) == 12
    torch.testing.assert_close(packed(pixels).logits, model(pixels).logits, atol=0.1, rtol=0)


def test_stacked_experts_stay_dense_together_or_not_at_all(tmp_path):
    model = tiny("GptOssForCausalLM")
    source = save_dense(model, tmp_path / "dense")
    with pytest.raises(QuantdockError, match="skip all of them or none"):
        quantize(source, tmp_path / "out", layers=[{"match": r"experts\.1\.", "skip": True}])
    quantize(source, tmp_path / "out", bits=8, layers=[{"match": r"0\.mlp", "skip": True}])
    assert "model.layers.0.mlp.experts.down_proj" in Checkpoint(tmp_path / "out").dense_names
    assert divergence(model, quantdock.load_model(tmp_path / "out"), TOKENS) < 0.02


def test_a_config_that_holds_infinity(tmp_path):
    source = save_dense(tiny("NemotronHForCausalLM"), tmp_path / "dense")
    assert "__float__" in json.dumps(Checkpoint(source).config)
    assert quantdock.load_model(source).config.time_step_limit[1] == float("inf")


@pytest.mark.engine
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("GraniteMoeHybridForCausalLM", {}),
        pytest.param("Gemma4ForCausalLM", GEMMA_4, marks=pytest.mark.slow),
    ],
)
def test_vllm_and_transformers_agree_on_the_output(architecture, changes):
    outcome = quantized.check(architecture, changes=changes, head_bits=8)
    assert (outcome.verdict, outcome.served, outcome.note) == (WORKS, True, ""), outcome
