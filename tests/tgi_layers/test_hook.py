"""The start-up hook, in fresh interpreters. The package here stands for a TGI that has moved."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import tgi_layers

HOOK = Path(tgi_layers.__file__).with_name("quantdock_tgi.pth")
ROOT = HOOK.parents[1]


def python(code, site, **environment):
    """Run ``code`` with the hook as the only .pth file."""
    (site / HOOK.name).write_text(HOOK.read_text())
    # The site module has already loaded what it needs for any .pth file in a normal start.
    (site / "warm").mkdir(exist_ok=True)
    (site / "warm" / "any.pth").write_text("import sys\n")
    start = (
        f"import site, sys; site.addsitedir({str(site / 'warm')!r}); before = set(sys.modules)\n"
        f"sys.path.append({str(ROOT)!r}); site.addsitedir({str(site)!r})\n"
    )
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("QUANTDOCK_")}
    command = [sys.executable, "-S", "-c", start + code]
    return subprocess.run(command, capture_output=True, text=True, env=inherited | environment)


@pytest.fixture
def moved_tgi(tmp_path):
    package = tmp_path / "text_generation_server"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "cli.py").write_text("def serve(model_id, revision, method, dtype): ...\n")
    return tmp_path


def test_other_processes_import_nothing(tmp_path):
    result = python("print(sorted(set(sys.modules) - before)); import json, decimal", tmp_path)
    assert (result.stdout, result.stderr, result.returncode) == ("[]\n", "", 0)


def test_other_processes_still_find_metadata_and_missing_modules(tmp_path):
    code = (
        "import importlib.metadata, importlib.util, pkgutil\n"
        "importlib.invalidate_caches(); list(importlib.metadata.distributions())\n"
        "list(pkgutil.iter_modules())\n"
        "print(*map(importlib.util.find_spec, ['absent', 'text_generation_server']))"
    )
    result = python(code, tmp_path)
    assert (result.stdout, result.stderr) == ("None None\n", "")


def test_installing_puts_the_hook_where_python_runs_it():
    site = Path(sysconfig.get_path("purelib"))
    if not list(importlib.metadata.distributions(name="quantdock", path=[str(site)])):
        pytest.skip("quantdock is not installed in this environment")
    assert (site / HOOK.name).read_text() == HOOK.read_text()


def test_a_tgi_whose_command_has_moved_still_imports_and_says_what_is_off(moved_tgi):
    result = python("import text_generation_server.cli; print('imported')", moved_tgi)
    assert result.stdout == "imported\n"
    assert result.stderr.splitlines()[0] == (
        "quantdock: choosing the attention is off, because this TGI has no parameter quantize in "
        "text_generation_server.cli:serve: quantdock supports TGI 3.3.1 to 3.3.7"
    )


def test_one_variable_switches_the_hook_off(moved_tgi):
    result = python("import text_generation_server.cli", moved_tgi, QUANTDOCK_TGI="0")
    assert (result.returncode, result.stderr) == (0, "")
