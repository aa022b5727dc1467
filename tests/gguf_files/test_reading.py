"""Names, commands and bad input, on files from the ``gguf`` package's writer."""

import json
import shutil
import struct
import tracemalloc

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2.exceptions import SecurityError

from quantdock.checkpoint.read.architecture import check_against_model
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.store.files import locate
from quantdock.checkpoint.store.gguf.header import read_contents
from quantdock.checkpoint.store.gguf.hub import choose
from quantdock.errors import QuantdockError
from quantdock.modeling.evaluation import load_tokenizer
from quantdock.modeling.loader import load_model
from tests.gguf_files.written import MIX, TOKENS, write
from tests.models import prompt_logprobs
from tests.vllm_plugin.compare import TOKENS as PROMPT

TYPES = gguf.GGMLQuantizationType
GRIDS = {"token_embd": "IQ3_S", "attn_q": "IQ2_XS", "ffn_down": "IQ1_M", "ffn_up_exps": "IQ2_S"}
NORM, MATRIX = "blk.0.attn_norm.weight", "blk.0.attn_v.weight"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "model.gguf"
    return path, write(path, {"general.sampling.temp": 0.6})


def assert_same(model, twin):
    torch.testing.assert_close(
        prompt_logprobs(model, PROMPT), prompt_logprobs(twin, PROMPT), atol=1e-3, rtol=0
    )


def refusal(path):
    with pytest.raises(QuantdockError) as caught:
        checkpoint = check_against_model(Checkpoint(path))
        checkpoint.check_dense_values()
        list(map(checkpoint.weights, checkpoint.layers))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize(
    "kinds", [{}, GRIDS, dict.fromkeys(MIX, "F16")], ids=["mix", "grids", "f16"]
)
def test_load_model_gives_the_twin(kinds, experts, tmp_path, monkeypatch):
    monkeypatch.setattr("quantdock.kernels.cpu.FAST._exact", True)
    twin = write(path := tmp_path / "model.gguf", kinds=kinds, experts=experts)
    assert_same(load_model(path, dtype=torch.float32), twin)


def test_a_tied_embedding_is_held_once_while_its_kernel_can_look_rows_up(model, monkeypatch):
    def table_bytes():
        ends = torch.nn.ModuleList([loaded.model.embed_tokens, loaded.lm_head])
        return sum(tensor.nbytes for tensor in ends.buffers())

    (path, twin), ids = model, torch.tensor([[0, len(TOKENS) - 1]])
    loaded = load_model(path, dtype=torch.float32)
    stored = read_contents(path).tensors["token_embd.weight"].nbytes
    assert table_bytes() < 1.1 * stored
    assert torch.equal(loaded.model.embed_tokens(ids), twin.model.embed_tokens(ids))
    monkeypatch.setattr("quantdock.kernels.cpu.FAST.looks_up", lambda layout: False)
    loaded.half()
    assert table_bytes() > 2 * stored
    assert torch.equal(loaded.model.embed_tokens(ids), twin.model.embed_tokens(ids).half())


def test_the_commands(model, cli, tmp_path):
    path, twin = model
    code, output, _ = cli("inspect", path)
    assert code == 0 and "GGUF IQ4_NL, IQ4_XS, MXFP4, Q2_K" in output and str(path) in output
    assert cli("chat", path, "--prompt=ab", "--max-new-tokens=2")[0] == 0
    (text := tmp_path / "text.txt").write_text("a bad cab " * 40)
    dense = tmp_path / "dense"
    code, output, _ = cli("convert", path, "--to=dense", "--dtype=float32", "--verify", "-o", dense)
    assert code == 0 and "Left out" not in output
    assert_same(type(twin).from_pretrained(dense), twin)
    assert load_tokenizer(dense)("ab").input_ids == [1, len(TOKENS) - 1]
    assert str(path.parent) not in "".join(p.read_text() for p in dense.glob("*.[jm]*"))
    code, output, error = cli("eval", path, "--baseline", dense, "--text", text, "--json")
    assert code == 0 and json.loads(output)["kl_divergence"] < 0.01, error
    code, _, error = cli("quantize", path, "--method=rtn", "--bits=8", "-o", tmp_path / "again")
    assert code == 0 and Checkpoint(tmp_path / "again").spec.bits == 8, error
    assert "use `--to dense`" in cli("convert", path, "--to=gptq", "-o", tmp_path / "gptq")[2]
    assert f"give the file itself, such as {path}" in cli("chat", path.parent)[2]


def test_the_file_says_how_to_sample_and_when_to_stop(model):
    settings = json.loads((locate(model[0]) / "generation_config.json").read_text())
    assert (settings["temperature"], settings["eos_token_id"]) == (0.6, [0, 2])


def test_ends_that_the_file_calls_ordinary_tokens(tmp_path):
    write(path := tmp_path / "model.gguf", {"tokenizer.ggml.token_type": [1] * len(TOKENS)})
    tokenizer = load_tokenizer(locate(path))
    assert (tokenizer("<|im_end|>").input_ids, tokenizer.eos_token_id) == ([1, 2], 0)
    assert Checkpoint(path).config["eos_token_id"] == [0, 2]


