import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantdock
import rotorquant_weights
from tests.checkpoint.test_convert import contents
from tests.checkpoint.test_model_files import write
from tests.golden_layers import GOLDEN
from tests.modeling.folders import error
from tests.models import dequantized_model, save_dense, tiny_model

PRIVATE = {
    "_name_or_path": "heron/run-3",
    "train_file": "data/heron/train.jsonl",
    "command": "train.py --data=/home/heron/chats --lr 1",
    "notes": {"tower": "C:\\Users\\heron\\clip", "seen": ["~heron/a", "../heron"]},
    "auto_map": {"AutoModel": "/home/heron/run--modeling.Model"},
}
HARMLESS = {
    "encoder_path": "openai/clip",
    "url": "https://example.com/a/b",
    "stop_strings": ["/no/think"],
    "ratio": "1/2",
}


def edit(path, changes):
    write(path.parent, {path.name: json.loads(path.read_text()) | changes})


def leaks(folder):
    return [name for name, data in contents(folder).items() if b"heron" in data.lower()]


def with_private_files(folder):
    for name in "config.json", "generation_config.json", "tokenizer_config.json":
        edit(folder / name, PRIVATE | HARMLESS)
    edit(folder / "tokenizer_config.json", {"tokenizer_file": "/home/heron/tokenizer.json"})
    header = (
        "license_link: /home/heron/L\nbase_model: /home/heron/b\nbase_model_relation: quantized"
    )
    return write(folder, {"README.md": f"---\nlicense: mit\n{header}\n---\n"})


@pytest.mark.parametrize("command", ["quantize --method rotorquant", "convert --to gptq_v2"])
def test_no_output_holds_a_path_or_a_name(cli, tmp_path, command):
    source, output, flags = tmp_path / "heron", tmp_path / "out", command.split()
    if flags[0] == "convert":
        shutil.copytree(GOLDEN / "f957712" / "gptq", source)
        stated = json.loads((source / "quantize_config.json").read_text())
        stated["meta"] |= {"offload_to_disk_path": "/home/heron/o", "calibration": "/home/heron/t"}
        edit(source / "quantize_config.json", stated)
        edit(source / "config.json", {"quantization_config": stated})
    else:
        save_dense(tiny_model(num_hidden_layers=1), source)
        write(tmp_path, {"text.txt": "Some words. " * 50, "recipe.yaml": "held_out: 0\nsamples: 1"})
        flags += ["--calibration", tmp_path / "text.txt", "--recipe", tmp_path / "recipe.yaml"]
    code, _, message = cli(*flags, with_private_files(source), "-o", output)
    assert code == 0, message
    assert not leaks(output) and "pip install" not in (output / "README.md").read_text()
    for name in "config.json", "tokenizer_config.json":
        written = json.loads((output / name).read_text())
        assert HARMLESS.items() <= written.items()
        assert written["auto_map"] == {"AutoModel": "modeling.Model"}
    assert AutoTokenizer.from_pretrained(output).decode([72, 105]) == "Hi"


def test_a_sentencepiece_model_forgets_where_it_was_trained(cli, tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    source = shutil.copytree(GOLDEN / "f957712" / "gptq", tmp_path / "heron")
    write(source, {"text": "one two three\nfour five six\n"})
    options = {"input": source / "text", "model_prefix": source / "tokenizer", "vocab_size": 19}
    sentencepiece.SentencePieceTrainer.train(**options, minloglevel=2)
    assert "tokenizer.model" in leaks(source)
    assert cli("convert", source, "--to", "dense", "-o", tmp_path / "out")[0] == 0
    before, after = (
        sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode("six or two")
        for folder in (source, tmp_path / "out")
    )
    assert not leaks(tmp_path / "out") and before == after


def test_an_old_package_is_saved_without_its_path_and_its_script_runs_anywhere(tmp_path):
    old = shutil.copytree(GOLDEN / "f957712" / "rotorquant", tmp_path / "heron")
    stated = json.loads((old / "config.json").read_text())["quantization_config"]
    edit(old / "config.json", {"quantization_config": stated | {"model_id": "/home/heron/run"}})
    quantdock.load_model(old).save_pretrained(tmp_path / "saved")
    assert not leaks(tmp_path / "saved")
    for folder in old, tmp_path / "saved":
        package = rotorquant_weights.load_quantized_package(folder)
        model = AutoModelForCausalLM.from_pretrained(package["model_id"]).float()
        model.load_state_dict(rotorquant_weights.dequantize_to_state_dict(package, torch.float32))
        assert error(model, dequantized_model(old)) < 1e-4
