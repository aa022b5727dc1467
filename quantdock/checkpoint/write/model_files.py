"""The files beside the weights that belong to a model: what loading needs, and the licence.

A training folder also holds data, scripts and logs, and the output is made to be published. So a
file is taken only if a loader asks for it by name, or if another file that is taken names it.
"""

import ast
import glob
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from quantdock.checkpoint.store.files import locate, read_json, read_text
from quantdock.checkpoint.store.gguf import LINK, is_gguf
from quantdock.errors import QuantdockError, first_line

CARD = "README.md"
_WEIGHTS = re.compile(
    r"(model|pytorch_model|consolidated)(-\d+-of-\d+)?\.(safetensors|bin|pt)(\.index\.json)?"
)

_LOADED = re.compile(
    r"""(generation|tokenizer|processor|(\w+_)?preprocessor|audio_tokenizer|router)_config\.json
    | config(_sentence_transformers)?\.json | sentence_\w+_config\.json | modules\.json
    | chat_template\.(jinja|json)
    | (tokenizer|tekken|special_tokens_map|added_tokens|(entity_|target_)?vocab)\.json
    | vocab\.txt | merges\.txt | .+\.tiktoken | tokenizer(\.mm)?\.model(\.v\w+)?
    | (spiece|spm|spm_char|sentencepiece|sentencepiece\.bpe|tiktoken)\.model""",
    re.VERBOSE,
)
# A few tokenizers read these. Beside any other, the same names are likely the user's own.
_OF_SOME_TOKENIZERS = {
    "bartpho": ["dict.txt"],
    "bertweet": ["bpe.codes"],
    "fsmt": ["vocab-src.json", "vocab-tgt.json"],
    "gptneoxjapanese": ["emoji.json"],
    "marian": ["source.spm", "target.spm"],
    "myt5": ["byte_maps.json"],
    "phobert": ["bpe.codes"],
    "prophetnet": ["prophetnet.tokenizer"],
    "rocbert": ["word_shape.json", "word_pronunciation.json"],
    "whisper": ["normalizer.json"],
}
# Only capitals may be decorated: LICENSE-MODEL is a licence, and license_plates.txt is not.
_LICENCE = re.compile(
    r"((?i:licen[sc]e|notice|copying)"
    r"|([A-Z0-9]+[-_])*(LICEN[SC]ES?|NOTICES?|COPYING|USE_POLICY)([-_.][A-Z0-9]+)*)"
    r"(?i:\.(md|txt|rst|pdf))?"
)
_NOT_TEXT_FOR_PEOPLE = re.compile(r".*\.(csv|tsv|jsonl?|parquet|py)", re.IGNORECASE)
_MOST_NAMED = 8


def is_licence(name: str) -> bool:
    return bool(_LICENCE.fullmatch(name)) and not _NOT_TEXT_FOR_PEOPLE.fullmatch(name)


def needed_files(folder: Path) -> set[Path]:
    """Relative to ``folder``. Only a subfolder's weights are among them."""
    return {path.relative_to(folder) for path in _needed(folder, with_weights=False)}


def left_out(folder: Path, weights: Iterable[Path]) -> list[str]:
    """The visible names in ``folder`` that are no part of the model with these weight files."""
    taken = {path.parts[0] for path in needed_files(folder)} | {path.name for path in weights}
    return [
        path.name + "/" * path.is_dir()
        for path in sorted(folder.iterdir())
        if path.name not in {*taken, LINK}
        and not re.fullmatch(rf"\..*|{CARD}|quant\w*_config\.json|.*\.index\.json", path.name)
    ]


