import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantdock.errors import QuantdockError
from quantdock.memory import parse_size
from quantdock.offload.budget import Group, choose_slots, layers_to_host

GB = 10**9


@pytest.mark.parametrize(
    ("card", "host", "hosted"),
    [(48, 0, 0), (12, 100, 48), (12, 40, 40), (45, 100, 12), (47.9, 100, 3), (2, 48, 48)],
)
def test_layers_to_host(card, host, hosted):
    assert layers_to_host(48, GB, int(card * GB), host * GB) == hosted


@given(st.integers(1, 60), st.integers(1, 900), st.integers(0, 60_000), st.integers(0, 60_000))
def test_what_stays_and_the_smallest_cache_fit_both_memories(layers, size, card, host):
    try:
        hosted = layers_to_host(layers, size, card, host)
    except QuantdockError:
        possible = range(min(layers, host // size) + 1)
        assert all((layers - n + min(n, 2)) * size > card for n in possible)
    else:
        assert hosted * size <= host and (layers - hosted + min(hosted, 2)) * size <= card


def test_too_little_of_the_card_names_a_size_that_is_enough():
    with pytest.raises(QuantdockError, match=r"500\.0 MB of GPU memory is too little") as refusal:
        layers_to_host(48, 311_222_333, GB // 2, 100 * GB)
    smallest = parse_size(str(refusal.value).split()[-1], "the advice")
    assert layers_to_host(48, 311_222_333, smallest, 100 * GB) == 48


def test_too_little_of_the_host_gives_both_amounts():
    with pytest.raises(QuantdockError, match=r"must hold 38\.00 GB of them, and can spare 30\.00"):
        layers_to_host(48, GB, 12 * GB, 30 * GB)


@pytest.mark.parametrize(
    ("layers", "card", "slots"),
    [
        ([[Group(8, 10)]] * 10, 205, (20, 10)),
        ([[Group(8, 10)]] * 10, 0, (16, 10)),
        ([[Group(8, 10)]] * 10, 5000, (80, 10)),
        ([[Group(8, 10)], [Group(8, 12)]] * 5, 240, (20, 12)),
        ([[Group(7, 10), Group(1, 40)]] + [[Group(8, 10)]] * 9, 340, (30, 10)),
    ],
    ids=["even", "smallest", "roomy", "two widths share", "a dense one stays out"],
)
def test_slots(layers, card, slots):
    assert choose_slots(layers, card) == slots
