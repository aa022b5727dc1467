"""The same documents read the same in every form, and an unclear file is refused."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pyarrow
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from quantdock import QuantdockError
from quantdock.quantize.data.text import Chat, TextSource
from tests.quantize.tiny import quantize

TEXTS = ["007", "NA", *(f'Row {n}: "café", crème; and\na second line.' for n in range(70))]
ROWS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
PAIRS = [(f"What is {n} + {n}?", f"It is {2 * n}.") for n in range(30)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def columnar(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


def arrow(rows):
    rows = pyarrow.Table.from_pylist(rows)
    with pyarrow.ipc.new_stream(data := io.BytesIO(), rows.schema) as stream:
        stream.write(rows)
    return data.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return data.getvalue()


def saved(folder, name, content):
    if isinstance(content, dict):
        for inner, each in content.items():
            saved(folder / name, inner, each)
    else:
        folder.mkdir(exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def read(path, column=None, characters=10**6):
    return TextSource(path, column).documents(characters)


PLAIN = "".join(text + "\n" for text in TEXTS)
TEXT_FORMS = {
    "a.txt": PLAIN,
    "windows.txt": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "wide.txt": PLAIN.encode("utf-32"),
    "a.txt.xz": lzma.compress(PLAIN.encode()),
    "a.csv": table(ROWS),
    "copy [2].CSV": table(ROWS, delimiter=";").replace("id;text", "Id; Text ").encode("utf-8-sig"),
    "titled.csv": f"My export,\r\n,\r\n\r\n{table(ROWS)},\r\n\r\n",
    "joined.csv": f"\ufeff{table(ROWS[:5])}\ufeff{table(ROWS[5:])}",
    "named-like-a-column.csv": "Messages\nSent:,today\n\n" + table([r | {"to": 1} for r in ROWS]),
    "single.csv": table([{"text": text} for text in TEXTS]),
    "excel.tsv": table(ROWS, delimiter="\t").encode("utf-16"),
    "a.csv.gz": gzip.compress(table(ROWS).encode()),
    "a.csv.zst": zstandard.compress(table(ROWS).encode()),
    "table.zip": zipped("a.csv", table(ROWS)),
    "a.parquet": columnar(ROWS),
    "a.arrow": arrow(ROWS),
    "a.json": json.dumps(ROWS, indent=2),
    "pandas.json": json.dumps([row | {"score": float("nan"), "id": 10**30} for row in ROWS]),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "a.jsonl": jsonl(ROWS),
    "a.jsonl.bz2": bz2.compress(jsonl(ROWS)),
    "a.jsonl.zst": zstandard.compress(jsonl(ROWS)),
    "lines.zip": zipped("a.jsonl", jsonl(ROWS)),
    "folder": {
        "README.md": "About the data",
        "part-2.jsonl": jsonl(ROWS[:9]),
        "part-10.parquet": columnar(ROWS[9:]),
    },
}


def turns(role, content, user="user", assistant="assistant"):
    return [[{role: user, content: q}, {role: assistant, content: a}] for q, a in PAIRS]


CHAT_FORMS = {
    "messages.jsonl": jsonl({"messages": each} for each in turns("role", "content")),
    "text-key.jsonl": jsonl({"messages": each} for each in turns("role", "text")),
    "bare.jsonl": jsonl(turns("role", "content")),
    "sharegpt.json": json.dumps(
        [{"conversations": t} for t in turns("from", "value", "human", "gpt")]
    ),
    "alpaca.json": json.dumps([{"instruction": q, "input": "", "output": a} for q, a in PAIRS]),
    "pairs.csv": table([{"prompt": q, "completion": a} for q, a in PAIRS]),
    "chats.csv": table([{"messages": json.dumps(each)} for each in turns("role", "content")]),
    "chats.parquet": columnar([{"messages": each} for each in turns("role", "content")]),
}


@pytest.mark.parametrize("name", TEXT_FORMS)
def test_every_form_of_a_text(tmp_path, name):
    assert "".join(read(saved(tmp_path, name, TEXT_FORMS[name]))) == PLAIN


@pytest.mark.parametrize("name", CHAT_FORMS)
def test_every_form_of_a_chat(tmp_path, name):
    expected = [Chat(each, "") for each in turns("role", "content")]
    assert read(saved(tmp_path, name, CHAT_FORMS[name])) == expected


@pytest.mark.parametrize(
    ("forms", "names"),
    [
        (TEXT_FORMS, ["a.txt", "titled.csv", "folder"]),
        (CHAT_FORMS, ["messages.jsonl", "alpaca.json", "chats.parquet"]),
    ],
)
def test_the_form_makes_no_difference_to_the_weights(dense, tmp_path, forms, names):
    weights = set()
    for name in names:
        text, output = saved(tmp_path, name, forms[name]), tmp_path / f"{name}-out"
        quantize(dense(num_hidden_layers=1), output, calibration=text, samples=2, tuning_epochs=0)
        weights.add((output / "model.safetensors").read_bytes())
    assert len(weights) == 1


@settings(max_examples=15)
@given(st.lists(st.text('ab ,;"\n\té', min_size=1).filter(str.strip), min_size=1, max_size=5))
def test_any_cell_survives_a_table(tmp_path_factory, texts):
    folder, rows = tmp_path_factory.mktemp("cells"), [{"id": 1, "text": text} for text in texts]
    assert read(saved(folder, "a.csv", table(rows))) == read(saved(folder, "a.jsonl", jsonl(rows)))


def test_a_flag_names_the_column_or_a_pair(tmp_path):
    path = saved(tmp_path, "a.csv", "Title,Body\nHello,There\n")
    assert read(path, "body") == ["There\n"]
    assert [m["content"] for m in read(path, "Title,Body")[0].messages] == ["Hello", "There"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,body\n1,Hello\n", "its columns are id, body: name one with --column"),
        ("a.parquet", columnar([{"id": 1, "body": "a"}]), "its columns are id, body"),
        ("a.csv", "id,text,body\n1,,Hello\n", "no text where .* columns are id, text, body"),
        ("a.jsonl", jsonl([{"text": "a", "content": "b"}]), "--column text or --column content"),
        ("a.csv", "id,text\n1,Hello\n2,Hello, you\n", "row 3 has more cells"),
        ("a.csv", 'id,text\n1,"Hello\n', "row 2 has a quote that does not close"),
        ("a.csv", 'id,text\n1,"Hi\n2,a "b" c\n', "row 2 has a quote that does not close"),
        ("a.csv", "id,type,message\n1,image,a\n2,text,b\n", "columns are id, type, message"),
        ("a.csv", ",type,message\n\n0,text,a\n\n1,text,b\n", "columns are type, message"),
        ("a.csv", 'id,body\n1,"Kinds:\n\nsound, text, film"\n', "columns are id, body"),
        ("a.tsv", "kind\tbody\ncontent\ta\nfile\tb\n", "columns are kind, body"),
        ("a.json", json.dumps(ROWS)[:-1], "ends on line 1 .* cut off"),
        ("a.json", json.dumps(ROWS, indent=1).rpartition("{")[0], "cut off"),
        ("a.json", json.dumps({"data": ROWS})[:-2], "cut off"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', "line 2 is not JSON"),
        ("a.json", " ", "holds no text"),
        ("a.csv", "", "holds no text"),
        ("a.csv", "text,text\na,b\n", "two columns named text"),
        ("a.jsonl", jsonl([{"messages": [{"role": "user", "body": "a"}]}]), "one has role, body"),
        ("a.txt", "One\ncafé\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.txt", b"GIF8\0\0\0\0", "zero bytes"),
        ("a.txt.gz", b"plain", "could not be read"),
        ("a.txt.gz", gzip.compress(PLAIN.encode())[:-12], "could not be read"),
        ("a.txt.zst", zstandard.compress(PLAIN.encode())[:-4], "could not be read"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.xlsx", b"PK", "save it as text"),
        ("folder", {"model.py": ""}, "has no file that ends in"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_an_unclear_file_is_refused(tmp_path, name, content, message):
    with pytest.raises(QuantdockError, match=message):
        read(saved(tmp_path, name, content))


def test_only_the_start_is_read(tmp_path):
    damaged_later = jsonl(ROWS * 1000) + b"\xff{"
    assert "".join(read(saved(tmp_path, "a.jsonl", damaged_later), characters=99)) == PLAIN[:99]


def test_a_column_is_found_though_a_cell_above_says_text(tmp_path):
    path = saved(tmp_path, "a.csv", "id,type,message\n1,text,Hello\n2,message,There\n")
    assert read(path, "message") == ["Hello\n", "There\n"]
    with pytest.raises(QuantdockError, match="no column 'text'"):
        read(path, "text")


@pytest.mark.parametrize(
    "cells",
    [
        ['"Never," she said.', "Then he left."],
        ['"It began', "and went on", 'and "ended" there'],
        ['"It began', "and went on", 'and ended."', "Later"],
        ['"It never ends', "at all"],
    ],
)
def test_a_quote_in_a_tsv_that_a_script_wrote_is_text(tmp_path, cells):
    rows = "".join(f"{number}\t{cell}\n" for number, cell in enumerate(cells))
    assert read(saved(tmp_path, "a.tsv", "id\ttext\n" + rows)) == [f"{cell}\n" for cell in cells]


@given(st.integers(1, len(json.dumps(ROWS[:3], indent=1)) - 1))
def test_a_list_that_was_cut_anywhere_is_refused(tmp_path_factory, length):
    path = saved(tmp_path_factory.mktemp("cut"), "a.json", json.dumps(ROWS[:3], indent=1)[:length])
    with pytest.raises(QuantdockError, match=r"cut off|not JSON"):
        read(path)


def test_a_large_object_that_wraps_the_records_is_read_in_parts(tmp_path):
    whole = json.dumps({"version": 1, "data": ROWS * 600, "count": 1})
    path = saved(tmp_path, "a.json", whole)
    assert "".join(read(path, characters=10**7)) == PLAIN * 600
    assert "".join(read(saved(tmp_path, "b.json", whole[:-99]), characters=99)) == PLAIN[:99]
