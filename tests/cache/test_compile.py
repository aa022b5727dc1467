"""The attention kernels, compiled for each generation of GPU. Needs no GPU."""

import pytest
import torch

from quantdock.cache.layout import WIDTHS, RowLayout
from quantdock.cache.state import CacheState
from quantdock.kernels.cuda.attention.launches import CudaCache
from quantdock.kernels.cuda.attention.schedule import schedules_for
from quantdock.kernels.cuda.runtime import compiler
from quantdock.kernels.cuda.runtime.driver import Function
from tests.kernels.test_cuda_compile import GPUS, needs_nvrtc


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_every_layout_fits_a_cards_shared_memory(gpu):
    for layout in (RowLayout(bits, width) for bits in (2, 3, 4) for width in WIDTHS):
        for schedule in schedules_for(layout, gpu):
            assert 0 < schedule.blocks * schedule.shared_bytes(layout) <= gpu.shared_bytes


@needs_nvrtc
@pytest.mark.slow
@pytest.mark.parametrize("target", GPUS)
def test_all_that_a_layer_needs_compiles(target, monkeypatch):
    built = []
    monkeypatch.setattr(Function, "compile", lambda self: compiler.build(self.variant, target))
    monkeypatch.setattr(Function, "load", lambda self, module: built.append(module.symbol))
    state = CacheState(RowLayout(3, 128), 2, 128, torch.device("cpu"))
    CudaCache(state, GPUS[target]).compile(group=4, dtype=torch.float16)
    assert len(set(built)) == 6
