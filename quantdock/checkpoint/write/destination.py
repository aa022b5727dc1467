"""The output folder: a new model goes in whole or not at all, and only what we wrote goes out."""

import filecmp
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

from filelock import FileLock, Timeout

from quantdock.checkpoint.store.files import read_json
from quantdock.checkpoint.write.model_files import CARD, is_licence, needed_files, some_of
from quantdock.checkpoint.write.record import RECORD, unchanged_files, write_record
from quantdock.errors import QuantdockError, warn

# Besides needed_files. Engines read every .safetensors file, and pickles only where there is none.
_READ_WITH_ANY_MODEL = re.compile(
    r".*\.safetensors(\.index\.json)?|((hf_)?quant\w*_|adapter_)?config\.json"
)
_IN_A_FRESH_CLONE = (".git", ".gitattributes", ".gitignore", CARD)


class Destination:
    """The model is written to ``new``, in a hidden folder beside the output, and then moved.

    Replacing a model takes several moves. They are written down first, so that they can be undone
    after an error, or by the next run after a kill.
    """

    def __init__(self, output: str | Path, overwrite: bool = False, source: Path | None = None):
        self.output = Path(output).expanduser().resolve()
        self._overwrite, self._source = overwrite, source
        self._work = self.output.parent / f".{self.output.name[:100]}.quantdock-partial"
        self.new, self._old = self._work / "new", self._work / "old"
        self._moves = self._work / "moves.json"
        self._lock = FileLock(self._work / "lock")

    def check(self) -> None:
        """Clear what a killed run left, and refuse an output that must not or cannot be written."""
        for folder in dict.fromkeys(map(_nearest_folder, (self.output, self._work))):
            try:
                with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                    file.write(b"\0")
            except OSError as error:
                raise QuantdockError(
                    f"cannot write to {folder}: {error.strerror}; choose another output folder"
                ) from error
        if self._work.exists():
            self.open()
            self.close()
        self._outgoing()

    def require_room(self, nbytes: int) -> None:
        """The old model stays until the new one is whole, so its room does not count."""
        folder = _nearest_folder(self._work)
        usage = shutil.disk_usage(folder)
        if usage.total and usage.free < nbytes:  # some network mounts report nothing
            raise QuantdockError(
                f"cannot write to {folder}: it needs {nbytes / 1e6:,.1f} MB, and the disk has "
                f"{usage.free / 1e6:,.1f} MB free; make room, or choose another output folder"
            )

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

    def publish(self) -> None:
        outgoing = self._outgoing()
        self._spare_what_people_wrote(outgoing)
        write_record(self.new, _files_in(self.new))
        incoming = _files_in(self.new)
        for name in incoming:  # or a crash could leave the new names on empty files
            _sync(self.new / name)
        if not self.output.exists():
            self.new.rename(self.output)
            return
        self._refuse_to_replace({name for name in incoming if self._is_taken(name)} - outgoing)
        listed = Path(shutil.copyfile(self.new / RECORD, self._moves.with_suffix(".new")))
        _sync(listed)
        listed.replace(self._moves)
        # config.json leaves first and arrives last, so that a mixture never loads.
        for name in sorted(outgoing, key=lambda name: name != "config.json"):
            _move(name, self.output, self._old)
        for name in sorted(incoming, key=lambda name: name == "config.json"):
            _move(name, self.new, self.output)
        self._moves.unlink()

    def _outgoing(self) -> set[str]:
        """The old model's files. Refuses where anything else would have to go."""
        output, source = self.output, self._source
        if source is not None and Path(source).resolve().is_relative_to(output):
            raise QuantdockError(f"{output} holds the source model: choose another output folder")
        names = {path.name for path in output.iterdir()} if output.exists() else set()
        if all(name in _IN_A_FRESH_CLONE or is_licence(name) for name in names):
            return set()
        if not self._overwrite:
            raise QuantdockError(
                f"{output} already exists: choose another folder, or pass --overwrite"
            )
        ours = unchanged_files(output, output / RECORD)
        for path in _files_of_source(source) if source is not None else ():
            if path.resolve().is_relative_to(output):
                raise QuantdockError(
                    f"{path} is a link into {output}, which so holds the source model: "
                    "choose another output folder"
                )
        # A stale shard, template or config would be loaded along with the new model.
        in_the_way = {name for name in names if _READ_WITH_ANY_MODEL.fullmatch(name)}
        in_the_way |= set(map(str, needed_files(output)))
        coming = [RECORD, *map(str, needed_files(source) if source is not None else ())]
        in_the_way |= set(filter(self._is_taken, coming))
        self._refuse_to_replace({name for name in in_the_way - ours if not is_licence(name)})
        return ours

    def _refuse_to_replace(self, names: set[str]) -> None:
        if names:
            raise QuantdockError(
                f"{self.output} holds {some_of(sorted(names))}, which the new model would replace "
                "or be loaded with, and which quantdock has no record of writing as they are now: "
                "move them away, or choose another output folder"
            )

    def _is_taken(self, name: str) -> bool:
        above = [self.output / parent for parent in PurePath(name).parents[:-1]]
        return os.path.lexists(self.output / name) or any(
            path.is_symlink() or path.is_file() for path in above
        )

    def _spare_what_people_wrote(self, outgoing: set[str]) -> None:
        """Their card or licence stays, and ours is written beside it unless it is the same."""
        for ours in list(self.new.iterdir()):
            theirs = self.output / ours.name
            if ours.name != CARD and not is_licence(ours.name):
                continue
            if ours.name in outgoing or not os.path.lexists(theirs):
                continue
            if theirs.is_file() and filecmp.cmp(ours, theirs, shallow=False):
                ours.unlink()
                continue
            names = (f"{ours.stem}.quantdock{n or ''}{ours.suffix}" for n in itertools.count())
            name = next(name for name in names if name in outgoing or not self._is_taken(name))
            ours.rename(self.new / name)
            warn(f"kept your {theirs}; this model's own is in {name}")

    def _undo_unfinished_moves(self) -> None:
        if not self._moves.exists():
            return
        arrived = unchanged_files(self.output, self._moves)
        for name in sorted(arrived, key=lambda name: name != "config.json"):
            if not (self.new / name).exists():
                _move(name, self.output, self.new)
        if taken := list(filter(self._is_taken, _files_in(self._old))):
            raise QuantdockError(
                f"a run was killed while it replaced {self.output}, and {some_of(taken)} there "
                f"changed since: move those away to restore the old model, or delete {self._work}"
            )
        for name in sorted(_files_in(self._old), key=lambda name: name == "config.json"):
            _move(name, self._old, self.output)
        self._moves.unlink()


def _nearest_folder(path: Path) -> Path:
    existing = next(each for each in (path, *path.parents) if os.path.exists(each))
    if not existing.is_dir():
        raise QuantdockError(f"{existing} is a file: choose another output folder")
    return existing


def _files_of_source(source: Path) -> Iterator[Path]:
    yield from (path for path in source.iterdir() if path.is_file())
    yield from (source / name for name in needed_files(source))
    for index in source.glob("*.index.json"):
        with suppress(QuantdockError, KeyError, AttributeError):  # loading says what is wrong
            yield from {source / str(name) for name in read_json(index)["weight_map"].values()}


def _files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def _move(name: str, origin: Path, target: Path) -> None:
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        shutil.move(origin / name, target / name)  # the output may be a mount of its own
    except BaseException:
        if (origin / name).exists():  # then this is half a copy
            (target / name).unlink(missing_ok=True)
        raise
    with suppress(OSError):
        for emptied in Path(name).parents[:-1]:
            (origin / emptied).rmdir()


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file)
