"""The policy and the bookkeeping. tests/gpu/test_offload.py holds the kernels to them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantdock.errors import QuantdockError
from quantdock.offload.budget import fewest_slots
from quantdock.offload.cache import FEWEST_STREAMED
from quantdock.offload.records import Records
from tests.offload.caches import assert_consistent, cache_of, routing


def step(cache, choose):
    """Hits, misses and bytes of one pass through the layers."""
    before = cache.counts
    for layer in range(len(cache.numbers)):
        cache.bring(layer, choose(layer).int())
    return [new - old for old, new in zip(before, cache.counts, strict=True)][:3]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=5), st.integers(0, 9), st.data())
def test_the_chosen_are_in_their_slots_in_any_order_of_layers(counts, spare, data):
    cache, generator = cache_of(counts, fewest_slots(counts) + spare), torch.Generator()
    visit = st.tuples(st.integers(0, len(counts) - 1), st.sampled_from([0, 1, 5, FEWEST_STREAMED]))
    for layer, tokens in data.draw(st.lists(visit, max_size=25)):
        experts = routing(tokens, counts[layer] + 1, 2, generator)[0]  # one of them is unknown
        cache.bring(layer, experts)
        assert_consistent(cache, layer, experts)


def test_counts():
    cache = cache_of([4, 4], 8)
    assert step(cache, lambda _: torch.tensor([[0, 1], [1, -1]])) == [0, 4, 4 * 128]
    assert step(cache, lambda _: torch.tensor([[1, 2]])) == [2, 2, 2 * 128]


def test_the_expert_of_the_lowest_score_goes_whichever_its_layer():
    cache = cache_of([2, 2, 2], 4)
    for layer, experts in (0, [0]), (0, [0]), (0, [1]), (0, [1]), (1, [0, 0, 0, 1]), (2, [0]):
        cache.bring(layer, torch.tensor(experts, dtype=torch.int32)[:, None])
    assert sorted(cache.table.owners.tolist()) == [0, 1, 2, 4]


def test_steps_wider_than_the_cache_still_hit_its_share():
    """Where evicting the least recently used would hit nothing."""
    cache, generator = cache_of([32] * 24, 192), torch.Generator().manual_seed(0)
    steps = [
        step(cache, lambda _: torch.randint(32, (8, 2), generator=generator)) for _ in range(40)
    ]
    hits, misses, _ = torch.tensor(steps[25:]).sum(0)  # once the scores have stopped rising
    assert hits / (hits + misses) > 0.21


def test_a_long_prompt_fetches_only_what_is_missing_and_leaves_the_favourites():
    cache = cache_of([16] * 8, 2 * 16 + 8 * 2)
    favourites, everything = torch.tensor([[3, 9]]), torch.arange(FEWEST_STREAMED)[:, None] % 16
    for _ in range(3):
        step(cache, lambda _: favourites)
    assert step(cache, lambda _: everything) == [0, 0, 8 * 14 * 128]
    assert step(cache, lambda _: favourites) == [16, 0, 0]


def test_a_long_prompt_has_the_next_layer_come_early():
    cache = cache_of([6, 6, 6], 12)
    for layer in 0, 1:
        cache.bring(layer, torch.arange(FEWEST_STREAMED, dtype=torch.int32)[:, None] % 6)
    assert sorted(cache.table.owners.tolist()) == list(range(6, 18))


def test_new_favourites_replace_old_ones():
    cache = cache_of([8] * 6, 24)
    for favourites in torch.arange(8).view(2, 1, 4):
        steps = [step(cache, lambda _, chosen=favourites: chosen) for _ in range(100)]
    assert steps[20] == [24, 0, 0]


def test_clearing_forgets_the_slots_and_keeps_the_counts():
    cache = cache_of([4, 4], 8)
    step(cache, lambda _: torch.tensor([[0]]))
    for tensor in cache.table:  # as after a deep sleep
        tensor.fill_(77)
    cache.clear()
    assert step(cache, lambda _: torch.tensor([[0]])) == [0, 2, 256] and cache.counts.misses == 4
    assert_consistent(cache)


def test_too_few_slots_are_refused():
    with pytest.raises(QuantdockError, match="needs 9 slots, not 8"):
        cache_of([2, 4, 5], 8)


def test_records_hold_each_stack_aligned_and_nothing_more():
    stacks = [torch.randn(5, 3, 7), torch.empty(5, 2, 0).half(), torch.arange(5 * 64).view(5, 64)]
    records = Records(stacks)
    assert records.rows.shape == (5, 128 + 512)
    assert all(map(torch.equal, records.views(records.rows), stacks))
