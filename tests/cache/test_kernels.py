"""Every kernel of the low-bit cache against plain torch on the rows that it wrote."""

import random

import pytest
import torch

from quantdock.cache import RECENT_TOKENS
from quantdock.cache.reference import Scoring
from quantdock.cache.rows import round_trip
from quantdock.kernels.cuda.attention import launches
from quantdock.kernels.cuda.attention.launches import CudaCache
from tests.cache.server import Heads, Server, error, last

QUICK = [(4, 64, 3), (3, 128, 4)]
SHAPES = [
    pytest.param(bits, size, group, marks=[] if (bits, size, group) in QUICK else pytest.mark.slow)
    for bits in (4, 3, 2)
    for size, group in ((64, 3), (128, 4), (256, 2), (96, 1), (32, 7), (128, 20))
]


def small(kernel, scoring=None, **options):
    return Server(kernel, 4, Heads(2, 3, 64), scoring, **options)


@pytest.mark.parametrize(("bits", "size", "group"), SHAPES)
def test_prompts_chunks_and_decoding_in_one_batch(kernel, bits, size, group):
    server = Server(kernel, bits, Heads(2, group, size), tiles=1 + bits % 2)
    server.check(server.step({"long": 70, "short": 1}))
    server.check(server.step({"short": 1, "long": 3, "new": 17}, padding=2))
    server.check(server.step({"long": 1, "short": 1, "new": 1}, padding=1))
    for stored, true, mapping in zip(
        *(server.stored("long"), server.true("long")), server.maps, strict=True
    ):
        expected = round_trip(true, mapping, bits)
        assert (stored - true).norm() < 1.03 * (expected - true).norm()
        assert (stored - expected).norm(dim=-1).median() < 0.1 * (expected - true).norm(
            dim=-1
        ).median()


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 3, 2])
def test_bfloat16_beyond_the_range_of_float16(kernel, bits):
    if hasattr(kernel, "gpu") and kernel.gpu.capability < 80:
        pytest.skip("it has no bfloat16")
    heads = Heads(2, 4, 128, bias=1)
    heads.spreads[1] *= 1e6
    server = Server(kernel, bits, heads, dtype=torch.bfloat16)
    server.check(server.step({"a": 50}))
    server.check(server.step({"a": 1}))


SCORINGS = {
    "soft cap": Scoring(0.125, soft_cap=5.0),
    "window": Scoring(0.125, window=37),
    "window within the copies": Scoring(0.125, window=5),
    "sinks": Scoring(0.02, sinks=torch.linspace(-2, 4, 6)),
    "alibi": Scoring(0.125, slopes=torch.linspace(0.01, 0.3, 6)),
}


@pytest.mark.parametrize("name", SCORINGS)
def test_scores(kernel, name):
    server = Server(kernel, 4, Heads(2, 3, 64, bias=1), SCORINGS[name])
    results = server.step({"a": 75})
    server.check(results)
    server.check(server.step({"a": 1}))
    server.scoring = Scoring(SCORINGS[name].scale)
    server.rewind("a", 75)
    assert error(results["a"][1], server.expected("a", results["a"][0]), server) > 0.1


