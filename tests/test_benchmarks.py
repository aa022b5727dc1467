"""No test runs the benchmarks, so a moved name would break them unseen."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ASK_EACH = """
import importlib, inspect, runpy, sys
for name in sys.argv[1:]:
    if "ArgumentParser" not in inspect.getsource(importlib.import_module(name)):
        continue
    sys.argv = [name, "--help"]
    try:
        runpy.run_module(name, run_name="__main__")
    except SystemExit as stop:
        assert not stop.code, name
"""


@pytest.mark.slow
def test_every_benchmark_imports_and_explains_itself():
    pytest.importorskip("cuda.bindings")
    paths = list(ROOT.glob("benchmarks/**/[!_]*.py"))
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    command = [sys.executable, "-c", ASK_EACH, *names]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert (
        output.count("usage: ") == sum("ArgumentParser" in path.read_text() for path in paths) > 0
    )
