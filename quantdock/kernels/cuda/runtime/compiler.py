"""Compile our CUDA sources with NVRTC, which comes with torch, and keep the results on disk."""

import hashlib
import logging
import os
import re
import struct
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import nvrtc
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from quantdock.errors import QuantdockError

_FOLDER = Path(__file__).parents[1] / "csrc"
_DIGEST_BYTES = hashlib.sha256().digest_size
_NUMBER_TYPES = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32"}

logger = logging.getLogger("quantdock")


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """One of cuda-bindings' functions, which give a status before their result or results."""
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"CUDA error in {function.__name__}: {status.name}")
    return results[0] if len(results) == 1 else results


@cache
def known_capabilities() -> tuple[int, ...]:
    """What the installed NVRTC can compile for, such as 75 for compute capability 7.5."""
    try:
        load_nvidia_dynamic_lib("nvrtc")
    except DynamicLibNotFoundError:
        raise QuantdockError("cannot find NVRTC: install a CUDA build of torch") from None
    return tuple(call(nvrtc.nvrtcGetSupportedArchs))


class Variant(NamedTuple):
    """One instance of the kernel template that a source defines."""

    source: str  # a path from csrc
    arguments: tuple[object, ...] = ()

    @property
    def template(self) -> str:
        [found] = re.findall(rb"(quantdock_\w+)\(", _texts(self.source)[self.source])
        return str(found, "ascii")

    @property
    def name(self) -> str:
        return _instance(self.template, self.arguments) if self.arguments else self.template


class Module(NamedTuple):
    symbol: bytes  # the kernel's mangled name
    image: bytes


def _instance(template: str, arguments: Iterable[object]) -> str:
    return f"{template}<{', '.join(map(_spelled, arguments))}>"


def _spelled(argument: object) -> str:
    """A named tuple stands for the class template of its name, and a string for itself."""
    if isinstance(argument, tuple):
        return _instance(type(argument).__name__, argument)
    if isinstance(argument, torch.dtype):
        return _NUMBER_TYPES[argument]
    if isinstance(argument, float):  # no template takes one before C++20, so it takes its bits
        return f"{int.from_bytes(struct.pack('>f', argument), 'big'):#x}u"
    return str(argument).lower() if isinstance(argument, bool) else str(argument)


@cache
def _texts(source: str) -> dict[str, bytes]:
    """A source and all that it includes, by their paths from csrc."""
    texts = {source: (_FOLDER / source).read_bytes()}
    for header in re.findall(r'^#include "(.+)"', texts[source].decode(), re.MULTILINE):
        texts |= _texts(header)
    return texts


def _cache_path(variant: Variant, options: list[str]) -> Path:
    key = repr((call(nvrtc.nvrtcVersion), variant.name, options, _texts(variant.source)))
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "quantdock", "cuda", hashlib.sha256(key.encode()).hexdigest()[:32])


def build(variant: Variant, target: str) -> Module:
    """Machine code for a target such as ``sm_90a``, or PTX for one such as ``compute_75``."""
    options = [f"--gpu-architecture={target}", "--std=c++17"]
    path = _cache_path(variant, options)
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return Module(*stored[_DIGEST_BYTES:].split(b"\0", 1))
    start = time.monotonic()
    module = _compile(variant, options, "CUBIN" if target.startswith("sm_") else "PTX")
    logger.debug("quantdock: compiled %s in %.1f s", variant.name, time.monotonic() - start)
    with suppress(OSError):  # a read-only home only costs compiling again
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            stored = b"\0".join(module)
            file.write(hashlib.sha256(stored).digest() + stored)
        os.replace(file.name, path)
    return module


def _compile(variant: Variant, options: list[str], kind: str) -> Module:
    headers = {path.encode(): text for path, text in _texts(variant.source).items()}
    main, name = headers.pop(source := variant.source.encode()), variant.name.encode()
    program = call(
        nvrtc.nvrtcCreateProgram, main, source, len(headers), [*headers.values()], [*headers]
    )

    def fetch(what: str) -> bytes:
        buffer = bytearray(call(getattr(nvrtc, f"nvrtcGet{what}Size"), program))
        call(getattr(nvrtc, f"nvrtcGet{what}"), program, buffer)
        return bytes(buffer)

    try:
        call(nvrtc.nvrtcAddNameExpression, program, name)
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            log = fetch("ProgramLog")[:-1].decode(errors="replace")
            raise RuntimeError(f"NVRTC could not compile {variant.name} ({options[0]}):\n{log}")
        return Module(call(nvrtc.nvrtcGetLoweredName, program, name), fetch(kind))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
