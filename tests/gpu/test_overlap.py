"""Inductor's kernels may start early, so each must wait before it touches any memory."""

import re

import pytest
import torch

pytestmark = pytest.mark.gpu


def block(x, residual, weight, matrix):
    """The residual is older than the product, which is all that Inductor itself waits for."""
    total = residual + x @ matrix
    gate, up = (torch.rms_norm(total, total.shape[1:], weight) @ matrix).chunk(2, 1)
    return total, residual[:, : up.shape[1]] * gate.sigmoid() * up


def accesses_before_the_wait(columns):
    from torch._inductor.utils import run_and_get_code

    torch.compiler.reset()
    shapes = (4, columns), (4, columns), (columns,), (columns, columns)
    arguments = [torch.randn(shape, device="cuda") for shape in shapes]
    options = {"triton.enable_pdl": True, "fx_graph_cache": False}
    results, (source,) = run_and_get_code(torch.compile(block, options=options), *arguments)
    torch.testing.assert_close(results, block(*arguments), atol=1e-2, rtol=1e-2)
    kernels = source.split("@triton.jit")[1:]
    assert len(kernels) >= 2 and all("gdc_wait" in kernel for kernel in kernels)
    return sum(len(re.findall(r"tl\.(load|store)", k.partition("gdc_wait")[0])) for k in kernels)


def test_every_kernel_waits_first(monkeypatch):
    from quantdock.patching import locate
    from vllm_plugin.patches import INDUCTOR_WAITS

    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("launches overlap from Hopper on")
    owner, name = locate(INDUCTOR_WAITS.target)
    monkeypatch.setattr(owner, name, getattr(owner, name))  # to be put back
    print(f"accesses before the wait, unpatched: {accesses_before_the_wait(256)}")
    INDUCTOR_WAITS.apply()
    assert [accesses_before_the_wait(columns) for columns in (256, 8192)] == [0, 0]
