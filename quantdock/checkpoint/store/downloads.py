"""Hub downloads that show progress only if they take a while: a command asks for several."""

import time
from typing import Any

import huggingface_hub
from huggingface_hub.utils import tqdm

_QUIET_SECONDS = 3


class _LateBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._shown_from = time.monotonic() + _QUIET_SECONDS
        super().__init__(*arguments, **options | {"leave": False})

    def display(self, *arguments: Any, **options: Any) -> bool:
        """tqdm's own delay does not hold against the hub's calls of ``refresh``."""
        return time.monotonic() > self._shown_from and super().display(*arguments, **options)


def snapshot(name: str, **options: Any) -> str:
    """As ``snapshot_download``."""
    return str(huggingface_hub.snapshot_download(name, tqdm_class=_LateBar, **options))
