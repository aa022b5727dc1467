"""How a step's long chunks are shared out for FlashAttention."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

prompts = pytest.importorskip("vllm_plugin.attention.prompts")

REQUESTS = st.lists(
    st.tuples(st.sampled_from([1, 4, 64, 65, 200]), st.integers(0, 800)), min_size=1
)


@given(REQUESTS, st.sampled_from([0, 50]), st.integers(0, 2))
def test_every_token_is_attended_for_once_with_all_that_it_sees(requests, window, padding):
    counts, lengths = [n for n, _ in requests], [n + earlier for n, earlier in requests]
    starts = [0, *accumulate(counts + [0] * padding)]
    split = prompts.split_batch(starts, lengths + [0] * padding, window, 1000, torch.device("cpu"))
    assert split.tokens == starts[split.requests]
    assert split.longest_query == max(counts[: split.requests], default=0)
    done = split.requests
    for group in split.groups:
        assert group.requests.start == done and group.tokens.start == starts[done]
        assert group.query_starts.diff().tolist() == counts[group.requests]
        assert group.keys == group.key_starts[-1] <= 1000
        for keys in group.key_starts.diff().tolist():
            first_query = lengths[done] - counts[done]
            assert lengths[done] - keys == (max(0, first_query - window + 1) if window else 0)
            done += 1
    assert done == len(counts)
