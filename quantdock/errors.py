"""The errors and the one warning that quantdock raises on purpose."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class QuantdockError(ValueError):
    """Bad input or an unsupported request, in one line: the place, the cause and the way out."""


class UnsupportedFormat(QuantdockError):
    """A method or layout that is not ours, and that an engine may know itself."""


class MisreadFormat(QuantdockError):
    """A setting that we cannot apply and that engines ignore, so the file must not go to them."""


class DamagedFile(QuantdockError):
    """Bytes or tensors have been lost, so no other reader could do better."""


class CheckpointWarning(UserWarning):
    """A checkpoint loads rightly, but something in it deserves a look."""


def warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=3)


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Puts a file or a layer at the front of any of our errors."""
    try:
        yield
    except QuantdockError as error:
        raise type(error)(f"{place}: {error}") from error


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise QuantdockError(
            f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`"
        )
