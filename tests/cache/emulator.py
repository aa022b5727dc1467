"""Runs the CUDA attention kernels on the CPU, through emulator.h."""

import ctypes
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from quantdock.kernels.cuda.runtime import compiler
from quantdock.kernels.cuda.runtime.driver import Gpu

SOURCES = Path(compiler.__file__).parents[1] / "csrc"
SMALL_GPU = Gpu(ordinal=0, capability=90, multiprocessors=2, shared_bytes=227 << 10)
# A misaligned access is an error on a GPU too.
FLAGS = "-std=c++17 -O1 -w -fPIC -shared -fno-gnu-unique -fno-strict-aliasing -fsanitize=alignment"


@cache
def _compiled(variant):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "ptx").mkdir()
        for header in (SOURCES / "ptx").iterdir():
            if header.name != "lanes.cuh":  # which holds no PTX
                (folder / "ptx" / header.name).touch()
        program = f"""
            #include "{Path(__file__).with_suffix(".h")}"
            #include "{variant.source}"
            extern "C" void launch(const void* packed, int x, int y, int threads, int bytes) {{
              run_grid({variant.name}, packed, x, y, threads, bytes);
            }}"""
        command = ["c++", *FLAGS.split(), "-fsanitize-undefined-trap-on-error"]
        command += [f"-I{folder}", f"-I{SOURCES}", "-xc++", "-", "-o", folder / "kernel.so"]
        subprocess.run(command, input=program, text=True, check=True)
        return ctypes.CDLL(str(folder / "kernel.so"))


def launch(function, grid, threads, tensors, integers, *, shared_bytes=0):
    """In place of ``Function.launch``."""
    pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    packed = struct.pack(f"{len(pointers)}P{len(integers)}i8x", *pointers, *integers)
    _compiled(function.variant).launch(packed, *grid[:2], threads, shared_bytes)
