"""Folders from the real llm-compressor and AutoRound: the small ones here, or a larger set."""

import os
from pathlib import Path

ROOT = Path(os.environ.get("PUBLISHED_FOLDERS") or Path(__file__).parent / "files")
FOLDERS = {path.parent.name: path.parent for path in sorted(ROOT.glob("*/decoded.json"))}
