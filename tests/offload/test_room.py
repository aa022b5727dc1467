"""What ``auto`` leaves for the experts, on a card that only has a size."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm")

from vllm_plugin.offload import room

GB = 10**9


def left(monkeypatch, tokens=8192, free=80 * GB):
    """For gpt-oss-120b in 24 GB of a card of 80, with a KV cache of 1 GiB."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 80 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    sizes = {"others": 2_130_000_000, "w13_weight": 76 * GB, "w2_weight": 38 * GB}
    model = torch.nn.ParameterDict(
        {
            name: torch.empty(size, dtype=torch.bfloat16, device="meta")
            for name, size in sizes.items()
        }
    )
    config = SimpleNamespace(
        cache_config=SimpleNamespace(
            kv_cache_memory_bytes=1 << 30, resolved_gpu_memory_utilization=0.3
        ),
        model_config=SimpleNamespace(get_hidden_size=lambda: 2880, dtype=torch.bfloat16),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=tokens),
    )
    return room.before_loading(model, [model], config, torch.device("cpu"))


def test_a_long_step_keeps_room_for_its_activations(monkeypatch):
    """With 15.9 GB of experts, the first prompt of 8,192 tokens ran out of memory on a card."""
    assert 14 * GB < left(monkeypatch) < 14.9 * GB < left(monkeypatch, tokens=2048)


def test_what_others_hold_of_the_card_is_not_counted_on(monkeypatch):
    assert left(monkeypatch) - left(monkeypatch, free=20 * GB) == 4 * GB
