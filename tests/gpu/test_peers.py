"""The benchmarks' wrappers of vLLM's kernels: a peer must be timed on the right product."""

import pytest
import torch

from quantdock.weight.synthetic import random_weight
from vllm_plugin.peers import HUMMING, MACHETE, MARLIN

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("kernel", "bits"), [(HUMMING, 3), (MARLIN, 4), (MACHETE, 4)])
def test_a_peer_gets_act_order_and_zero_points(kernel, bits):
    pytest.importorskip("vllm")
    if kernel is MACHETE and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("Machete needs Hopper")
    weight = random_weight(256, 512, bits, act_order=True, device="cuda")
    packed, bias = kernel.pack(weight, torch.float16), torch.randn(256, device="cuda").half()
    for tokens in 1, 70:
        x = torch.randn(tokens, 512, device="cuda").half()
        expected = x.float() @ weight.dequantize().T + bias
        result = kernel.multiply(x, packed, weight.layout, bias)
        assert (result - expected).norm() <= 2e-3 * expected.norm()
