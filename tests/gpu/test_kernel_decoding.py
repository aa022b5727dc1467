"""Attention for a few tokens in one launch, against storing them and then the plain formula."""

import random
from itertools import accumulate

import pytest
import torch

from quantdock.cache import reference
from quantdock.cache.reference import Scoring
from quantdock.kernels.cuda.attention import decoding
from quantdock.kernels.cuda.attention.launches import Batch, NewRows
from quantdock.kernels.cuda.runtime.driver import gpu_at

pytestmark = pytest.mark.gpu

BOUNDS = {torch.float16: 2e-3, torch.bfloat16: 1e-2}


class Step:
    """Each request is a length and its count of new tokens. What none may see is NaN."""

    def __init__(self, requests, heads=2, group=4, size=128, page=16, dtype=torch.float16, spare=0):
        torch.manual_seed(len(requests))
        lengths, counts = zip(*requests, strict=True)
        width, tokens, here = max(lengths) // page + 1, sum(counts) + spare, {"device": "cuda"}
        table = torch.randperm(len(requests) * width, **here).view(-1, width).int()
        rows = torch.full((table.numel(), page, heads, 2 * size), torch.nan, dtype=dtype, **here)
        self.rows, self.pages, self.counts = rows.flatten(0, 1), rows.transpose(1, 2), counts
        every = (table[..., None] * page + torch.arange(page, **here)).flatten(1)
        self.seen = [slots[:length] for slots, length in zip(every, lengths, strict=True)]
        written = [slots[len(slots) - n :] for slots, n in zip(self.seen, counts, strict=True)]
        for slots in self.seen:
            self.rows[slots] = torch.randn_like(self.rows[slots])
        self.rows[torch.cat(written)] = torch.nan
        projected = torch.randn(tokens, heads * (group + 2), size, dtype=dtype, **here)
        self.queries, keys, values = projected.split([heads * group, heads, heads], 1)
        self.queries.mul_(3)
        self.new = NewRows(keys, values, torch.cat([*written, every.new_full((spare,), -1)]))
        lists = ([0, *accumulate(counts)], lengths)
        self.batch = Batch(*(torch.tensor(each, **here).int() for each in lists), table, 1)

    def check(self, scoring=None, longest_query=None):
        scoring = scoring or Scoring(0.1)
        batch = self.batch._replace(longest_query=longest_query or max(self.counts))
        expected, used = self.rows.clone(), sum(self.counts)
        expected[self.new.slots[:used]] = torch.cat(self.new[:2], 2)[:used]
        kernel, output = decoding.Decoding(gpu_at(0), self.pages), torch.empty_like(self.queries)
        arguments, results = (self.pages, batch, scoring, self.new, self.queries, output), []
        assert decoding.takes(*arguments)
        for _ in range(2):
            output.fill_(torch.nan)
            kernel.attend(*arguments)
            results.append(output[:used].clone())
        assert torch.equal(*results) and output[used:].isnan().all()
        torch.testing.assert_close(self.rows, expected, rtol=0, atol=0, equal_nan=True)
        parts = (each[:used].split(self.counts) for each in (self.queries, output))
        for slots, queries, result in zip(self.seen, *parts, strict=True):
            if len(queries):
                cached = expected[slots].transpose(0, 1).chunk(2, 2)
                true = reference.attend(queries.transpose(0, 1), cached, scoring).transpose(0, 1)
                errors = (result - true).norm(dim=2) / true.norm(dim=2)
                assert errors.max() < BOUNDS[result.dtype], (len(slots), errors.max())


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("size", decoding.HEAD_SIZES)
def test_one_request_of_any_length(size, dtype):
    for length in 1, 16, 17, 150, 320, 321, 3000:
        Step([(length, 1)], size=size, dtype=dtype).check()


def test_a_warp_that_takes_over_32_tiles():
    Step([(40000, 1)], heads=32, group=1, size=64).check()


@pytest.mark.parametrize("seed", range(24))
def test_random_batches(seed):
    draw = random.Random(seed)
    group, requests = draw.choice([1, 2, 3, 4, 7, 8, 16]), []
    most = min(draw.choice([1, 4]), 16 // group)
    for _ in range(draw.choice([2, 5, 32]) // most or 1):
        count = draw.randint(1, most)
        requests.append((count + int(2 ** draw.uniform(0, 12)) - 1, count))
    size, heads = draw.choice(decoding.HEAD_SIZES), draw.choice([1, 3, 8])
    sinks = 3 * torch.randn(heads * group, device="cuda").half() if seed % 3 == 0 else None
    scoring = Scoring(size**-0.5, draw.choice([0, 5]), draw.choice([0, 1, 24, 1000]), None, sinks)
    Step(requests, heads, group, size, draw.choice([16, 48, 128])).check(scoring)


def test_a_graph_for_decoding_may_get_padding_and_longer_queries():
    Step([(700, 1), (19, 19), (1000, 5), (0, 0), (0, 0)], spare=4).check(longest_query=1)


def test_a_request_sees_what_another_stores_in_their_shared_prefix():
    step = Step([(32, 3), (34, 2)])
    step.batch.table[1, :2], step.seen[1][:32] = step.batch.table[0, :2], step.seen[0]
    step.check()


def test_it_declines_what_it_cannot_do():
    step = Step([(40, 1)])
    usual = {"pages": step.pages, "batch": step.batch, "scoring": Scoring(1), "new": step.new}
    for change in (
        {"pages": step.pages.view(torch.uint8)},
        {"pages": step.pages[:, :, :8]},
        {"batch": step.batch._replace(causal=False)},
        {"batch": step.batch._replace(longest_query=5)},
        {"scoring": Scoring(1, slopes=torch.ones(8))},
        {"scoring": Scoring(1, sinks=torch.ones(8))},
    ):
        assert not decoding.takes(**usual | change, queries=step.queries, output=step.queries)
