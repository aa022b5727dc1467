import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from quantdock.checkpoint.write.model_files import is_licence, locate_whole, needed_files
from tests.golden_layers import GOLDEN, LAYER, golden_folder
from tests.models import save_dense, tiny_model

PRIVATE = [
    "train.jsonl",
    "notes.txt",
    "train.py",
    "trainer_state.json",
    "license_plates.txt",
    "dict.txt",
    ".env",
    "checkpoint-500/config.json",
]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def names_in(folder):
    names = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    return names - {".quantdock-files.json"}


def test_neither_command_publishes_a_training_folder(cli, tmp_path):
    source = save_dense(tiny_model(), tmp_path / "run")
    wanted = names_in(source) | {"LICENSE", "README.md", "quantize_config.json"}
    write(source, {"LICENSE": "MIT", "recipe.yaml": "held_out: 0"})
    quantize = ["quantize", source, "--method", "rtn", "--recipe", source / "recipe.yaml"]
    for command, origin, output in [
        (quantize, source, tmp_path / "packed"),
        (["convert", tmp_path / "packed", "--to", "gptq_v2"], tmp_path / "packed", tmp_path / "v2"),
    ]:
        write(origin, dict.fromkeys(PRIVATE, "secret"))
        code, printed, error = cli(*command, "--output", output)
        assert code == 0, error
        assert names_in(output) | {"README.md"} == wanted
        (line,) = [line for line in printed.splitlines() if line.startswith("Left out")]
        assert all(name.split("/")[0] in line for name in PRIVATE if name != ".env")
        assert "safetensors" not in line


def test_code_and_subfolders_come_along_when_something_names_them(cli, tmp_path):
    source = Path(shutil.copytree(GOLDEN / "checkpoints" / "llama_w4_v1", tmp_path / "source"))
    (source / "expected.safetensors").unlink()
    config = json.loads((source / "config.json").read_text())
    config |= {"auto_map": {"AutoModel": "me/repo--modeling.Model"}, "train_file": "train.jsonl"}
    stages = ["", "1_Pooling", "2_Dense", "../outside"]
    needed = {
        "config.json": config,
        "modeling.py": "from .layers import Norm\nfrom . import rope\nimport train",
        "layers.py": "from .modeling import Model",
        "rope.py": "",
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["words.Words", None]}},
        "words.py": "VOCAB_FILES_NAMES = {'vocab_file': 'words.bpe'}\nDATA = 'train.jsonl'",
        "words.bpe": "",
        "modules.json": [{"path": path, "type": "stages.Stage"} for path in stages],
        "stages.py": "",
        "sentence_bert_config.json": {},
        "1_Pooling/config.json": {},
        "2_Dense/config.json": {},
        "2_Dense/model.safetensors": "",
        "processor_config.json": {},
        "decoder_tokenizer/vocab.txt": "",
        "additional_chat_templates/tools.jinja": "",
    }
    write(source, needed | dict.fromkeys([*PRIVATE, "1_Pooling/eval.csv"], "secret"))
    write(tmp_path, {"outside/config.json": "secret"})
    assert cli("convert", source, "--to", "dense", "--output", tmp_path / "out")[0] == 0
    rest = {"generation_config.json", "model.safetensors"}
    assert names_in(tmp_path / "out") - {"README.md"} == needed.keys() | rest


def test_every_file_that_a_transformers_tokenizer_reads_is_taken(tmp_path):
    checked = 0
    for module in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"):
        code = module.read_text()
        table = re.search(r"^VOCAB_FILES_NAMES = \{(.*?)\}", code, re.S | re.M)
        kind = re.search(r"^class (\w+Tokenizer)\(", code, re.M)
        if table and kind:
            files = dict.fromkeys(re.findall(r': "([^"]+)"', table[1]), "")
            files["tokenizer_config.json"] = {"tokenizer_class": kind[1]}
            folder = write(tmp_path / module.stem, files)
            assert set(map(str, needed_files(folder))) == files.keys(), module.name
            checked += 1
    assert checked > 50


def test_licences_are_told_from_data():
    yes = ["LICENSE", "licence.txt", "LICENSE-MODEL.md", "MODEL_LICENSE", "USE_POLICY.md", "Notice"]
    no = ["license_plates.txt", "licenses.csv", "LICENSES.CSV", "notice-to-staff.md", "license.py"]
    assert all(map(is_licence, yes)) and not any(map(is_licence, no))


@pytest.mark.slow
def test_a_hub_model_comes_with_its_subfolders():
    folder = locate_whole("sentence-transformers/all-MiniLM-L6-v2", weights=False)
    assert Path("1_Pooling/config.json") in needed_files(folder) and (folder / "README.md").exists()


@pytest.mark.parametrize("target", ["dense", "gptq_v2"])
@pytest.mark.parametrize(
    "extra",
    [
        {f"{LAYER}.pre_quant_scale": torch.ones(64)},
        {f"{LAYER}.lora_A.weight": torch.ones(2, 64)},
        {"other.weight": torch.ones(8, 8, dtype=torch.int8), "other.SCB": torch.ones(8)},
        {"other.weight": torch.ones(8, 8).to(torch.float8_e4m3fn), "other.gain": torch.ones(1)},
    ],
)
def test_convert_names_a_tensor_that_it_cannot_account_for(cli, tmp_path, target, extra):
    weights = golden_folder(tmp_path / "source", "gptq_v1_cuda_w4") / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(weights).items()} | extra, weights)
    code, _, error = cli("convert", weights.parent, "--to", target, "--output", tmp_path / "out")
    assert code == 1 and any(name in error for name in extra)
    assert not (tmp_path / "out").exists()
