"""The checksums by which a later run knows which files we wrote, and that nobody changed them."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from quantdock.checkpoint.store.files import read_json
from quantdock.errors import QuantdockError

RECORD = ".quantdock-files.json"
_KEY = "written_by_quantdock_sha256"


def write_record(folder: Path, names: Iterable[str]) -> None:
    digests = {name: _digest(folder / name) for name in names}
    (folder / RECORD).write_text(json.dumps({_KEY: digests}, indent=2) + "\n", encoding="utf-8")


def unchanged_files(folder: Path, record: Path) -> set[str]:
    """Those in ``folder`` that are still as ``record`` lists them, the record included."""
    digests = None
    with suppress(QuantdockError):
        digests = read_json(record).get(_KEY) if record.is_file() else None
    if not isinstance(digests, dict):
        return set()
    found = set()
    for name, digest in (digests | {RECORD: _digest(record)}).items():
        path = folder / name
        with suppress(OSError, ValueError):
            # We write no links, and a record that came with a download may name anything.
            is_inside = path.resolve() == path and str(path.relative_to(folder)) == name
            if is_inside and path.is_file() and _digest(path) == digest:
                found.add(name)
    return found


def _digest(path: Path) -> str:
    state = path.stat()
    return _remembered_digest(path, state.st_ino, state.st_size, state.st_ctime_ns)


@lru_cache(4096)
def _remembered_digest(path: Path, *state: int) -> str:
    """A run asks before its work and again after it, and weights are large."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
