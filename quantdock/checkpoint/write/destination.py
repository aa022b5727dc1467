"""The output folder: a new model goes in whole or not at all, and only the old model goes out."""

from __future__ import annotations

import filecmp
import glob
import hashlib
import itertools
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from quantdock.checkpoint.write.companions import CARD, WEIGHTS, companions, is_licence, some_of
from quantdock.errors import CheckpointWarning, QuantdockError

_SIDE_CONFIG = re.compile(r"quant(ize|ization)?_config\.json")
_SEAL = "<!-- quantdock {}: once this card is edited, --overwrite leaves it alone. -->\n"


def sealed(card: str) -> str:
    """With a checksum, by which a later run tells whether anyone has edited it."""
    return card + _SEAL.format(hashlib.sha256(card.encode()).hexdigest()[:12])


def _is_unedited(card: Path) -> bool:
    text = card.read_text(encoding="utf-8", errors="replace")
    return text == sealed(text.rpartition(_SEAL.partition("{")[0])[0])


class Destination:
    """The model is written to ``new``, in a hidden folder beside the output, and then moved.

    Replacing a model takes several moves. They are written down first, so that they can be undone
    after an error, or by the next run after a kill.
    """

    def __init__(self, output: str | Path, overwrite: bool = False, source: Path | None = None):
        self.output = Path(output).expanduser().resolve()
        self._overwrite, self._source = overwrite, source
        self._hidden = f".{self.output.name[:100]}"
        self._work = self.output.parent / f"{self._hidden}.partial"
        self.new, self._old = self._work / "new", self._work / "old"
        self._moves = self._work / "moves.json"
        self._lock = FileLock(self._work / "lock")

    def check(self) -> None:
        """Clear what a killed run left, and refuse an output that must not be written."""
        if self._work.exists():
            self.open()
            self.close()
        self._clear_earlier_releases()
        self._refuse()

    def open(self) -> None:
        self._work.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise QuantdockError(
                f"another run is writing {self.output}: choose another folder"
            ) from None
        self._undo_unfinished_moves()
        for folder in self.new, self._old:
            shutil.rmtree(folder, ignore_errors=True)
        self.new.mkdir()

    def close(self) -> None:
        try:
            self._undo_unfinished_moves()  # if this fails, the old model's files must stay
            shutil.rmtree(self._work, ignore_errors=True)
        finally:
            self._lock.release()

    def publish(self, old_weights: Iterable[Path] = ()) -> None:
        """``old_weights`` are the replaced model's weight files, where their names are unusual."""
        self._refuse()
        for name in _files_in(self.new):  # or a crash could leave the new names on empty files
            _sync(self.new / name)
        if not self.output.exists():
            self.new.rename(self.output)
            return
        self._spare_what_people_wrote()
        # config.json leaves first and arrives last, so that a mixture never loads.
        incoming = sorted(_files_in(self.new), key=lambda name: name == "config.json")
        outgoing = self._old_model(old_weights) | {
            name for name in incoming if os.path.lexists(self.output / name)
        }
        if folders := [name for name in outgoing if (self.output / name).is_dir()]:
            raise QuantdockError(f"{self.output / folders[0]} is a folder: move it elsewhere")
        listed = self._moves.with_suffix(".new")
        listed.write_text(json.dumps(incoming), encoding="utf-8")
        _sync(listed)
        listed.replace(self._moves)
        for name in sorted(outgoing, key=lambda name: name != "config.json"):
            _move(name, self.output, self._old)
        for name in incoming:
            _move(name, self.new, self.output)
        self._moves.unlink()
        self._warn_of_stray_weights(incoming)

    def _refuse(self) -> None:
        output = self.output
        if self._source is not None and Path(self._source).resolve().is_relative_to(output):
            raise QuantdockError(f"{output} holds the source model: choose another output folder")
        existing = next(path for path in (output, *output.parents) if path.exists())
        if not existing.is_dir():
            raise QuantdockError(f"{existing} is a file: choose another output folder")
        # A fresh clone of an empty repository holds nothing that would be replaced.
        if existing != output or all(
            path.name in (".git", ".gitattributes", ".gitignore", CARD) or is_licence(path.name)
            for path in output.iterdir()
        ):
            return
        if not self._overwrite:
            raise QuantdockError(
                f"{output} already exists: choose another folder, or pass --overwrite"
            )
        if not (output / "config.json").exists():
            raise QuantdockError(
                f"{output} has no config.json, so it is no model: refusing to replace it"
            )

    def _old_model(self, weights: Iterable[Path]) -> set[str]:
        """A stale shard, template or config would be loaded along with the new model."""
        names = {path.name for path in self.output.iterdir()}
        names = {n for n in names if WEIGHTS.fullmatch(n) or _SIDE_CONFIG.fullmatch(n)}
        names |= {str(path.relative_to(self.output)) for path in weights}
        return names | {str(p) for p in companions(self.output) if not is_licence(p.name)}

    def _spare_what_people_wrote(self) -> None:
        """An edited card or a different licence stays, and ours is written beside it."""
        for ours in list(self.new.iterdir()):
            if ours.name != CARD and not is_licence(ours.name):
                continue
            others = (f"{ours.stem}.quantdock{n or ''}{ours.suffix}" for n in itertools.count())
            name = next(n for n in itertools.chain([ours.name], others) if self._is_free(n, ours))
            if name != ours.name:
                ours.rename(self.new / name)
                _warn(f"kept your {self.output / ours.name}; this model's own is in {name}")

    def _is_free(self, name: str, ours: Path) -> bool:
        theirs = self.output / name
        if not theirs.is_file():
            return not os.path.lexists(theirs)
        return filecmp.cmp(ours, theirs, shallow=False) or _is_unedited(theirs)

    def _warn_of_stray_weights(self, written: list[str]) -> None:
        if stray := sorted({path.name for path in self.output.glob("*.safetensors")} - {*written}):
            _warn(
                f"kept {some_of(stray)} in {self.output}; "
                "other programs read every .safetensors file there as part of the model"
            )

    def _undo_unfinished_moves(self) -> None:
        if not self._moves.exists():
            return
        incoming = json.loads(self._moves.read_text(encoding="utf-8"))
        for name in reversed(incoming):
            if not (self.new / name).exists() and (self.output / name).exists():
                _move(name, self.output, self.new)
        for name in sorted(_files_in(self._old), key=lambda name: name == "config.json"):
            _move(name, self._old, self.output)
        self._moves.unlink()

    def _clear_earlier_releases(self) -> None:
        """Version 0.1 put eight random digits into its hidden folders' names."""
        stem = f"{glob.escape(self._hidden)}.{'[0-9a-f]' * 8}"
        for folder in self.output.parent.glob(f"{stem}.replaced"):
            if not self.output.exists():
                folder.rename(self.output)
        for folder in self.output.parent.glob(f"{stem}.partial"):
            shutil.rmtree(folder, ignore_errors=True)


def _warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=3)


def _files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def _move(name: str, origin: Path, target: Path) -> None:
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.move(origin / name, target / name)  # the output may be a mount of its own
    with suppress(OSError):
        for emptied in Path(name).parents[:-1]:
            (origin / emptied).rmdir()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
