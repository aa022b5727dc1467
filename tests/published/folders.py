"""Folders from the real writers: the small ones here, or a larger set."""

import json
import os
import shutil
from pathlib import Path

from tests.models import save_tokenizer

ROOT = Path(os.environ.get("PUBLISHED_FOLDERS") or Path(__file__).parent / "files")
FOLDERS = {path.parent.name: path.parent for path in sorted(ROOT.glob("*/decoded.json"))}


def with_tokenizer(folder, output):
    shutil.copytree(folder, output)
    if not any(output.glob("tokenizer*")):
        save_tokenizer(output, json.loads((output / "config.json").read_text())["vocab_size"])
    return output
