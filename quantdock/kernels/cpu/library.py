"""The native library, loaded with ctypes so that one build serves every torch and Python."""

import ctypes
import logging
import os
import struct
from functools import cache
from pathlib import Path

import torch

from quantdock.errors import QuantdockError

ISA_VARIABLE = "QUANTDOCK_CPU_ISA"
ISAS = ("portable", "avx2", "avx512", "neon", "amx")  # as in isa.c, the fastest last

logger = logging.getLogger("quantdock")


class Library:
    """Calls ``qd_NAME(struct)``. One packed struct costs a fifth of ctypes' own conversions."""

    def __init__(self, path: Path) -> None:
        self._handle = ctypes.CDLL(str(path))
        self.isa = "portable"

    def call(self, name: str, *fields: int) -> None:
        torch.get_num_threads()  # makes torch hand its count to OpenMP on a new thread
        entry = getattr(self._handle, f"qd_{name}")  # which ctypes keeps
        entry.restype = ctypes.c_char_p
        if error := entry(struct.pack(f"{len(fields)}q", *fields)):
            raise QuantdockError(f"CPU kernel ({name}): {error.decode()}")

    def supports(self, isa: str) -> bool:
        try:
            self.call("supports", ISAS.index(isa))
        except QuantdockError:
            return False
        return True

    def select(self, isa: str) -> None:
        """Switch the whole process to an instruction set."""
        self.call("select", ISAS.index(isa))
        self.isa = isa


@cache
def library() -> Library:
    """Raises OSError where the library was not built for this machine."""
    loaded = Library(Path(__file__).with_name("libquantdock.so"))
    wanted = os.environ.get(ISA_VARIABLE, "").strip().lower() or "auto"
    usable = list(filter(loaded.supports, ISAS))
    if wanted not in ("auto", *usable):
        choices = ", ".join(usable)
        raise QuantdockError(f"{ISA_VARIABLE} is {wanted!r}: on this CPU choose auto, {choices}")
    loaded.select(usable[-1] if wanted == "auto" else wanted)
    _share_threads(loaded)
    return loaded


def _share_threads(loaded: Library) -> None:
    # A preloaded runtime comes first, as it does for torch's own calls.
    for path in (None, torch._C.__file__):
        scope = ctypes.CDLL(path)
        if hasattr(scope, "GOMP_parallel"):
            functions = scope.GOMP_parallel, scope.omp_get_max_threads
            addresses = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions)
            loaded.call("use_threads", *addresses)
            return
    logger.warning("quantdock: this torch has no OpenMP runtime, so the CPU kernel uses one thread")
