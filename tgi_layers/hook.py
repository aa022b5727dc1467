"""Patch TGI's two entry points as they are imported: TGI has no plugin mechanism.

``quantdock_tgi.pth`` calls ``install`` when, and only when, a process imports TGI's server.
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

SWITCH_VARIABLE = "QUANTDOCK_TGI"

_PATCHES = {
    "text_generation_server.cli": "patch_command_line",
    "text_generation_server.models": "patch_models",
}


class _PatchingFinder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader  # made for this module alone
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            getattr(import_module("tgi_layers.shard.patches"), _PATCHES[name])(module)

        loader.exec_module = execute_and_patch
        return spec


def enabled() -> bool:
    return os.environ.get(SWITCH_VARIABLE, "").strip().lower() not in ("0", "off", "false", "no")


def install() -> None:
    # The import system is walking sys.meta_path right now, so it gets a new list.
    if enabled() and not any(isinstance(finder, _PatchingFinder) for finder in sys.meta_path):
        sys.meta_path = [_PatchingFinder(), *sys.meta_path]
