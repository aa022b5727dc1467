"""The CPU's reading of the GPU's tiles, against float64, and the thread that serves it."""

from dataclasses import replace

import pytest
import torch

from quantdock.errors import QuantdockError
from quantdock.kernels import kernel_named
from quantdock.kernels.activation import Activation
from quantdock.kernels.cpu import gpu_experts
from quantdock.layers import experts as layers
from quantdock.layers.experts import Expert, QuantExperts
from quantdock.offload.cpu_worker import COMPUTED, STOPS, CpuWorker, Mailbox
from quantdock.offload.records import Records
from quantdock.weight import FP8, MXFP4, NVFP4
from quantdock.weight.sharding import cut_outputs
from quantdock.weight.synthetic import random_float_weight, random_weight
from tests.kernels.cpu_targets import isa  # noqa: F401
from tests.layers.dense_experts import expected_output
from tests.offload.caches import routing

CPU, SILU = torch.device("cpu"), Activation()


@pytest.fixture(autouse=True)
def gpu_layout(monkeypatch):
    monkeypatch.setattr(layers, "choose_kernel", lambda *_, **__: kernel_named("cuda"))


def expert_of(seed, hidden=352, inner=160, gated=True, decoding=None, scale_type=None, **kind):
    def draw(*shape):
        if decoding:
            return random_float_weight(*shape, decoding, seed=seed)
        weight = random_weight(*shape, seed=seed, **kind)
        return replace(weight, scales=weight.scales.to(scale_type)) if scale_type else weight

    first, generator = draw(2 * inner, hidden), torch.Generator().manual_seed(seed)
    matrices = (
        cut_outputs(first, 0, inner),
        cut_outputs(first, inner, 2 * inner),
        draw(hidden, inner),
    )
    biases = [torch.randn(n, generator=generator).bfloat16() for n in (inner, inner, hidden)]
    expert = Expert(*matrices, *biases)
    return expert if gated else expert._replace(gate=None, gate_bias=None)


def stacks_of(members, activation=SILU):
    (group,) = QuantExperts(members, dtype=torch.bfloat16, activation=activation).groups
    return [product.stack for product in group.products]


def described(members, activation=SILU):
    stacks = stacks_of(members, activation)
    assert gpu_experts.can_read(stacks, activation)
    records = Records([tensor for stack in stacks for tensor in stack.tensors[:2]])
    return gpu_experts.describe(records.rows, records.offsets, stacks, activation)


def answered(layer, x, ids, weights):
    mailbox = Mailbox.empty(x.shape[1], x.dtype, CPU)
    mailbox.result.fill_(torch.nan)
    mailbox.post(0, x, ids, weights)
    mailbox.header[STOPS] = 1
    mailbox.serve([layer], 2)
    return mailbox.result[: len(x)]


def check(activation=SILU, dtype=torch.bfloat16, **kind):
    members, generator = [expert_of(seed, **kind) for seed in range(4)], torch.Generator()
    x = torch.randn(6, members[0].up.in_features, generator=generator).to(dtype)
    x[1, 5] = 3000  # an outlier coarsens only its three neighbours
    ids, weights = routing(6, 4, 3, generator)
    ids[2] = -1
    found = answered(described(members, activation), x, ids, weights)
    expected = expected_output(members, activation, x, ids, weights)
    assert ((found - expected).norm(dim=1) <= 3e-4 * expected.norm(dim=1)).all()


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(
    "kind",
    [
        {"hidden": 328, "inner": 200},
        {"hidden": 328, "inner": 200, "gated": False, "group_size": -1},
        {"group_size": 64, "symmetric": True, "dtype": torch.float16},
        {"group_size": 32, "scale_type": torch.float32},
        {"group_size": 32, "scale_type": torch.bfloat16, "symmetric": True},
        {"decoding": MXFP4, "activation": Activation("silu", 0.7, 1.702, 1.0)},
        {"decoding": NVFP4, "activation": Activation("gelu_tanh")},
        {"gated": False, "activation": Activation("relu2")},
    ],
    ids=str,
)
def test_every_format_that_it_reads(kind):
    check(**kind)


@pytest.mark.parametrize(
    "kind",
    [{"bits": 3}, {"bits": 8}, {"group_size": 16}, {"act_order": True}, {"decoding": FP8}],
    ids=str,
)
def test_the_others_are_left_to_the_link(kind):
    assert not gpu_experts.can_read(stacks_of([expert_of(0, 256, 128, **kind)]), SILU)


def test_what_is_not_a_number_stays_in_its_token():
    x, ids = torch.ones(2, 352), torch.zeros(2, 1, dtype=torch.int32)
    x[0, 7] = torch.nan
    found = answered(described([expert_of(0)]), x, ids, torch.ones(2, 1))
    assert found[0].isnan().all() and found[1].isfinite().all()


def test_records_that_are_too_short_are_refused():
    fields, held = described([expert_of(0)])
    short = gpu_experts.GpuLayer((*fields[:2], fields[2] - 256, *fields[3:]), held)
    with pytest.raises(QuantdockError, match="does not fit in its record"):
        answered(short, torch.ones(1, 352), torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1))


def test_the_thread_answers_for_each_layer_until_it_is_dropped():
    members = [[expert_of(3 * layer + i) for i in range(3)] for layer in range(2)]
    mailbox = Mailbox.empty(352, torch.float32, CPU)
    worker = CpuWorker([described(each) for each in members], mailbox, 2, CPU)
    ids, thread = torch.tensor([[2, 0], [0, -1]], dtype=torch.int32), worker._thread
    for layer in 1, 0, 1:
        worker.seconds_for(layer, ids)
        expected = expected_output(members[layer], SILU, mailbox.x[:2], ids, torch.ones(2, 2))
        torch.testing.assert_close(mailbox.result[:2].double(), expected, atol=2e-3, rtol=0)
    assert mailbox.header[COMPUTED] == 6
    del worker
    assert not thread.is_alive()
