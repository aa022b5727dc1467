"""Compile our CUDA sources with NVRTC, which comes with torch, and keep the results on disk."""

import ctypes
import hashlib
import logging
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from quantdock.errors import QuantdockError

_FOLDER = Path(__file__).parent
_DIGEST_BYTES = hashlib.sha256().digest_size

logger = logging.getLogger("quantdock")


@cache
def _nvrtc() -> ctypes.CDLL:
    major = f"{torch.version.cuda}".split(".")[0]
    name = f"libnvrtc.so.{major}"
    in_wheels = [path for root in sys.path for path in Path(root).glob(f"nvidia/*/lib/{name}")]
    for path in in_wheels:
        with suppress(OSError):
            # NVRTC opens this by name, and a wheel's folder is not on the loader's path.
            for builtins in path.parent.glob(f"libnvrtc-builtins.so.{major}.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    try:
        return ctypes.CDLL(name)
    except OSError:
        raise QuantdockError(f"cannot load {name}: install a CUDA build of torch") from None


@cache
def known_capabilities() -> tuple[int, ...]:
    """What the installed NVRTC can compile for, such as 75 for compute capability 7.5."""
    count = ctypes.c_int()
    _nvrtc().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    capabilities = (ctypes.c_int * count.value)()
    _nvrtc().nvrtcGetSupportedArchs(capabilities)
    return tuple(capabilities)


@cache
def _sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(_FOLDER.glob("*.cu*"))}


def _cache_path(source: str, options: list[str]) -> Path:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    key = repr((major.value, minor.value, source, options, _sources()))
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


def _strings(values: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(values))(*values)


def _compile(source: str, options: list[str], kind: str) -> bytes:
    nvrtc, program, sources = _nvrtc(), ctypes.c_void_p(), _sources()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    headers = [name for name in sources if name != source]
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program),
        sources[source],
        source.encode(),
        len(headers),
        _strings([sources[name] for name in headers]),
        _strings([name.encode() for name in headers]),
    )
    try:
        if nvrtc.nvrtcCompileProgram(
            program, len(options), _strings([o.encode() for o in options])
        ):
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"NVRTC could not compile {source} ({options[0]}):\n{log}")
        return fetch(kind)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
