"""GGUF files, seen as the folder that they were converted from."""

import os
import re
from pathlib import Path

MAGIC = b"GGUF"
LABEL = "gguf_blocks"  # the quant_method of such a folder; "gguf" is vllm-gguf-plugin's
LINK = "weights.gguf"  # in the folder, to the file or its first part
EMBEDDING = "token_embd.weight"
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*):([\w./-]+)", re.ASCII)


def is_gguf(source: str | Path) -> bool:
    """A file, with any name, or ``ORG/REPO:QUANT``."""
    path = os.path.expanduser(source)
    if not os.path.exists(path):
        return path.lower().endswith(".gguf") or bool(HUB_NAME.fullmatch(path))
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return path.lower().endswith(".gguf") or file.read(len(MAGIC)) == MAGIC


def hint(folder: Path) -> str:
    """For an error about a folder that holds no model of its own."""
    found = sorted(path for path in folder.glob("*.gguf") if "mmproj" not in path.name)
    return f"; for GGUF, give the file itself, such as {found[0]}" if found else ""
