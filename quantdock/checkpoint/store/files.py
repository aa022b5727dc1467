"""Finding a model's folder, and reading its text files as people really save them."""

import json
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quantdock.checkpoint.store import params
from quantdock.checkpoint.store.gguf import is_gguf
from quantdock.errors import QuantdockError, refuse_lfs_pointer

MAX_JSON_BYTES = 64 << 20  # the shard index of the largest MoE models is about 30 MiB
MAX_JSON_DEPTH = 32

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "LICENSE*"]


def locate(
    source: str | Path,
    revision: str | None = None,
    *,
    weights: bool = True,
    subfolder: str = "",
    small_files: Sequence[str] = _SMALL_FILES,
    **hub: Any,
) -> Path:
    """A local folder as it is, a hub model's snapshot, or the folder that a GGUF file stands for.

    ``hub`` is ``cache_dir`` and its kin.
    """
    if is_gguf(source):
        from quantdock.checkpoint.store.gguf.folder import folder_of  # slow to import

        return folder_of(source, revision, **hub)
    path = Path(os.path.expanduser(source), subfolder)
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise QuantdockError(f"{source} is a file: give the folder that holds the model")
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise QuantdockError(f"{path}: no such folder")

    from quantdock.checkpoint.store import downloads  # slow to import

    def download(patterns: list[str]) -> Path:
        wanted = [posixpath.join(subfolder, pattern) for pattern in patterns]
        options = hub | {"ignore_patterns": [posixpath.join(subfolder, "*/*")]}
        return Path(downloads.snapshot(source, revision, wanted, **options), subfolder)

    folder = download([*small_files, *["*.safetensors"] * weights])
    if weights and not any(folder.glob("*.safetensors")):
        download(["*.bin", "*.pt"])
    return folder


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32 text, with any line endings."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise QuantdockError(f"{path}: {error.strerror}") from error
    refuse_lfs_pointer(path, data)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise QuantdockError(
            f"{path} is not UTF-8 or UTF-16 text (byte {error.start}): save it as UTF-8"
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, within the limits on size and nesting."""
    if os.path.isfile(path) and os.path.getsize(path) > MAX_JSON_BYTES:
        raise QuantdockError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
    too_deep = QuantdockError(f"{path} is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    text = read_text(path)

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries = dict(pairs)
        for key, entry in pairs if len(entries) < len(pairs) else ():
            if entries[key] is not entry and entries[key] != entry:
                raise QuantdockError(f"{path} states {key} twice, with different values")
        return entries

    try:
        value = json.loads(text, object_pairs_hook=without_conflicts)
    except QuantdockError:
        raise
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise QuantdockError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise QuantdockError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for each in children for child in each if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return value


def read_config(folder: Path) -> dict[str, Any]:
    """In Transformers' words; empty for a folder that holds only some layers."""
    if not (path := config_file(folder)).exists():
        return {}
    if path.name != params.FILE:
        return read_json(path)
    stated = read_json(path)
    try:
        return params.as_config(stated)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise QuantdockError(f"{path} has a missing or invalid setting: {error}") from error


def config_file(folder: Path) -> Path:
    usual, mistrals = folder / "config.json", folder / params.FILE
    return mistrals if mistrals.exists() and not usual.exists() else usual
