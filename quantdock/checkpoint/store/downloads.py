"""Hub downloads that show progress only if they take a while: a command asks for several."""

import time
from typing import Any

import huggingface_hub
from huggingface_hub.utils import tqdm

from quantdock.errors import QuantdockError, first_line

_QUIET_SECONDS = 3


class _LateBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._shown_from = time.monotonic() + _QUIET_SECONDS
        super().__init__(*arguments, **options | {"leave": False})

    def display(self, *arguments: Any, **options: Any) -> bool:
        """tqdm's own delay does not hold against the hub's calls of ``refresh``."""
        return time.monotonic() > self._shown_from and super().display(*arguments, **options)


def snapshot(name: str, revision: str | None, patterns: list[str], **options: Any) -> str:
    """As ``snapshot_download``, of the files that match ``patterns``."""
    options |= {"revision": revision, "allow_patterns": patterns, "tqdm_class": _LateBar}
    try:
        return str(huggingface_hub.snapshot_download(name, **options))
    except Exception as error:  # the hub client raises its HTTP library's errors too
        at = f" at revision {revision}" if revision else ""
        raise QuantdockError(
            f"{name} is no local folder, and the hub did not give it{at}: {first_line(error)}"
        ) from error
