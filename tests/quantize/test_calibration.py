import json
import re
from collections import Counter

import pytest
import torch
from rich.progress import Progress

from quantdock import QuantdockError
from quantdock.modeling.evaluation import load_tokenizer
from quantdock.quantize.data import self_calibration
from quantdock.quantize.data.calibration import read_windows
from quantdock.quantize.data.mixture import given_texts, mixed, own_windows
from quantdock.quantize.data.text import TextSource
from quantdock.quantize.model import whole
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.recipe import Recipe
from tests.quantize.tiny import quantize

LINES = [f"Line {number} is about a café." for number in range(40)]


@pytest.fixture
def read(dense):
    tokenizer = load_tokenizer(dense())

    def texts(source):
        return [
            tokenizer.decode(ids) for ids in read_windows(TextSource(source), tokenizer, 8, 64, 0)
        ]

    return texts


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_the_encoding_and_line_ends_make_no_difference(read, tmp_path, suffix, encoding):
    lines = LINES if suffix == ".txt" else [json.dumps({"text": line}) for line in LINES]
    plain, saved = tmp_path / f"plain{suffix}", tmp_path / f"mon été{suffix}"
    plain.write_text("\n\n".join(lines), encoding="utf-8")
    saved.write_bytes("\r\n\r\n".join(lines).encode(encoding))
    assert read(saved) == read(plain)
    assert len(set(read(plain))) == 8
    assert all("café" in text and "{" not in text for text in read(plain))


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
        {"conversations": [{"from": "human", "value": "Hi"}]},
    ],
)
@pytest.mark.parametrize("name", ["chat.jsonl", "chat.txt", "array.json"])
def test_messages_go_through_the_chat_template(read, tmp_path, record, name):
    whole = json.dumps([record] * 50, indent=1)
    (tmp_path / name).write_text(whole if name == "array.json" else f"{json.dumps(record)}\n" * 50)
    assert all("user: Hi\n" in text for text in read(tmp_path / name))


def test_a_data_set_is_streamed(read, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # or it counts the download
    (tmp_path / "test.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in LINES))
    assert all("café" in text for text in read(f"hf:{tmp_path}::test"))
    with pytest.raises(QuantdockError, match=r"could not be read.*train"):
        read(f"hf:{tmp_path}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n\n{"text": \n', "line 3 is not JSON"),
        ('{"prompt": "a"}\n', r"line 1 has no .*columns are prompt"),
        ('{"messages": [3]}\n', "each message needs"),
        ("\n \n", "holds no text"),
        (json.dumps({"text": "a" * 200}), "3 windows of 64 tokens where 16 .* --samples 3"),
        (None, "no such file"),
    ],
)
def test_bad_text_is_refused_before_any_work(dense, tmp_path, content, message):
    path = tmp_path / "text.jsonl"
    if content is not None:
        path.write_text(content)
    with pytest.raises(QuantdockError, match=message):
        quantize(dense(), tmp_path / "out", calibration=path)
    assert not list(tmp_path.glob("*out*"))


def test_text_that_is_just_enough_is_all_trained_on(dense, tmp_path):
    (tmp_path / "text.txt").write_text("abcdefg " * 16)
    report = quantize(dense(), tmp_path / "out", calibration=tmp_path / "text.txt", samples=2)
    assert list(report.by_text) == ["standard prose", "standard code", "standard chat"]


def test_the_models_own_text_joins_the_given_text_and_makes_up_for_a_short_one(dense, tmp_path):
    (tmp_path / "text.txt").write_text("a" * 64 * 50)
    model, tokenizer = StreamedModel(dense(), torch.device("cpu")), load_tokenizer(dense())
    model.open_files()

    def origins(**settings):
        recipe = Recipe(sequence_length=64, **settings)
        given = given_texts([TextSource(tmp_path / "text.txt")], tokenizer, model, recipe)
        own = own_windows(given, model, tokenizer, recipe, Progress(disable=True))
        texts = mixed(given, own, model, tokenizer, recipe)
        assert len(texts.held_out["text.txt"]) == 2
        return "".join("g" if len(window.unique()) == 1 else "o" for window in texts.windows)

    assert origins(samples=4) == "goggog" and origins(samples=4, own_text=0) == "gggg"
    assert Counter(origins(samples=80)) == {"g": 48, "o": 32}
    with pytest.raises(QuantdockError, match="50 windows of 64 tokens where 80"):
        origins(samples=80, own_text=0)


@pytest.mark.parametrize(
    ("room", "settings", "writes"),
    [(1 << 40, {}, True), (1000, {}, False), (1000, {"own_text": 0.25}, True)],
)
def test_a_model_larger_than_memory_adds_its_own_text_only_if_asked(
    dense, tmp_path, monkeypatch, room, settings, writes
):
    (tmp_path / "text.txt").write_text("abcd" * 16 * 30)
    monkeypatch.setattr(whole, "room_on", lambda _: room)
    written = []
    monkeypatch.setattr(
        "quantdock.quantize.data.mixture.write_windows",
        lambda model, tokenizer, kinds, length, *_: (
            written.append(kinds) or torch.full((len(kinds), length), 5)
        ),
    )
    quantize(dense(), tmp_path / "out", calibration=tmp_path / "text.txt", method="awq", **settings)
    assert bool(written) == writes


def test_a_model_that_reads_no_english_is_judged_on_its_own_text(dense, tmp_path):
    report = quantize(dense(vocab_size=64), tmp_path / "out", method="rtn")
    assert {text: each.tokens for text, each in report.by_text.items()} == {
        "text that the model wrote": 2 * 63
    }


def test_no_held_out_window_is_trained_on(dense, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(300))))
    model, tokenizer = StreamedModel(dense(), torch.device("cpu")), load_tokenizer(dense())
    recipe = Recipe(sequence_length=64, samples=4)
    texts = given_texts([TextSource(tmp_path / "text.txt")], tokenizer, model, recipe, spare=100)
    every = [*texts.windows, *texts.spare, *(each.tokens for each in texts.held_out["text.txt"])]
    assert (len(texts.windows), len(texts.spare)) == (4, 11)
    assert len(torch.stack(every).unique(dim=0)) == 17