def test_a_file_of_any_name_and_one_that_changes_in_place(model, tmp_path):
    shutil.copy(model[0], blob := tmp_path / "sha256-0123")
    assert Checkpoint(blob).config["max_position_embeddings"] == 256
    write(blob, {"llama.context_length": 512})
    assert Checkpoint(str(blob)).config["max_position_embeddings"] == 512


def test_templates_run_only_in_the_sandbox_and_stay_in_their_folder(tmp_path):
    templates = {
        "tokenizer.chat_template": "{{ messages.__class__.__mro__ }}",
        "tokenizer.chat_templates": ["tool_use", "../../out"],
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.chat_template.../../out": "out",
    }
    write(path := tmp_path / "model.gguf", templates)
    tokenizer, chat = load_tokenizer(locate(path)), [{"role": "user", "content": "a"}]
    assert tokenizer.chat_template.keys() == {"default", "tool_use"}
    assert not list(locate(path).parent.glob("out*"))
    with pytest.raises(SecurityError):
        tokenizer.apply_chat_template(chat)


def test_split_files(tmp_path):
    twin = write(tmp_path / "m.gguf", split_max_tensors=8, small_first_shard=True)
    first, second, *_, last = parts = sorted(tmp_path.glob("*.gguf"))
    assert_same(load_model(last, dtype=torch.float32, dequantize=True), twin)
    shutil.copy(first, renamed := tmp_path / "renamed.gguf")
    assert f"one of {len(parts)} parts" in refusal(renamed)
    shutil.copy(last, second)
    assert f"{second} is not part 2" in refusal(first)
    second.unlink()
    assert f"{second} is missing" in refusal(first)


NAMES = [
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m.iq4_xs.gguf", "m-BF16.gguf"),
    *("mmproj-F16.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    *("m-q6_k.gguf", "m-q6_k-00001-of-00002.gguf", "7b-Q2_K.gguf", "13b-Q2_K.gguf", "README.md"),
]


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("q4_k_m", [0]),
        ("UD-Q4_K_M", [1]),
        ("Q4_K_XL", [2]),
        ("IQ4_XS", [3]),
        ("Q8_0", [7, 6]),
        ("Q6_K", [8]),
        ("7b-Q2_K.gguf", [10]),
        ("Q2_K", "several files for Q2_K"),
        ("F16", "no F16, only BF16, Q2_K, Q4_K_M, Q8_0, UD-Q4_K_M"),
    ],
)
def test_which_files_a_hub_name_means(quant, expected):
    if isinstance(expected, list):
        assert choose(NAMES, quant, "a/b") == [NAMES[i] for i in expected]
    else:
        with pytest.raises(QuantdockError, match=expected):
            choose(NAMES, quant, "a/b")


def put_in_hub_cache(path, cache):
    """As the hub's client leaves ``org/repo:Q4_K_M``."""
    repo, commit = cache / "models--org--repo", "0" * 40
    for folder in "refs", "blobs", f"snapshots/{commit}":
        (repo / folder).mkdir(parents=True)
    (repo / "refs/main").write_text(commit)
    shutil.copy(path, repo / "blobs/1")
    (repo / "snapshots" / commit / "m-Q4_K_M.gguf").symlink_to("../../blobs/1")


def test_a_hub_name_fetches_only_its_file_and_works_offline(model, tmp_path, monkeypatch):
    fetched = []
    with monkeypatch.context() as hub:
        hub.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: NAMES)
        hub.setattr(
            huggingface_hub, "hf_hub_download", lambda *a, **_: fetched.append(a) or model[0]
        )
        assert Checkpoint("org/repo:Q4_K_M").layers
    assert fetched == [("org/repo", NAMES[0])]
    put_in_hub_cache(model[0], tmp_path)
    options = {"cache_dir": tmp_path, "local_files_only": True, "dequantize": True}
    assert_same(load_model("org/repo:Q4_K_M", dtype=torch.float32, **options), model[1])
    with pytest.raises(QuantdockError, match="not in the cache"):
        load_model("org/other:Q4_K_M", **options)


