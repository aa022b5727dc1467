"""--head-bits and --embedding-bits, from the quantizer to each host."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import quantdock
from quantdock import QuantdockError
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.layers.embedding import RowEmbedding
from quantdock.weight.rotation import ROTATION_KINDS
from quantdock.weight.synthetic import random_weight
from tests import engines
from tests.models import dequantized_model, prompt_logprobs, save_dense, tiny_model
from tests.quantize.tiny import TOKENS, divergence, quantize, slow

TABLE, HEAD = "model.embed_tokens.rows", "lm_head"
CASES = {
    "tied": ("llama", True, {"head_bits": 8}, {TABLE: 8}),
    "scaled": ("gemma2", True, {"embedding_bits": 4, "method": "rotorquant"}, {TABLE: 4}),
    "untied": ("llama", False, {"head_bits": 4, "embedding_bits": 3}, {TABLE: 3, HEAD: 4}),
    "awq": ("qwen2", False, {"head_bits": 4, "method": "awq"}, {HEAD: 4}),
}


@pytest.fixture(scope="module", params=["tied", "untied", *slow(["scaled"], ["awq"])])
def case(request, dense, tmp_path_factory):
    family, tied, settings, widths = CASES[request.param]
    source, output = dense(family, tie_word_embeddings=tied), tmp_path_factory.mktemp("out") / "m"
    return source, output, widths, quantize(source, output, **settings)


@given(st.sampled_from([None, *ROTATION_KINDS]), st.sampled_from([2, 3, 4]), st.booleans())
def test_looking_up_gives_the_rows_of_the_dense_weight(rotation, bits, act_order):
    weight = random_weight(50, 96, bits, 32, rotation=rotation, act_order=act_order)
    tokens = torch.tensor([[49, 0, 7], [7, 7, 1]])
    found = RowEmbedding(weight, dtype=torch.float32)(tokens)
    torch.testing.assert_close(found, weight.dequantize()[tokens], atol=1e-6, rtol=1e-4)


def test_the_file_holds_each_table_once_and_the_report_counts_its_error(case):
    source, output, widths, report = case
    checkpoint = Checkpoint(output)
    assert {n: each.bits for n, each in checkpoint.layers.items() if ".layers." not in n} == widths
    matrices = [n for n in checkpoint.dense_names if len(checkpoint.files.headers[n].shape) > 1]
    assert matrices == ["model.embed_tokens.weight"] * (TABLE not in widths)
    assert report.refusals_of_engines_alone["TGI"] and (
        TABLE not in widths or report.refusals_of_engines_alone["vLLM"]
    )
    assert 0 < divergence(dequantized_model(source), dequantized_model(output)) < 0.7


def test_transformers_keeps_them_packed_and_saves_them_again(case, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTDOCK_KERNEL", "cpu-exact")
    _, output, widths, _ = case
    expected = prompt_logprobs(dequantized_model(output), TOKENS)
    model = quantdock.load_model(output, dtype="float32")
    model.tie_weights()
    assert sum(p.ndim > 1 for p in model.parameters()) == (TABLE not in widths)
    assert model.lm_head.layer.kernel == "cpu-exact"
    model.save_pretrained(tmp_path)
    assert Checkpoint(tmp_path).layers.keys() == Checkpoint(output).layers.keys()
    others = (quantdock.load_model(tmp_path, dtype="float32", dequantize=d) for d in (False, True))
    for each in model, *others:
        torch.testing.assert_close(prompt_logprobs(each, TOKENS), expected, atol=2e-3, rtol=0)


def dense_tables(model):
    return sum(p.ndim > 1 and p.numel() > 0 for p in model.parameters())


def served_packed(folder, **options):
    llm = engines.load(folder, dtype="float32", **options)
    return engines.prompt_logprobs(llm, TOKENS), llm.apply_model(dense_tables)[0]


@pytest.mark.engine
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param({"enable_lora": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_vllm_keeps_them_packed(case, options):
    _, output, widths, _ = case
    env = {"QUANTDOCK_KERNEL": "cpu-exact", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    run = engines.run(lambda: served_packed(output, **options), env=env)
    logprobs, dense = run.value
    assert dense == (TABLE not in widths) and "kernel cpu-exact\n" in run.log
    assert (logprobs - prompt_logprobs(dequantized_model(output), TOKENS)).abs().mean() < 0.01


@pytest.mark.engine
@pytest.mark.slow
def test_a_pipeline_serves_them(case):
    options = {"dtype": "float32", "pipeline_parallel_size": 2}
    served = engines.score(case[1], TOKENS, {"QUANTDOCK_KERNEL": "cpu-exact"}, **options).value
    assert (served - prompt_logprobs(dequantized_model(case[1]), TOKENS)).abs().mean() < 0.01


def test_the_reported_divergence_is_that_of_the_file(dense, tmp_path):
    (text := tmp_path / "text.txt").write_text("abcdefg " * 24)  # every window is the same
    for tied in True, False:
        source, output = dense(tie_word_embeddings=tied), tmp_path / str(tied)
        settings = {"samples": 2, "held_out": 1, "head_bits": 2, "embedding_bits": 2}
        report = quantize(source, output, calibration=text, **settings)
        tokens = torch.tensor(list(map(ord, "abcdefg " * 8)))[:-1]
        found = divergence(dequantized_model(source), dequantized_model(output), tokens)
        assert report.by_text["text.txt"].kl_divergence == pytest.approx(found, rel=0.02)


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_tied_config_with_both_matrices_in_its_file(tmp_path, is_copy):
    source = save_dense(tiny_model(tie_word_embeddings=True), tmp_path / "dense")
    tensors = {name: t.clone() for name, t in load_file(source / "model.safetensors").items()}
    table = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = table.clone() if is_copy else table.flip(0)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    quantize(source, tmp_path / "out", method="rtn", bits=8, embedding_bits=8)
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["tie_word_embeddings"] == is_copy
    assert ("lm_head.weight" in Checkpoint(tmp_path / "out").dense_names) != is_copy
    packed = quantdock.load_model(tmp_path / "out", dtype="float32")
    assert divergence(dequantized_model(source), packed) < 0.01


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"tie_word_embeddings": True}, {"head_bits": 4, "embedding_bits": 8}, "are one matrix"),
        ({"vocab_size": 257}, {"head_bits": 3}, r"\[257, 128\], which does not fill whole words"),
        ({}, {"head_bits": 8, "method": "rotorquant"}, "no 8-bit codebook for"),
        ({}, {"head_bits": 5}, "--head-bits is 5"),
    ],
)
def test_what_cannot_be_packed_is_refused(dense, tmp_path, config, settings, message):
    with pytest.raises(QuantdockError, match=message):
        quantize(dense(**config), tmp_path / "out", **settings)


def test_a_vocabulary_of_an_odd_size(dense, tmp_path):
    source = dense(vocab_size=257, tie_word_embeddings=True)
    quantize(source, tmp_path / "out", head_bits=4)
    packed = quantdock.load_model(tmp_path / "out", dtype="float32")
    assert divergence(dequantized_model(tmp_path / "out"), packed) < 5e-3
