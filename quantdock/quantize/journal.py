"""Finished blocks, kept in a hidden folder beside the output so that a stopped run can resume."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from quantdock.errors import QuantdockError, first_line
from quantdock.weight import Weight
from quantdock.weight.packing import pack_bits, unpack_bits
from quantdock.weight.rotation import Rotation

logger = logging.getLogger("quantdock")

EMBEDDINGS, HEAD = "embeddings", "head"  # saved beside the blocks, which have numbers
LESSONS = "lessons"  # with a number: the original's predictions on some windows
REJECTED = "rejected"  # marks a destroyed model, which a run with other settings may replace


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def save_tensors(value: Any, path: Path, durably: bool = False) -> None:
    """As ``torch.save``, but a full disk gets one line."""
    try:
        with path.open("wb") as file:
            torch.save(value, file)
            if durably:
                file.flush()
                os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:  # torch reports a short write as the latter
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise QuantdockError(
            f"could not write to {path.parent}: {first_line(cause)}; "
            "make room and run the same command to resume"
        ) from error


class Journal:
    """Each file is renamed into place whole. ``state`` holds the windows."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.progress = "finished blocks"  # what a stopped run says that it has saved

    def save(self, name: str, value: dict[str, Any]) -> None:
        partial = self.folder / f"partial-{name}"
        try:
            save_tensors(value, partial, durably=True)
            partial.replace(self.folder / name)
        finally:
            partial.unlink(missing_ok=True)

    def load(self, name: str, mapped: bool = False) -> dict[str, Any]:
        try:
            return torch.load(self.folder / name, "cpu", weights_only=True, mmap=mapped)
        except Exception as error:  # unpickling damaged bytes can raise anything
            raise QuantdockError(
                f"{self.folder / name} is damaged: delete {self.folder} to start again"
            ) from error

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def has_block(self, index: int | str) -> bool:
        return self.has(f"block-{index}")

    @property
    def started(self) -> bool:
        """Whether it holds any work worth keeping."""
        work = "costs", "block-*", f"{LESSONS}-*"
        return self.has("state") and any(any(self.folder.glob(each)) for each in work)

    def save_block(
        self, index: int | str, weights: dict[str, Weight], dense: dict[str, Tensor]
    ) -> None:
        flat = {name: _flatten(weight.to("cpu")) for name, weight in weights.items()}
        self.save(f"block-{index}", {"weights": flat, "dense": dense})

    def load_block(self, index: int | str) -> tuple[dict[str, Weight], dict[str, Tensor]]:
        saved = self.load(f"block-{index}")
        return {name: _restore(flat) for name, flat in saved["weights"].items()}, saved["dense"]


def _flatten(weight: Weight) -> dict[str, Any]:
    rotation = weight.rotation and asdict(weight.rotation)
    return vars(weight) | {"codes": pack_bits(weight.codes, weight.bits), "rotation": rotation}


def _restore(flat: dict[str, Any]) -> Weight:
    flat["codes"] = unpack_bits(flat["codes"], flat["bits"])
    flat["rotation"] = flat["rotation"] and Rotation(**flat["rotation"])
    return Weight(**flat)


def journal_of(output: Path) -> Journal:
    return Journal(output.parent / f".{output.name[:100]}.quantdock-resume")


@contextmanager
def open_journal(output: Path, settings: dict[str, Any]) -> Iterator[Journal]:
    """The folder goes when the run succeeds, or fails before it has finished a block."""
    journal = journal_of(output)
    journal.folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(journal.folder / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise QuantdockError(f"another run is writing {output}: choose another folder") from None
    finished = False
    try:
        change = journal.started and _first_change(journal.load("settings"), settings)
        if change and not journal.has(REJECTED):
            raise QuantdockError(
                f"cannot resume: {change}; restore it, or delete {journal.folder} to start again"
            )
        if change or not journal.started:
            # The state goes first: without it, what is left counts for nothing.
            (journal.folder / "state").unlink(missing_ok=True)
            for path in journal.folder.iterdir():
                if path.is_file() and path.name != "lock":
                    path.unlink()
            journal.save("settings", settings)
        yield journal
        finished = True
    except (KeyboardInterrupt, SystemExit):
        if journal.started:
            logger.warning(
                "Stopped. Saved %s in %s: run the same command to go on, or delete that folder.",
                journal.progress,
                journal.folder,
            )
        else:
            logger.warning("Stopped before any of the work was done, so nothing was saved.")
        raise
    finally:
        if finished or not journal.started:
            shutil.rmtree(journal.folder, ignore_errors=True)
        lock.release()


def _first_change(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    for key in now | before:
        if before.get(key) != now.get(key):
            return f"{key} was {json.dumps(before.get(key))} and is now {json.dumps(now.get(key))}"
    return None