def test_a_window_never_reads_the_blocks_that_it_has_left(kernel):
    server = small(kernel, Scoring(0.125, window=20))
    server.step({"a": 70})
    server.pages[server.blocks["a"][: 48 // server.block_size]] = 255
    queries, output = server.step({"a": 1})["a"]
    server.pages[server.blocks["a"][: 48 // server.block_size]] = 0
    server.check({"a": (queries, output)})


def test_tokens_that_see_ahead(kernel):
    server = small(kernel)
    server.check(server.step({"a": 40}, causal=False), seen=torch.ones(40, 40, dtype=torch.bool))
    ends = torch.arange(41, 71)
    ends[5:25] = 65  # an image
    server.check(server.step({"a": 30}, ends=ends), seen=torch.arange(70) < ends[:, None])


def test_one_long_request_among_many_short_ones(kernel):
    server = small(kernel, copies=4096)
    lengths = {request: 1 + request % 3 for request in range(35)} | {17: 90}
    server.step(lengths)
    server.check(server.step(dict.fromkeys(lengths, 1)))


def test_a_context_that_takes_a_warp_many_rounds(kernel):
    if kernel.device.type == "cuda":
        kernel.gpu = kernel.gpu._replace(multiprocessors=1)
    elif hasattr(kernel, "gpu"):
        pytest.skip("too slow to emulate")
    server = small(kernel, blocks=256)
    server.step({"a": 3500})
    server.check(server.step({"a": 2}))


@pytest.mark.parametrize("which", range(2))
def test_every_size_of_block(cuda_kernel, which, monkeypatch):
    server = small(cuda_kernel)
    server.step({"a": 90, "b": 3, "c": 40})
    schedule = launches.schedules_for(server.layout, cuda_kernel.gpu)[which]
    monkeypatch.setattr(launches, "choose_schedule", lambda *_: schedule)
    server.check(server.step({"a": 1, "b": 4, "c": 1}, padding=1))


@pytest.mark.parametrize("copies", [1, 7])
def test_lost_copies_cost_only_accuracy(kernel, copies):
    server = small(kernel, copies=copies)
    server.step({"a": 50})
    server.step({"b": 50})  # takes every copy
    server.check(server.step({"a": 1}), copied=last(1, 51))


def test_a_page_from_a_connector_never_gets_the_copies_of_the_rows_that_were_there(kernel):
    sender, receiver = small(kernel), small(kernel)
    receiver.heads.generator.manual_seed(1)
    sender.step({"a": 40})
    receiver.step({"a": 40})
    receiver.pages[receiver.blocks["a"]] = sender.pages[sender.blocks["a"]]
    receiver.history = sender.history
    receiver.check(receiver.step({"a": 1}), copied=last(1, 41))


def test_a_prefix_that_is_shared_in_the_step_that_computes_it(kernel):
    server = small(kernel)
    server.check(server.step({"a": 64, "b": 1}, forks={"b": "a"}))


def test_rows_that_a_draft_stores_apart_from_attention(cuda_kernel):
    server = small(cuda_kernel)
    server.step({"a": 20})
    with_attention = server.stored("a")
    server.pages.fill_(255)
    _, new = cuda_kernel.arguments(server)
    CudaCache(server.state, cuda_kernel.gpu).write(server.pages, new)
    assert all(map(torch.equal, server.stored("a"), with_attention))
    server.check(server.step({"a": 1}), copied=last(1, 21))


def test_a_rejected_draft_leaves_no_trace(kernel):
    server = small(kernel)
    server.step({"a": 40})
    server.step({"a": 5})
    server.rewind("a", 41)
    for _ in range(3):
        server.check(server.step({"a": 1}))


def test_tickets_start_again_without_two_writers_meeting(kernel):
    server = small(kernel, copies=45)
    server.state.tickets.fill_(2**31 // 45 * 45 - 20)
    server.step({"a": 40})
    server.check(server.step({"a": 1}))


def test_a_layer_that_shares_another_layers_pages(kernel):
    server = small(kernel)
    queries, _ = server.step({"a": 60})["a"]
    before, output = server.pages.clone(), torch.empty_like(server.inputs[0]).contiguous()
    kernel.step(server, output, writes=False)
    assert torch.equal(server.pages, before)
    server.check({"a": (queries, output.cpu().transpose(0, 1))}, copied=last(RECENT_TOKENS, 60))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 9))]
)
def test_any_sequence_of_steps(kernel, seed):
    draw = random.Random(seed)
    window = draw.choice([0, 0, 24, 50])
    server = small(kernel, Scoring(0.125, window=window), tiles=draw.choice([1, 3]))
    for _ in range(5):
        requests = draw.sample(range(5), draw.randint(1, 4))
        counts = {request: draw.choice([1, 1, 2, 5, 16, 33]) for request in requests}
        server.check(server.step(counts, padding=draw.randint(0, 2)))


@pytest.mark.parametrize(("bits", "size", "group"), SHAPES[:1] + SHAPES[7:10] + SHAPES[-3:-2])
def test_expanding_for_a_long_prompt(cuda_kernel, bits, size, group):
    server = Server(cuda_kernel, bits, Heads(2, group, size))
    server.step({"a": 45, "b": 9})
    server.step({"a": 5, "b": 3})
    device, wanted = cuda_kernel.device, {"a": 43, "b": 12}
    expanded = torch.full((2, 60, 2, size), torch.nan, dtype=server.dtype, device=device)
    starts = torch.tensor([0, 43, 55], dtype=torch.int32, device=device)
    cache = CudaCache(server.state, cuda_kernel.gpu)
    cache.expand(server.pages, *cuda_kernel.arguments(server), starts, 55, expanded)
    assert expanded[:, 55:].isnan().all()
    parts = expanded[:, :55].cpu().float().transpose(1, 2).split([43, 12], 2)
    for (request, count), found, new in zip(wanted.items(), parts, (5, 3), strict=True):
        stored, true = (
            torch.stack(get(request))[:, :, -count:] for get in (server.stored, server.true)
        )
        old = max(0, count - new - RECENT_TOKENS)
        assert torch.equal(found[:, :, -new:], true[:, :, -new:])
        torch.testing.assert_close(found[:, :, :old], stored[:, :, :old], atol=0.04, rtol=0)
        torch.testing.assert_close(found[:, :, old:], true[:, :, old:], atol=0.12, rtol=0)
