"""Free memory in a container, whose cgroup files are written here as the kernel lays them out."""

from types import SimpleNamespace

import pytest
import torch

from quantdock.quantize.model import memory

HOST = 10_000


def v2(folder, limit, use, cache=0):
    texts = {"max": limit, "current": use, "stat": f"anon 1\ninactive_file {cache}"}
    return {f"{folder}/memory.{name}": text for name, text in texts.items()}


V1 = {
    "memory/memory.limit_in_bytes": 900,
    "memory/memory.usage_in_bytes": 500,
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50",
}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", v2(".", "max", 700), HOST),
        ("0::/", v2(".", 1000, 700), 300),
        ("0::/", v2(".", 1000, 700, cache=200), 500),
        ("0::/", v2(".", 1000, 1100), 0),
        ("0::/pod/job", v2("pod", 1000, 900) | v2("pod/job", 800, 100), 100),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a", V1, 450),
        (None, {}, HOST),
    ],
)
def test_what_is_used_counts_against_the_limit(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | ({"self": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "MOUNT", tmp_path)
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))
    assert memory.free_bytes(torch.device("cpu")) == expected
