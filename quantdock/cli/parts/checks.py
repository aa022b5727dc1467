"""Mistakes that show without torch and without the weights, so that they are found at once."""

import os
import re
from pathlib import Path

from quantdock.checkpoint.store import gguf
from quantdock.checkpoint.store.files import locate, read_config, read_json
from quantdock.checkpoint.write.destination import Destination
from quantdock.errors import QuantdockError


def find_model(source: str, revision: str | None = None, *, needs_config: bool = True) -> Path:
    """Its folder, which for a hub model holds only the small files so far."""
    folder = locate(source, revision, weights=False)
    if not read_config(folder) and needs_config:
        if (folder / "adapter_config.json").exists():
            raise QuantdockError(f"{source} holds only an adapter: merge it into its base model")
        inside = sorted(path.parent for path in folder.glob("*/config.json"))
        such = f", such as {inside[-1]}" if inside else gguf.hint(folder)
        raise QuantdockError(f"{source} has no config.json: give a model's folder{such}")
    return folder


def has_weights(source: str, revision: str | None) -> bool:
    """All of them, on this machine."""
    if gguf.is_gguf(source := os.path.expanduser(source)):
        try:
            return os.path.exists(source) or bool(locate(source, revision, local_files_only=True))
        except QuantdockError:
            return False
    folder = locate(source, revision, weights=False)
    for index in [] if os.path.isdir(source) else sorted(folder.glob("*.index.json")):
        if isinstance(files := read_json(index).get("weight_map"), dict):
            return all((folder / str(file)).exists() for file in set(files.values()))
    return any(path.suffix in (".safetensors", ".bin", ".pt") for path in folder.iterdir())


def check_output(output: Path, overwrite: bool, source: Path, repo_id: str | None) -> None:
    if repo_id is not None and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo_id, re.ASCII):
        raise QuantdockError(f"--repo-id is {repo_id!r}: give a hub name, such as OWNER/MODEL")
    Destination(output, overwrite, source).check()
