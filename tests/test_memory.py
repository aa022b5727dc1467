"""Free memory in a container."""

import pytest
import torch

from quantdock import memory


def test_the_kernels_own_files_are_understood():
    limits = [*memory.MOUNT.glob("memory/memory.limit_in_bytes"), *memory.MOUNT.glob("memory.max")]
    if not limits or not (limit := limits[0].read_text().strip()).isdigit():
        pytest.skip("this process is under no memory limit")
    rooms = list(memory._room_under_each_limit())
    assert rooms and 0 < min(rooms) < int(limit)


def test_a_group_above_ours_can_be_the_fuller_one(tmp_path, monkeypatch):
    for group, limit, use, cache in ("pod", 1000, 900, 50), ("pod/job", 800, 100, 0):
        (tmp_path / group).mkdir()
        for name, text in ("max", limit), ("current", use), ("stat", f"inactive_file {cache}"):
            (tmp_path / group / f"memory.{name}").write_text(f"{text}\n")
    (tmp_path / "self").write_text("0::/pod/job\n")
    monkeypatch.setattr(memory, "MOUNT", tmp_path)
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "self")
    assert memory.free_bytes(torch.device("cpu")) == 150
