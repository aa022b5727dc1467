"""Compile our CUDA sources with NVRTC, which comes with torch, and keep the results on disk."""

import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from quantdock.errors import QuantdockError

_FOLDER = Path(__file__).parents[1] / "csrc"
_DIGEST_BYTES = hashlib.sha256().digest_size

logger = logging.getLogger("quantdock")


def _call(function: Callable[..., Any], *arguments: object) -> list[Any]:
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results


@cache
def known_capabilities() -> tuple[int, ...]:
    """What the installed NVRTC can compile for, such as 75 for compute capability 7.5."""
    try:
        load_nvidia_dynamic_lib("nvrtc")
    except DynamicLibNotFoundError:
        raise QuantdockError("cannot find NVRTC: install a CUDA build of torch") from None
    return tuple(*_call(nvrtc.nvrtcGetSupportedArchs))


@cache
def _sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(_FOLDER.rglob("*.cu*"))}


def _cache_path(source: str, options: list[str]) -> Path:
    key = repr((_call(nvrtc.nvrtcVersion), source, options, _sources()))
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "quantdock", "cuda", hashlib.sha256(key.encode()).hexdigest()[:32])


def build(source: str, macros: Mapping[str, object], target: str) -> bytes:
    """Machine code for a target such as ``sm_90a``, or PTX for one such as ``compute_75``."""
    options = [f"--gpu-architecture={target}", "--std=c++17"]
    options += [f"-D{name}={value}" for name, value in macros.items()]
    path = _cache_path(source, options)
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    start = time.monotonic()
    image = _compile(source, options, "CUBIN" if target.startswith("sm_") else "PTX")
    logger.debug("quantdock: compiled %s in %.1f s", source, time.monotonic() - start)
    with suppress(OSError):  # a read-only home only costs compiling again
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(image).digest() + image)
        os.replace(file.name, path)
    return image


def _compile(source: str, options: list[str], kind: str) -> bytes:
    headers = {name.encode(): text for name, text in _sources().items() if name != source}
    main = _sources()[source], source.encode()
    [program] = _call(
        nvrtc.nvrtcCreateProgram, *main, len(headers), [*headers.values()], [*headers]
    )

    def fetch(what: str) -> bytes:
        buffer = bytearray(*_call(getattr(nvrtc, f"nvrtcGet{what}Size"), program))
        _call(getattr(nvrtc, f"nvrtcGet{what}"), program, buffer)
        return bytes(buffer)

    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            log = fetch("ProgramLog")[:-1].decode(errors="replace")
            raise RuntimeError(f"NVRTC could not compile {source} ({options[0]}):\n{log}")
        return fetch(kind)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
