"""Files that llama.cpp made, against the models that they came from, and against its programs."""

import json
import re

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma2Config

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.store.files import locate
from quantdock.checkpoint.store.gguf.architectures import model_config
from quantdock.checkpoint.store.gguf.entries import Entry
from quantdock.checkpoint.store.gguf.header import read_contents
from quantdock.checkpoint.store.gguf.tokenizer import SPLITTINGS, Vocabulary
from quantdock.checkpoint.store.gguf.undoing import own_tensors
from quantdock.errors import UnsupportedFormat
from quantdock.modeling.loader import load_model
from quantdock.weight import blocks, grids
from tests.gguf_files.models import MIXES, MODELS, ROOT, file_of, needs_files
from tests.models import prompt_logprobs
from tests.vllm_plugin.compare import FLOAT32_ERROR, TOKENS

pytestmark = [needs_files, pytest.mark.slow]

_UNROUNDED = r"norm|bias|sinks|A_log|conv1d|(gate|router)\.weight"


def original(name):
    return AutoModelForCausalLM.from_pretrained(ROOT / name, attn_implementation="eager")


def rounded(name):
    """With Q8_0's rounding. Against the original, a router that changes its mind hides faults."""
    model, kind = original(name), gguf.GGMLQuantizationType.Q8_0

    def round_rows(rows):
        blocks = gguf.quantize(rows.contiguous().numpy(), kind)
        rows.copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))

    for key, tensor in model.state_dict().items():
        if "kv_b_proj" in key:
            heads = tensor.unflatten(0, (model.config.num_attention_heads, -1))
            round_rows(heads[:, : model.config.qk_nope_head_dim].mT)
            round_rows(heads[:, model.config.qk_nope_head_dim :])
        elif not (re.search(_UNROUNDED, key) or (key == "lm_head.weight" and is_tied(model))):
            round_rows(tensor.mT if name == "gpt-oss" and tensor.ndim == 3 else tensor)
    return model


def is_tied(model):
    return model.config.tie_word_embeddings


def loaded(path, **options):
    return load_model(path, dtype=torch.float32, attn_implementation="eager", **options)


def error(model, other):
    return float((prompt_logprobs(model, TOKENS) - prompt_logprobs(other, TOKENS)).abs().mean())


@pytest.mark.parametrize("name", MODELS)
def test_it_is_the_model_that_it_came_from(name, monkeypatch):
    monkeypatch.setenv("QUANTDOCK_KERNEL", "reference")
    assert error(loaded(file_of(name, "F32")), original(name)) < 1e-5
    assert error(loaded(file_of(name, "Q8_0")), rounded(name)) < 1e-5
    mixed = file_of(name, "Q4_K_M")
    assert error(loaded(mixed), loaded(mixed, dequantize=True)) < FLOAT32_ERROR


@pytest.mark.parametrize("name", MODELS)
def test_converting_it_back(name, cli, tmp_path):
    code, _, message = cli(
        "convert", file_of(name), "--to=dense", "--dtype=float32", "-o", tmp_path
    )
    assert code == 0, message
    back = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert error(back, rounded(name)) < 1e-5


def test_every_type_in_real_files_decodes_as_the_gguf_package_decodes_it():
    seen = set()
    for path in *(file_of("llama", mix) for mix in MIXES), file_of("gpt-oss", "MXFP4_MOE"):
        ours = read_contents(path).tensors
        for tensor in gguf.GGUFReader(path).tensors:
            expected = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            assert torch.equal(Entry.of(ours[tensor.name]).decoded().load().float(), expected)
            seen.add(tensor.tensor_type.name)
    assert seen == {*blocks.TYPES, *grids.TYPES, "F32", "F16", "BF16"}


@pytest.mark.parametrize("number", [1, 3])
def test_any_part_of_a_split_file_gives_the_whole(number):
    whole = Checkpoint(file_of("llama", "Q4_K_M"))
    split = Checkpoint(next(ROOT.glob(f"split-0000{number}-of-*")))
    assert len(split.files.paths) > 1
    assert split.files.headers.keys() == whole.files.headers.keys()
    assert all(split.files.load(n).equal(whole.files.load(n)) for n in whole.files.headers)


def test_gpt_oss_with_the_gate_and_up_end_to_end_is_not_taken_for_interleaved():
    contents = read_contents(path := file_of("gpt-oss"))
    name = "blk.0.ffn_gate_exps.weight"
    contents.tensors[name.replace("gate", "gate_up")] = contents.tensors.pop(name)
    with pytest.raises(UnsupportedFormat, match="without fusing"):
        own_tensors(contents, Checkpoint(path).config)


def test_gemma_2_slides_even_if_its_converter_did_not_say_so():
    contents = read_contents(file_of("gemma2"))
    del contents.metadata["gemma2.attention.sliding_window"]
    config, usual = model_config(contents), Gemma2Config(num_hidden_layers=2)
    assert (config["sliding_window"], config["layer_types"]) == (4096, usual.layer_types)


def expected_tokens(path):
    return json.loads((ROOT / "tokens.json").read_text())[path.name]


@pytest.mark.parametrize("name", MODELS)
def test_the_tokenizer_that_hosts_load_gives_llama_tokenizes_tokens(name):
    text, tokens = expected_tokens(file_of(name))
    tokenizer = AutoTokenizer.from_pretrained(locate(file_of(name)))
    assert tokenizer(text).input_ids == tokens
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hi there"}], tokenize=False)
    assert text.endswith(chat.replace("[gMASK]", "<s>"))


@pytest.mark.parametrize("name", [*SPLITTINGS, "llama-spm", "phi-3"])
def test_real_vocabularies_give_llama_tokenizes_tokens(name):
    text, tokens = expected_tokens(path := ROOT / f"vocabulary-{name}.gguf")
    if name == "glm4":  # only after build 9222 does llama.cpp keep its words whole, as GLM does
        tokens = expected_tokens(ROOT / "vocabulary-llama3.gguf")[1][1:]
    contents = read_contents(path)
    tokenizer = Vocabulary(contents, contents.metadata["general.architecture"]).backend()
    assert tokenizer.encode(text).ids == tokens
    plain = text.partition("<s>")[0]
    assert tokenizer.decode(tokenizer.encode(plain).ids) == plain
