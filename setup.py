"""Builds the CPU kernel: a plain shared library that needs neither Python's headers nor torch."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

NATIVE = Path("quantdock/kernels/cpu/native")
FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        compiler = shlex.split(os.environ.get("CC", "cc"))
        command = [*compiler, *FLAGS, "-fPIC", "-shared", *ext.sources, "-lm", "-o", str(target)]
        try:
            subprocess.run(command, check=True)
        except FileNotFoundError:
            raise SystemExit(
                f"quantdock needs a C compiler, and {compiler[0]!r} was not found: "
                "install GCC or Clang, or name one in CC"
            ) from None

    def copy_file(self, infile: str, outfile: str, *args: object, **kwargs: object) -> object:
        """Replace the library in one step: a running server may have the old one mapped."""
        with tempfile.TemporaryDirectory(dir=Path(outfile).parent) as folder:
            staged, _ = super().copy_file(infile, folder, *args, **kwargs)
            os.replace(staged, outfile)
        return outfile, True


class BuildWithTgiHook(build_py):
    """Puts the start-up hook at the top of site-packages, where Python runs it."""

    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from build_lib.
        install_lib = self.get_finalized_command("install").install_lib
        folder = install_lib if self.editable_mode else self.build_lib
        self.copy_file("tgi_layers/quantdock_tgi.pth", folder)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension("quantdock.kernels.cpu.libquantdock", sorted(map(str, NATIVE.rglob("*.c"))))
    ],
    cmdclass={
        "build_ext": BuildLibrary,
        "build_py": BuildWithTgiHook,
        "bdist_wheel": WheelForAnyPython,
    },
)
