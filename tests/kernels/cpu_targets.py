"""The ``isa`` fixture: this CPU's instruction sets and, with ``-m slow``, those in another process.

The tests stay the same: each native call is sent with the memory that it points to.
"""

import bisect
import contextlib
import functools
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from quantdock.errors import QuantdockError
from quantdock.kernels import cpu
from quantdock.kernels.cpu.library import ISAS, library

SOURCES = [*Path(cpu.__file__).parent.glob("native/**/*.c"), Path(__file__).with_name("cpu_host.c")]
HOSTS = {  # the compiler, then what runs its program
    "sanitized": (
        "cc -O1 -fsanitize=address,undefined -fno-sanitize-recover=all",
        # Under GCC 13, AVX-512 code faults in the frames that this check moves off the stack.
        "env ASAN_OPTIONS=detect_stack_use_after_return=0",
    ),
    "arm": ("aarch64-linux-gnu-gcc -O3", "qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu neoverse-n1"),
}
LOCAL = list(filter(library().supports, ISAS))
REMOTE = [*(f"sanitized-{name}" for name in LOCAL), "arm-neon", "arm-portable"]


@functools.cache
def build(host):
    compiler, runner = (command.split() for command in HOSTS[host])
    if missing := [tool for tool in (compiler[0], runner[0]) if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    folder = tempfile.TemporaryDirectory()
    program = Path(folder.name, "host")
    subprocess.run([*compiler, "-rdynamic", *SOURCES, "-lm", "-ldl", "-o", program], check=True)
    return [*runner, program], folder


class Remote:
    def __init__(self, process):
        self.process, self.addresses, self.tensors = process, [], {}

    def data_ptr(self, tensor):
        """Remembers, and so keeps alive, all memory whose address was taken."""
        storage = tensor.untyped_storage()
        if storage.nbytes() and storage.data_ptr() not in self.tensors:
            bisect.insort(self.addresses, storage.data_ptr())
            whole = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            self.tensors[storage.data_ptr()] = (
                whole.view("i8") if tensor.dtype == torch.int64 else whole
            )
        return torch._C.TensorBase.data_ptr(tensor)

    def call(self, name, *fields):
        if name == "prefer_huge_pages":
            return
        buffers, numbers, pointers = [torch.tensor(fields).numpy()], {}, []
        for holder, buffer in enumerate(buffers):
            for place, value in enumerate(buffer.tolist() if buffer.itemsize == 8 else []):
                start = self.addresses and self.addresses[bisect.bisect(self.addresses, value) - 1]
                if start and 0 <= value - start <= self.tensors[start].nbytes:
                    if numbers.setdefault(start, len(buffers)) == len(buffers):
                        buffers.append(self.tensors[start])
                    pointers += holder, place, numbers[start], value - start
        parts = [f"qd_{name}\0".encode(), *(buffer.tobytes() for buffer in buffers)]
        self.process.stdin.write(struct.pack("q", len(buffers)))
        self.process.stdin.writelines(struct.pack("q", len(part)) + part for part in parts)
        self.process.stdin.write(
            struct.pack(f"{len(pointers) + 1}q", len(pointers) // 4, *pointers)
        )
        self.process.stdin.flush()
        error = self.process.stdout.readline()
        assert error, f"the native code died in {name}"
        for buffer in buffers:  # those of int64 are never outputs, and now hold foreign pointers
            self.process.stdout.readinto(buffer.copy() if buffer.itemsize == 8 else buffer)
        if error.strip():
            raise QuantdockError(error.decode())


@contextlib.contextmanager
def hosted(host):
    """Send the library's calls to a new process."""
    process = subprocess.Popen(build(host)[0], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    remote = Remote(process)
    with process, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "data_ptr", lambda tensor: remote.data_ptr(tensor))
        patch.setattr(library(), "call", remote.call)
        yield process


@pytest.fixture(
    scope="module",
    params=[*LOCAL, *(pytest.param(each, marks=pytest.mark.slow) for each in REMOTE)],
)
def isa(request):
    (host, _, name), before = request.param.rpartition("-"), library().isa
    with hosted(host) if host else contextlib.nullcontext() as process:
        library().select(name)
        yield
    library().select(before)
    assert not host or process.returncode == 0, "the sanitizer found a leak"
