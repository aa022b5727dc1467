"""The benchmarks' wrappers of vLLM's kernels: a peer must be timed on the right product."""

import pytest
import torch

from quantdock.weight.synthetic import random_weight
from vllm_plugin.peers import humming, machete, marlin

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("peer", "bits"), [(humming, 3), (marlin, 4), (machete, 4)])
def test_a_peer_gets_zero_points_and_refuses_act_order(peer, bits):
    pytest.importorskip("vllm")
    if peer is machete and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("Machete needs Hopper")
    weight = random_weight(256, 512, bits, device="cuda")
    run, tensors = peer(weight, torch.float16)
    for tokens in 1, 64:
        x = torch.randn(tokens, 512, device="cuda").half()
        expected = x.float() @ weight.dequantize().T
        assert (run(x, tensors) - expected).norm() <= 2e-3 * expected.norm()
    with pytest.raises(ValueError, match="plain inputs"):
        peer(random_weight(256, 512, bits, act_order=True, device="cuda"), torch.float16)
