"""Patch TGI's two entry points as they are imported: TGI has no plugin mechanism.

``quantdock_tgi.pth`` calls ``install`` when, and only when, a process imports TGI's server.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from quantdock.hosting.plan import enabled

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


def install() -> None:
    # The import system is walking sys.meta_path right now, so it gets a new list.
    is_installed = any(isinstance(finder, _PatchingFinder) for finder in sys.meta_path)
    if enabled(SWITCH_VARIABLE) and not is_installed:
        sys.meta_path = [_PatchingFinder(), *sys.meta_path]