def some_of(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def locate_whole(source: str | Path, revision: str | None = None, *, weights: bool = True) -> Path:
    """As ``locate``, but a hub model comes with its card, licences and subfolders."""
    folder = locate(source, revision, weights=weights)
    if Path(source).expanduser().is_dir() or is_gguf(source):
        return folder

    from quantdock.checkpoint.store.downloads import snapshot  # slow to import

    patterns = [CARD, "*[Ll][Ii][Cc][Ee][Nn][SsCc][Ee]*", "[Nn][Oo][Tt][Ii][Cc][Ee]*", "COPYING*"]
    patterns += ["*USE_POLICY*", "tokenizer*.model*", "*.spm", "bpe.codes", "*.tokenizer"]
    patterns += ["additional_chat_templates/*", "custom_generate/*", "*_tokenizer/*"]
    patterns += [f"{glob.escape(path)}/*" for path, _ in _sentence_modules(folder) if path]
    snapshot(str(source), revision, patterns)
    return folder


def _needed(folder: Path, with_weights: bool) -> set[Path]:
    found = {
        path
        for path in folder.iterdir()
        if _LOADED.fullmatch(path.name)
        or is_licence(path.name)
        or (with_weights and _WEIGHTS.fullmatch(path.name))
    }
    configs = {
        path.name: _settings(path) for path in found if re.match(r".*config\.json", path.name)
    }
    modules = _sentence_modules(folder)
    classes = [kind for _, kind in modules]
    classes += [name for config in configs.values() for name in _custom_classes(config)]
    code = [_inside(folder, _module_file(name)) for name in classes]
    found |= _code_and_its_files([*code, folder / "custom_generate" / "generate.py"])
    found |= {_inside(folder, name) for name in _tokenizer_files(configs)}
    found |= {folder / "custom_generate" / "requirements.txt"}
    found |= set(folder.glob("additional_chat_templates/*.jinja"))

    routes = _strings(list(configs.get("router_config.json", {}).get("types") or ()))
    subfolders = {_inside(folder, name) for name in [*(path for path, _ in modules), *routes]}
    if any("processor" in name for name in configs):  # it keeps further tokenizers in subfolders
        subfolders |= set(folder.glob("*_tokenizer"))
    for subfolder in subfolders:
        if subfolder.is_dir() and subfolder.resolve() != folder.resolve():
            found |= _needed(subfolder, with_weights=True)
    return {path for path in found if path.is_file()}


def _settings(path: Path) -> dict[str, Any]:
    """A damaged config names nothing. Whoever loads it says what is wrong with it."""
    with suppress(QuantdockError):
        return read_json(path)
    return {}


def _inside(folder: Path, name: str) -> Path:
    """The folder itself, which is never taken whole, for a name that leads out of it."""
    path = PurePosixPath(name)
    outside = path.is_absolute() or ".." in path.parts or not name.isprintable() or len(name) > 255
    return folder if outside else folder / path


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def _sentence_modules(folder: Path) -> list[tuple[str, str]]:
    """The folder and class of each stage of a Sentence Transformers model."""
    path = folder / "modules.json"
    if not path.is_file():
        return []
    try:
        return [(str(each["path"]), str(each["type"])) for each in json.loads(read_text(path))]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise QuantdockError(
            f"{path} is not a list of modules, each with a path and a type: {first_line(error)}"
        ) from error


def _custom_classes(config: dict[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        if key in ("auto_map", "custom_pipelines"):
            yield from _strings(value)
        elif isinstance(value, dict):
            yield from _custom_classes(value)


def _module_file(class_name: str) -> str:
    """``repository--module.Class`` lives elsewhere, but a local copy is still the model's code."""
    return class_name.rpartition("--")[2].rpartition(".")[0].replace(".", "/") + ".py"


def _tokenizer_files(configs: dict[str, dict[str, Any]]) -> Iterator[str]:
    tokenizer = configs.get("tokenizer_config.json", {})
    for key, value in tokenizer.items():
        if re.fullmatch(r"\w*(vocab|merges|tokenizer|spm)_files?", key):
            yield from _strings(value)
    kind = tokenizer.get("tokenizer_class") or configs.get("config.json", {}).get("model_type")
    for family, names in _OF_SOME_TOKENIZERS.items():
        if str(kind).lower().replace("_", "").startswith(family):
            yield from names


def _code_and_its_files(modules: list[Path]) -> set[Path]:
    """With all that they import from beside them, and the vocabularies that they declare."""
    found: set[Path] = set()
    while modules:
        if (module := modules.pop()) in found or not module.is_file():
            continue
        found.add(module)
        try:
            nodes = list(ast.walk(ast.parse(module.read_bytes())))
        except (SyntaxError, ValueError, RecursionError):
            continue
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.level == 1:
                names = [node.module] if node.module else [each.name for each in node.names]
                for name in names:
                    stem = module.parent / name.replace(".", "/")
                    modules += [stem.with_suffix(".py"), stem / "__init__.py"]
            elif isinstance(node, ast.Dict):
                found |= {_inside(module.parent, name) for name in _declared_files(node)}
    return found


def _declared_files(table: ast.Dict) -> Iterator[str]:
    for key, value in zip(table.keys, table.values, strict=True):
        if (
            isinstance(key, ast.Constant)
            and isinstance(value, ast.Constant)
            and re.fullmatch(r"\w*(vocab|merges|tokenizer|spm)\w*", str(key.value))
        ):
            yield str(value.value)
