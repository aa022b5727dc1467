"""The patch that makes Inductor's kernels wait, on the source that this torch writes.

tests/gpu/test_overlap.py runs such kernels.
"""

import ast
import re

import pytest
import torch

from quantdock.hosting.patching import locate

pytest.importorskip("triton")


def kernels_of(function, monkeypatch):
    """Inductor writes the same Triton for a CPU, which then has nothing to compile it with."""
    from torch._inductor import config
    from torch._inductor.codegen.triton import TritonKernel, TritonScheduling
    from torch.utils import _triton

    sources = []
    monkeypatch.setattr(TritonKernel, "_enable_pdl_codegen", staticmethod(lambda: True))
    monkeypatch.setattr(_triton, "triton_hash_with_backend", lambda: "")
    monkeypatch.setattr(
        TritonScheduling, "define_kernel", lambda _, source, *__: sources.append(source) or "kernel"
    )
    torch.compiler.reset()
    settings = config.patch(cpu_backend="triton", force_disable_caches=True)
    with settings, pytest.raises(Exception, match="'kernel' is not defined"):
        torch.compile(function)(torch.randn(200, 256), torch.randn(200, 256))
    return [source.partition("@triton.jit")[2].replace("Placeholder.", "") for source in sources]


def early_accesses(kernels):
    return sum(len(re.findall(r"tl\.(load|store)", k.partition("gdc_wait")[0])) for k in kernels)


@pytest.mark.slow
def test_no_kernel_touches_memory_before_it_waits(monkeypatch):
    from vllm_plugin.patches import wait_first

    def two_kernels(x, other):
        return other * x.sum(0)

    owner, name = locate(wait_first.target)
    monkeypatch.setattr(owner, name, getattr(owner, name))  # to be put back
    assert early_accesses(kernels_of(two_kernels, monkeypatch)) > 0
    wait_first.apply()
    kernels = kernels_of(two_kernels, monkeypatch)
    assert len(kernels) >= 2 and early_accesses(kernels) == 0
    for kernel in kernels:  # and it waits outside any loop or branch
        statements = map(ast.unparse, ast.parse(kernel).body[0].body)
        assert "tl.extra.cuda.gdc_wait()" in statements
        admits_first = kernel.index("gdc_launch_dependents") < kernel.index("gdc_wait")
        assert admits_first == (kernel is kernels[-1])