@torch.no_grad()
def test_a_model_too_large_for_memory_writes_the_same_text(dense, monkeypatch):
    model, tokenizer = StreamedModel(dense(), torch.device("cpu")), load_tokenizer(dense())
    model.open_files()
    shares, kinds = [], self_calibration.own_kinds(3, tokenizer)

    def written():
        with whole.whole_model(model):
            return self_calibration.write_windows(model, tokenizer, kinds, 120, 0, shares.append)

    roomy = written()
    assert sum(shares) == pytest.approx(3)
    assert roomy.shape == (3, 120) and len(roomy.unique()) > 50

    held = []
    monkeypatch.setattr(whole, "free_bytes", lambda _: 0)
    first, second = model.blocks.values()
    second.mlp.register_forward_hook(lambda *_: held.append(not first.mlp.up_proj.weight.is_meta))
    assert torch.equal(written(), roomy)
    assert held and not any(held)


def test_several_texts_share_the_windows_and_each_is_reported(cli, dense, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "text.txt").write_text("a" * 64 * 30)
    (tmp_path / "text.txt").write_text("b" * 64 * 4)
    (tmp_path / "rows.csv").write_text("id,body\n" + f"1,{'c' * 63}\n" * 30)
    sources = [TextSource(tmp_path / "a" / "text.txt"), TextSource(tmp_path / "text.txt")]
    sources.append(TextSource(tmp_path / "rows.csv", "body"))
    model, tokenizer = StreamedModel(dense(), torch.device("cpu")), load_tokenizer(dense())
    texts = given_texts(sources, tokenizer, model, Recipe(samples=12, sequence_length=64))
    held_out = [window.tokens for windows in texts.held_out.values() for window in windows]
    letters = "".join(chr(window.mode().values) for window in [*texts.windows, *held_out])
    assert letters == "abcabcacacac" + "aabbcc"

    (tmp_path / "recipe.yaml").write_text("sequence_length: 64\nsamples: 3")
    command = ["quantize", dense(), "--recipe", tmp_path / "recipe.yaml", "-o", tmp_path / "out"]
    command += [part for source in sources for part in ("--calibration", source.location)]
    assert "one for each" in cli(*command, "--column", "", "--column", "body")[2]
    assert "twice" in cli(*command[:-2], "--calibration", sources[1].location)[2]
    code, printed, error = cli(*command, "--column", "", "--column", "", "--column", "body")
    assert code == 0, error
    reported = re.findall(r"tokens of (.*) \(perp", printed)
    assert reported[:4] == ["text.txt", "text.txt (2)", "rows.csv", "standard prose"]
