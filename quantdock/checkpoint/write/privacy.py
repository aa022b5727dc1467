"""An output is made to be published, so no path of the machine that made it may be in it."""

import json
import re
from pathlib import Path
from typing import Any

from quantdock.checkpoint.store.files import read_json
from quantdock.errors import QuantdockError

# Not left out: a loader that needs the path must fail, and not fall back on a default.
REMOVED = "<local path removed>"

_START = r"file://|~[\w.-]*/|\.\.?[/\\]|[A-Za-z]:[/\\](?!/)|\\\\\w+\\\w|/[\w.@+ -]+/"
_PATH = re.compile(rf"({_START}).*|/\w[\w.-]*", re.DOTALL)
_PATH_IN_TEXT = re.compile(rf"""(?<=[\s="'(,])({_START})[^\s"']*""")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# Loaders set these again from the folder that they are given.
_ORIGIN = re.compile(r"_?name_or_path|model_name_or_path")
_PLACE = re.compile(r".*_(files?|dir|directory|folder|path)")
_MODEL_TEXT = re.compile(
    r"(.*_)?tokens?(_\w+)?|.*(templates?|prompts?|regex|pattern)|id2label|label2id|stop_strings"
    r"|dynamic|config_groups|ignore"
)
_SETTINGS = re.compile(r".*config\w*\.json|special_tokens_map\.json")


def without_paths(value: Any, key: str = "") -> Any:
    """Of anything that JSON holds. Tokens, templates and labels may look like paths, and stay."""
    is_place = _PLACE.fullmatch(key)
    if _MODEL_TEXT.fullmatch(key) and not is_place:
        return value
    if key in ("auto_map", "custom_pipelines"):  # FOLDER--module.Class; the module is copied
        return _local_classes(value)
    if isinstance(value, dict):
        return {
            without_paths(name): without_paths(each, str(name))
            for name, each in value.items()
            if not _ORIGIN.fullmatch(str(name))
        }
    if isinstance(value, list | tuple):
        return [without_paths(each, key) for each in value]
    if not isinstance(value, str):
        return value
    may_be_on_hub = key.endswith("_path") and _HUB_NAME.fullmatch(value)
    if _PATH.fullmatch(value) or (is_place and re.search(r"[/\\]", value) and not may_be_on_hub):
        return REMOVED
    return _PATH_IN_TEXT.sub(REMOVED, value)


def _local_classes(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _local_classes(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_local_classes(each) for each in value]
    return value.rpartition("--")[2] if isinstance(value, str) and _PATH.match(value) else value


def publishable_bytes(path: Path) -> bytes | None:
    """What to write in place of a file that holds a path; None for one that can be copied."""
    if _SETTINGS.fullmatch(path.name):
        return _publishable_settings(path)
    if re.search(r"\.(model(\.v\w+)?|spm)$", path.name):
        return _publishable_sentencepiece(path)
    return None


def _publishable_settings(path: Path) -> bytes | None:
    try:
        stated = read_json(path)
    except QuantdockError as error:
        raise QuantdockError(f"{error}; it belongs to the model, so repair or remove it") from error
    kept = without_paths(stated)
    # A tokenizer's own files are then found in its folder.
    kept = {k: v for k, v in kept.items() if not (k.endswith("_file") and v == REMOVED)}
    return None if kept == stated else (json.dumps(kept, indent=2) + "\n").encode()


def _publishable_sentencepiece(path: Path) -> bytes | None:
    """Its trainer records where its text and its output were."""
    from google.protobuf.message import DecodeError
    from transformers.convert_slow_tokenizer import import_protobuf

    model = import_protobuf().ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError:  # tiktoken's files have the same name
        return None
    places = [(model.trainer_spec, "input"), (model.trainer_spec, "model_prefix")]
    for rules in model.normalizer_spec, model.denormalizer_spec:
        places.append((rules, "normalization_rule_tsv"))
    found = [place for place in places if re.search(r"[/\\]", str(getattr(*place)))]
    for part, field in found:
        part.ClearField(field)
    return model.SerializeToString() if found else None
