"""Which graphs get their activation fused. tests/gpu/test_kernel_gated.py runs the CUDA kernel."""

import pytest
import torch
from torch.nn.functional import gelu, silu

from quantdock.kernels.reference import ReferenceKernel
from quantdock.layers.linear import QuantLinear
from quantdock.weight.synthetic import random_weight
from vllm_plugin.speed.fusion import fuse_gates

HALF = 32


def chunks(y, x):
    gate, up = y.chunk(2, -1)
    return up * torch.nn.SiLU()(gate)


def overwrites_the_inputs(y, x):
    x.zero_()
    return silu(y[:, :HALF]) * y[:, HALF:]


def clamps_in_place(y, x):
    gate, up = y.split(HALF, 1)
    up.clamp_(max=0.1)
    return silu(gate) * up


def reads_the_gate_again(y, x):
    gate = silu(y[:, :HALF])
    return gate * y[:, HALF:] + gate


FUSED = {
    "silu": lambda y, x: silu(y[..., : y.shape[-1] // 2]) * y[..., y.shape[-1] // 2 :],
    "gelu": lambda y, x: gelu(y[:, :HALF]) * y[:, HALF:],
    "gelu_tanh": lambda y, x: gelu(y[:, :HALF], approximate="tanh") * y[:, -HALF:],
    "chunks": chunks,
    "a_batch_of_one": lambda y, x: chunks(y.view(1, len(x), -1), x),
    "overwrites_the_inputs": overwrites_the_inputs,
}
LEFT = {
    "gate_last": lambda y, x: silu(y[:, HALF:]) * y[:, :HALF],
    "one_half_twice": lambda y, x: silu(y[:, :HALF]) * y[:, :HALF],
    "interleaved": lambda y, x: silu(y[:, ::2]) * y[:, 1::2],
    "quarters": lambda y, x: silu(y[:, :16]) * y[:, HALF:48],
    "first_token": lambda y, x: silu(y[:1, :HALF]) * y[:, HALF:],
    "another_function": lambda y, x: y[:, :HALF].relu() * y[:, HALF:],
    "another_tensor": lambda y, x: silu(y[:, :HALF]) * x[:, HALF:],
    "adapter": lambda y, x: chunks(y + x, x),
    "reads_the_product_again": lambda y, x: chunks(y, x) + y[:, :1],
    "reads_the_gate_again": reads_the_gate_again,
    "clamps_in_place": clamps_in_place,
    "broadcast": lambda y, x: silu(y[None, :, :HALF]) * y[:, None, HALF:],
    "half_rows": lambda y, x: chunks(y.view(-1, HALF), x),
    "columns_in_another_order": lambda y, x: chunks(y[:, torch.arange(2 * HALF).flip(0)], x),
    "columns_from_a_list": lambda y, x: chunks(y[:, [*range(1, 2 * HALF), 0]], x),
    "tokens_in_another_order": lambda y, x: chunks(y[x[:, 0].argsort()], x),
    "a_number": lambda y, x: silu(y[:, :HALF]) * 2,
}


def fused_in(after):
    """How many were fused. The results must not change."""
    weight, counts = random_weight(2 * HALF, 2 * HALF, 4, 32), []
    layer = QuantLinear([weight], torch.randn(2 * HALF), dtype=torch.float32, kernel="reference")

    def backend(module, inputs):
        counts.append(fuse_gates(module, 8))
        assert ("quantdock.gated" in module.code) == bool(counts[-1])
        return module

    def mlp(x):
        return after(layer(x), x)

    torch.compiler.reset()
    compiled = torch.compile(mlp, backend=backend, fullgraph=True)
    for tokens in 5, 11:
        x = torch.randn(tokens, 2 * HALF)
        torch._dynamo.mark_dynamic(copy := x.clone(), 0)
        with torch.no_grad():
            torch.testing.assert_close(compiled(copy), mlp(x))
    [count] = counts
    return count


@pytest.mark.parametrize("name", [*FUSED, *LEFT])
def test_only_an_activation_of_the_two_halves_is_fused(name, monkeypatch):
    monkeypatch.setattr(ReferenceKernel, "fuses_gate", lambda *_: True)
    assert fused_in((FUSED | LEFT)[name]) == (name in FUSED)


def test_a_kernel_that_does_not_ask_for_it_keeps_its_graph():
    assert fused_in(FUSED["silu"]) == 0
