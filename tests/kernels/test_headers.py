"""Our C and CUDA headers depend on each other in one direction only."""

import re
import shutil
import subprocess
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from quantdock import kernels

NATIVE, CSRC = (Path(kernels.__file__).parent / name for name in ("cpu/native", "cuda/csrc"))
# A folder of csrc includes only from itself and those before it. The others hold kernels.
LAYERS = ("ptx", "decoders", "mma", "eight_bit", "parts")
VECTORS = ["-DISA=isa_portable", "-DLANES=4", "-DTARGET=", "-DSUMS_ARE_16_BIT=1"]
NEED_X86 = {"amx.h", "avx512.h"}


def includes(root):
    """Each file's own headers, all by their paths from the root."""
    graph = {}
    for path in root.rglob("*.[ch]*"):
        named = re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
        found = [
            path.parent / name if (path.parent / name).exists() else root / name for name in named
        ]
        graph[path.relative_to(root)] = {
            header.resolve().relative_to(root.resolve()) for header in found
        }
    return graph


@pytest.mark.parametrize("root", [NATIVE, CSRC], ids=["C", "CUDA"])
def test_no_include_forms_a_cycle(root):
    graph = includes(root)
    assert any(graph.values())
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


@pytest.mark.parametrize("root", [NATIVE, CSRC], ids=["C", "CUDA"])
def test_no_header_includes_another_after_code_that_it_could_lean_on(root):
    for path in root.rglob("*.*h"):
        code = re.sub(r"/\*.*?\*/|//[^\n]*", "", path.read_text(), flags=re.DOTALL)
        before = code.rpartition('#include "')[0].splitlines()
        assert all(line.startswith("#") for line in before if line.strip()), path.name


def test_cuda_sources_include_only_from_lower_layers():
    for source, headers in includes(CSRC).items():
        own = source.parts[0]
        below = LAYERS[: LAYERS.index(own)] if own in LAYERS else LAYERS
        assert {header.parts[0] for header in headers} <= {own, *below}, source


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_each_c_header_stands_alone():
    headers = [path for path in NATIVE.rglob("*.h") if path.name not in NEED_X86]
    flags = ["-std=gnu11", "-fsyntax-only", "-Werror=implicit-function-declaration", *VECTORS]
    result = subprocess.run(["cc", *flags, "-xc", *headers], capture_output=True, text=True)
    assert result.returncode == 0, re.findall(r".*error.*", result.stderr)[:5]
