"""The Dockerfile's install, run by the real uv on empty packages that conflict as TGI's do."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

DOCKERFILE = Path(__file__).parents[2] / "configs" / "tgi" / "Dockerfile"
UV = Path(sys.executable).with_name("uv")
IN_THE_IMAGE = [
    "datasets==2.21.0",
    "nvidia-nccl-cu12==2.25.1",
    "safetensors==0.5.2",
    "torch==2.7.0",
]


def wheel(folder, name, version, *requirements):
    stem = f"{name.replace('-', '_')}-{version}"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr(f"{stem}.dist-info/RECORD", "")


@pytest.mark.skipif(not UV.exists(), reason="uv is not in this environment")
@pytest.mark.parametrize("needed_torch", ["2.7", "2.8"])
def test_the_install_keeps_tgis_nccl_and_torch(tmp_path, needed_torch):
    for version in "2.25.1", "2.26.2":
        wheel(tmp_path, "nvidia-nccl-cu12", version)
    for version in "2.7.0", "2.8.0":
        wheel(tmp_path, "torch", version, "nvidia-nccl-cu12==2.26.2")
    for version in "0.5.2", "0.8.0":
        wheel(tmp_path, "safetensors", version)
    for version in "2.21.0", "3.3.0":
        wheel(tmp_path, "datasets", version)
    wheel(tmp_path, "quantdock", "1", f"torch>={needed_torch}", "safetensors>=0.8", "datasets>=3.3")
    environment = {
        "PATH": f"{UV.parent}{os.pathsep}{os.defpath}",
        "VIRTUAL_ENV": str(tmp_path / "image"),
        "UV_CACHE_DIR": str(tmp_path / "cache"),
    }

    def shell(command):
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        return subprocess.run(command, shell=True, **options)

    offline = "--no-index --find-links ."
    shell(f"uv venv --python '{sys.executable}' image").check_returncode()
    shell(f"uv pip install {offline} --no-deps {' '.join(IN_THE_IMAGE)}").check_returncode()
    install = re.search(r"^RUN (uv .*)", DOCKERFILE.read_text().replace("\\\n", ""), re.M)[1]
    result = shell(install.replace("/tmp/", "").replace("/opt/quantdock", f"{offline} quantdock"))
    installed = shell("uv pip freeze").stdout.split()
    if needed_torch == "2.7":
        assert installed == [
            *("datasets==3.3.0", IN_THE_IMAGE[1], "quantdock==1"),
            *("safetensors==0.8.0", "torch==2.7.0"),
        ]
    else:
        assert (result.returncode, installed) == (1, IN_THE_IMAGE)
