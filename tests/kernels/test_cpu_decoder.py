"""Native attention, the fused decoder layer and the 16-bit head, against plain torch in float64."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from quantdock.errors import QuantdockError
from quantdock.kernels.cpu import EXACT
from quantdock.kernels.cpu.attention import Batch, Scoring, attend, pages, write_cache
from quantdock.kernels.cpu.decoder import Decoder, Norm, Norms, Part, Tokens
from quantdock.kernels.cpu.dense import multiply_dense, narrow
from quantdock.weight.sharding import cut_outputs
from quantdock.weight.synthetic import random_weight
from tests.kernels import cpu_targets
from tests.kernels.test_cpu_kernel import DTYPES, inputs

isa = cpu_targets.isa
pytestmark = pytest.mark.usefixtures("isa")


class Requests:
    """Requests of (new tokens, length) in shuffled blocks of a cache that starts out as NaN."""

    def __init__(self, sizes, cached_heads, head_size, block_size=32, dtype=torch.float32):
        self.counts, self.lengths = torch.tensor(sizes).T
        width = -(-int(self.lengths.max()) // block_size)
        order = torch.randperm(len(sizes) * width, generator=torch.Generator().manual_seed(0))
        self.table = order.view(-1, width)
        shape = len(order), cached_heads, block_size, 2 * head_size
        self.cache = torch.full(shape, torch.nan, dtype=dtype)
        self.starts = functional.pad(self.counts.cumsum(0), (1, 0))
        places = (self.table[..., None] * block_size + torch.arange(block_size)).flatten(1)
        self.slots = [row[:length] for row, length in zip(places, self.lengths, strict=True)]

    def batch(self, causal=True):
        return Batch(self.starts, self.lengths, self.table, causal)


def plain_attention(q, k, v, scale, causal=True, soft_cap=0, window=0, slopes=None, sinks=None):
    """One request; all are [positions, heads, head size], and the queries are the last ones."""
    k, v = (part.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    if soft_cap:
        scores = (scores / soft_cap).tanh() * soft_cap
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    if slopes is not None:
        scores -= slopes[:, None, None] * behind.abs()
    scores[:, (behind < 0) & causal | (behind.abs() >= (window or len(k)))] = -torch.inf
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(k)], v).flatten(1)


request_sizes = st.tuples(st.sampled_from([0, 1, 1, 3, 40]), st.integers(1, 150), st.booleans())


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    drawn=st.lists(request_sizes, min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (2, 2), (6, 2), (7, 1)]),
    size=st.sampled_from([6, 16, 24, 64]),
    block_size=st.sampled_from([16, 32, 128]),
    dtype=st.sampled_from(DTYPES),
    soft_cap=st.sampled_from([0, 2.0]),
    window=st.sampled_from([0, 1, 7, 70]),
    extras=st.sets(st.sampled_from(["slopes", "sinks"])),
)
def test_attention_matches(drawn, heads, size, block_size, dtype, soft_cap, window, extras):
    sizes = [(new, max(new, length)) for new, length, _ in drawn]
    causal = torch.tensor([flag for *_, flag in drawn])
    requests = Requests(sizes, heads[1], size, block_size, dtype)
    options = {"soft_cap": soft_cap, "window": window}
    options |= {name: inputs(heads[0], seed=len(name)).abs() / 4 for name in extras}
    queries = (3 * inputs(sum(new for new, _ in sizes), heads[0], size)).to(dtype)
    wanted = []
    for i, (q, slots) in enumerate(
        zip(queries.split(requests.counts.tolist()), requests.slots, strict=True)
    ):
        k, v = inputs(2, len(slots), heads[1], size, seed=i + 1).to(dtype)
        write_cache(requests.cache, slots, k.flatten(1), v.flatten(1))
        wanted.append(plain_attention(q, k, v, size**-0.5, bool(causal[i]), **options))
    output = torch.empty(len(queries), heads[0] * size)
    scoring = Scoring(size**-0.5, **options)
    attend(requests.cache, requests.batch(causal), scoring, queries.flatten(1), output)
    torch.testing.assert_close(output, torch.cat(wanted).float(), rtol=0, atol=2e-5)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=5), st.integers(0, 40))
def test_the_tokens_of_an_image_see_each_other(runs, cached):
    """Runs of text and of image tokens take turns, after some that are cached."""
    count, (q, k, v) = sum(runs), inputs(3, cached + sum(runs), 2, 16)
    stops = cached + torch.tensor(runs).cumsum(0)
    ends = (stops * (torch.arange(len(runs)) % 2)).repeat_interleave(torch.tensor(runs))
    requests, output = Requests([(count, cached + count)], 2, 16), torch.empty(count, 32)
    write_cache(requests.cache, requests.slots[0], k.flatten(1), v.flatten(1))
    batch = Batch(requests.starts, requests.lengths, requests.table, True, ends.int())
    attend(requests.cache, batch, Scoring(0.25), q[cached:].flatten(1), output)
    for token, end in enumerate(ends.tolist(), cached):
        seen = max(end, token + 1)
        wanted = plain_attention(q[token, None], k[:seen], v[:seen], 0.25)[0]
        torch.testing.assert_close(output[token - cached], wanted.float(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("soft_cap", [0, 30.0])
def test_a_broken_key_spoils_the_queries_that_see_it(soft_cap):
    requests, (q, k, v) = Requests([(5, 5)], 1, 16), inputs(3, 5, 16)
    k[3, 2] = torch.nan
    write_cache(requests.cache, requests.slots[0], k, v)
    attend(requests.cache, requests.batch(), Scoring(0.25, soft_cap), q, output := q * 0)
    assert output[:3].isfinite().all()
    assert output[3:].isnan().all()


def test_a_negative_slot_writes_nothing():
    cache = torch.zeros(2, 1, 16, 32)
    write_cache(cache, torch.tensor([-1]), *inputs(2, 1, 16))
    assert not cache.any()


def test_attention_refuses_what_lies_outside_its_arrays():
    requests, x = Requests([(2, 40)], 1, 16), inputs(2, 16)
    starts, lengths, table = requests.starts, requests.lengths, requests.table
    for message, (*arrays, queries) in {
        "outside the batch": (starts + 1, lengths, table, x),
        "longer than its block table": (starts, lengths + 30, table, x),
        "outside the cache": (starts, lengths, table + 1, x),
        "number of requests": (starts[:1], lengths, table, x),
        "whole number of heads": (starts, lengths, table, inputs(2, 24)),
    }.items():
        with pytest.raises(QuantdockError, match=message):
            attend(requests.cache, Batch(*arrays, True), Scoring(1), queries, queries.clone())
    for message, slots in {"outside the cache": [0, 64], "needs a cache slot": [0]}.items():
        with pytest.raises(QuantdockError, match=message):
            write_cache(requests.cache, torch.tensor(slots), x, x)


def plain_layer(x, weights, biases, norms, cos, sin, gelu, scale):
    def project(index, values):
        return values @ weights[index].dequantize().double().T + biases[index]

    def normalize(norm, values):
        if norm.gains is None:
            return values
        return functional.rms_norm(values, norm.gains.shape, norm.gains.double(), norm.epsilon)

    def rotate(values):
        half = cos.shape[1]
        low, high, rest = values.tensor_split([half, 2 * half], 2)
        c, s = cos[:, None], sin[:, None]
        return torch.cat([low * c - high * s, high * c + low * s, rest], 2)

    heads = project(0, normalize(norms.before_attention, x)).unflatten(1, (8, -1))
    q, k, v = heads.split([4, 2, 2], 1)
    q, k = rotate(normalize(norms.query, q)), rotate(normalize(norms.key, k))
    x = x + normalize(norms.after_attention, project(1, plain_attention(q, k, v, scale)))
    gate, up = project(2, normalize(norms.before_mlp, x)).chunk(2, 1)
    gate = functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)
    return x + normalize(norms.after_mlp, project(3, gate * up))


@pytest.mark.parametrize(("gemma", "hidden", "half"), [(False, 64, 12), (True, 70, 5)])
def test_a_fused_layer_matches_over_a_prompt_and_a_decode_step(gemma, hidden, half):
    size, inner, tokens = 24, 83, 38
    shapes = (8 * size, hidden), (hidden, 4 * size), (2 * inner, hidden), (hidden, inner)
    weights = [random_weight(*shape, 4, 32, seed=i) for i, shape in enumerate(shapes)]
    biases = [inputs(shape[0], seed=i) for i, shape in enumerate(shapes)]
    widths = (hidden, size, size, hidden, hidden, hidden) if gemma else (hidden, 0, 0, 0, hidden, 0)
    norms = Norms(
        *(Norm(1 + inputs(n, seed=i) / 3, 0.1) if n else Norm() for i, n in enumerate(widths))
    )

    def in_parts(weight, bias, *cuts):
        spans = pairwise([0, *cuts, len(bias)])
        return [
            Part(EXACT, *EXACT.pack(cut_outputs(weight, *span), torch.float32), bias[slice(*span)])
            for span in spans
        ]

    cuts = [(4 * size, 6 * size), (), (inner,), ()] if gemma else [()] * 4
    projections = [in_parts(*each, *at) for *each, at in zip(weights, biases, cuts, strict=True)]
    decoder = Decoder(*projections, norms, Scoring(0.2), gemma)

    x, other = inputs(2, tokens, hidden)
    cos, sin = inputs(tokens, half).cos(), inputs(tokens, half).sin()
    stream, pending, requests = x * 0, x * 0, Requests([(tokens, tokens)], 2, size)
    for span in slice(0, tokens - 1), slice(tokens - 1, tokens):
        starts, lengths = torch.tensor([0, span.stop - span.start]), torch.tensor([span.stop])
        place = requests.slots[0][span], Batch(starts, lengths, requests.table, True)
        step = Tokens(*place, cos[span], sin[span])
        before = ((x - other)[span], other[span]) if gemma else (x[span], None)
        after = stream[span], pending[span] if gemma else None
        decoder.step(pages(requests.cache), step, before, after)
    wanted = plain_layer(x.double(), weights, biases, norms, cos, sin, gemma, 0.2)
    torch.testing.assert_close(stream + pending, wanted.float(), rtol=1e-4, atol=1e-4)
    with pytest.raises(QuantdockError, match="rotary tables"):
        decoder.step(pages(requests.cache), Tokens(*place, cos, sin), before, after)
    with pytest.raises(QuantdockError, match="layer's width"):
        decoder.step(pages(requests.cache), step, (x[span, 1:], None), after)
    for message, parts in {"one to three": 4, "do not fit each other": 2}.items():
        with pytest.raises(QuantdockError, match=message):
            wrong = replace(decoder, down=decoder.down * parts)
            wrong.step(pages(requests.cache), step, before, after)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("tokens", [0, 1, 2, 7, 50])
def test_a_narrowed_head_gives_the_same_logits(dtype, tokens):
    weight, x, bias = inputs(37, 48).to(dtype).float(), inputs(tokens, 48), inputs(37)
    narrowed = narrow(weight)
    assert narrowed.dtype == dtype
    wanted = functional.linear(x, weight, bias)
    torch.testing.assert_close(multiply_dense(x, narrowed, bias), wanted, rtol=0, atol=2e-5)


def test_a_head_that_needs_all_its_bits_is_not_narrowed():
    weight = inputs(3000, 16).bfloat16().float()
    weight[-1, -1] = 1 + 2**-20
    assert narrow(weight) is None