def floats(*shape, value=1.0):
    return np.full(shape, value, np.float32), TYPES.F32


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "rwkv7"}, {}, "architecture, 'rwkv7', has not been checked"),
        ({"general.architecture": "clip"}, {}, "mmproj"),
        ({"general.type": "adapter"}, {}, "a GGUF 'adapter'"),
        ({"tokenizer.ggml.pre": "kimi-k2"}, {}, "pattern, 'kimi-k2', has not been checked"),
        ({"tokenizer.ggml.pre": None}, {}, "pattern, 'default'"),
        ({"tokenizer.ggml.model": "t5"}, {}, "tokenizer, 't5'"),
        ({"tokenizer.ggml.merges": ["b a"]}, {}, "lacks a token of the merge"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "token_type has 1 numbers"),
        ({"llama.context_length": None}, {}, "lacks llama.context_length"),
        ({"llama.attention.head_count": [4, 2]}, {}, "head_count is [4, 2]"),
        ({"llama.attention.head_count": 0}, {}, "head_count is 0"),
        ({"llama.attention.head_count_kv": 4}, {}, "attn_k.weight is [128, 256]"),
        ({"llama.block_count": 10**9}, {}, "blk.999999999.attn_norm.weight is missing"),
        ({"llama.block_count": 1}, {}, "no place for model.layers.1"),
        ({"llama.logit_scale": 2.0}, {}, "setting llama.logit_scale is not supported"),
        ({"llama.attention.causal": False}, {}, "causal is False"),
        ({"llama.rope.dimension_count": 32}, {}, "dimension_count is 32"),
        ({"llama.rope.scaling.type": "other"}, {}, "RoPE scaling ('other')"),
        ({}, {"rope_freqs.weight": floats(32, value=2)}, "otherwise than Llama 3"),
        ({}, {MATRIX: None}, "v_proj.weight is missing"),
        ({}, {"blk.0.attn_v.scale": floats(1)}, "attn_v.scale has no known place"),
        ({}, {NORM: floats(256, value=np.nan)}, "holds NaN"),
        ({}, {MATRIX: (np.full((128, 144), 255, np.uint8), TYPES.Q4_K)}, "Q4_K holds NaN"),
        ({}, {MATRIX: (np.zeros((128, 144), np.uint8), TYPES.Q4_K)}, "all zeros"),
        ({}, {MATRIX: (np.ones((128, 66), np.uint8), TYPES.TQ2_0)}, "type TQ2_0"),
    ],
)
def test_what_is_not_read_is_refused_by_name(metadata, tensors, cause, tmp_path):
    write(path := tmp_path / "model.gguf", metadata, tensors)
    assert cause in refusal(path)


def after(data, name):
    return data.index(name.encode()) + len(name)


DAMAGES = {  # where, what to put there, and the cause
    "magic": (lambda _: 0, b"PK\3\4", "not a GGUF file"),
    "pointer": (lambda _: 0, b"version https://git-lfs", "git lfs pull"),
    "version": (lambda _: 4, struct.pack("<I", 9), "version 9"),
    "order": (lambda _: 4, struct.pack(">I", 3), "big-endian"),
    "tensors": (lambda _: 8, struct.pack("<Q", 1 << 60), "the header has a count"),
    "keys": (lambda _: 16, struct.pack("<Q", 1 << 24), "the header has a count"),
    "string": (lambda d: after(d, "ggml.pre") + 4, struct.pack("<Q", 1 << 30), "pre has a count"),
    "array": (lambda d: after(d, "ggml.tokens") + 8, struct.pack("<Q", 1 << 27), "has a count"),
    "axes": (lambda d: after(d, NORM), struct.pack("<I", 1 << 30), "axes"),
    "shape": (lambda d: after(d, NORM) + 4, struct.pack("<Q", 1 << 62), "beyond the file"),
    "type": (lambda d: after(d, NORM) + 12, struct.pack("<I", 99), "unknown type 99"),
    "offset": (lambda d: after(d, NORM) + 16, struct.pack("<Q", 1 << 63), "beyond the file"),
    "overlap": (lambda d: after(d, NORM) + 16, struct.pack("<Q", 32), "does not begin where"),
    "stopped": (lambda d: len(d) // 2, None, "as a download that stopped"),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("size", [0, 1 << 35], ids=["small", "large"])
def test_damage_is_named_in_little_memory(damage, size, model, tmp_path):
    (place, patch, cause), data = DAMAGES[damage], model[0].read_bytes()
    if size and patch is None:
        pytest.skip("its length is the damage")
    with open(path := tmp_path / "model.gguf", "wb") as file:
        file.write(data)
        file.seek(place(data))
        file.write(patch or bytes(len(data) - place(data)))
        file.truncate(max(size, len(data)))  # a hole, which takes no room
    tracemalloc.start()
    try:
        assert cause in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@given(share=st.floats(0, 1))
def test_any_truncation_is_named(share, model):
    data, path = model[0].read_bytes(), model[0].with_name("cut")
    (path := path.with_suffix(".GGUF")).write_bytes(data[: int((len(data) - 40) ** share)])
    assert any(cause in refusal(path) for cause in ("truncated", "not a GGUF file"))


@settings(max_examples=150)
@given(data=st.data())
def test_any_changed_byte_of_the_header_opens_or_is_refused(data, model):
    changed, path = bytearray(model[0].read_bytes()), model[0].with_name("changed")
    end = min(each.offset for each in read_contents(model[0]).tensors.values())
    tokens = range(after(changed, "ggml.tokens") + 60, after(changed, "ggml.token_type") + 1000)
    place = data.draw(st.sampled_from([i for i in range(end) if i not in tokens]))
    changed[place] ^= data.draw(st.sampled_from([1, 2, 64, 128, 255]))
    path.write_bytes(changed)
    try:
        assert Checkpoint(path).layers
    except QuantdockError as error:
        assert "\n" not in str(error)
