"""Inductor's kernels may start early, so each must wait before it touches any memory."""

import re

import pytest
import torch

pytestmark = pytest.mark.gpu


def two_kernels(x, other):
    """The second reads ``other``, which the first does not write, so Inductor would not wait."""
    return other * x.sum(0)


def accesses_before_the_wait(columns):
    from torch._inductor.utils import run_and_get_code

    torch.compiler.reset()
    arguments = [torch.randn(200, columns, device="cuda") for _ in range(2)]
    compiled = torch.compile(two_kernels, options={"triton.enable_pdl": True})
    with torch._inductor.config.patch(force_disable_caches=True):
        result, (source,) = run_and_get_code(compiled, *arguments)
    torch.testing.assert_close(result, two_kernels(*arguments), atol=1e-3, rtol=1e-3)
    kernels = source.split("@triton.jit")[1:]
    assert len(kernels) >= 2 and all("gdc_wait" in kernel for kernel in kernels)
    return sum(len(re.findall(r"tl\.(load|store)", k.partition("gdc_wait")[0])) for k in kernels)


def test_every_kernel_waits_first(monkeypatch):
    from quantdock.hosting.patching import locate
    from vllm_plugin.patches import wait_first

    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("launches overlap from Hopper on")
    owner, name = locate(wait_first.target)
    monkeypatch.setattr(owner, name, getattr(owner, name))  # to be put back
    assert accesses_before_the_wait(256) > 0
    wait_first.apply()
    assert [accesses_before_the_wait(columns) for columns in (256, 8192)] == [0, 0]
