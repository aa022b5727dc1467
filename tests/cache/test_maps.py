"""The maps and the rounding, against what theory and FP8 give."""

import json

import pytest
import torch

from quantdock.cache import reference
from quantdock.cache.calibration import Observations
from quantdock.cache.layout import RowLayout, copies_for
from quantdock.cache.rows import round_trip, round_vectors
from quantdock.errors import QuantdockError
from tests.cache.server import Heads
from tests.models import save_dense, tiny_model


@pytest.mark.parametrize(("bits", "best_uniform"), [(2, 0.1188), (3, 0.03744), (4, 0.01154)])
def test_rounding_is_as_good_as_the_best_uniform_levels_and_shrinks_no_score(bits, best_uniform):
    x = torch.randn(4000, 128, generator=torch.Generator().manual_seed(0))
    found = torch.mul(*round_vectors(x, bits))
    assert (found - x).square().mean() < best_uniform / (1 - best_uniform)
    assert (found * x).sum() / x.square().sum() == pytest.approx(1, abs=1e-4)


def score_errors(heads, keys_from):
    queries, keys, _ = (part.transpose(0, 1) for part in heads.draw(500, opens_text=True))
    return (queries @ (keys_from(keys) - keys).mT).square().mean((0, 1)).sqrt()


def test_a_large_key_bias_costs_nothing_where_it_ruins_fp8():
    errors = []
    for bias in 0, 200:
        heads = Heads(2, 1, 64, bias=bias)
        mapping = heads.maps(64).keys
        errors.append(score_errors(heads, lambda keys, m=mapping: round_trip(keys, m, 4)).mean())
    in_fp8 = score_errors(heads, lambda keys: keys.clamp(-448, 448).to(torch.float8_e4m3fn).float())
    assert errors[1] < 1.05 * errors[0] < in_fp8.mean() / 10


def test_a_first_token_far_from_the_rest_is_kept_as_well_as_they_are():
    heads = Heads(2, 1, 64)
    heads.firsts[0] *= 10
    mapping = heads.maps(64).keys
    errors = score_errors(heads, lambda keys: round_trip(keys, mapping, 4))
    assert errors[0] < 1.5 * errors[1:].mean()


def test_maps_move_little_when_the_arithmetic_differs_a_little():
    heads, maps = Heads(2, 2, 128), []
    drawn = [part.transpose(0, 1) for part in heads.draw(3000, opens_text=True)]
    for dtype in torch.float32, torch.float16:
        seen, (queries, keys, values) = Observations(2, 128), (x.to(dtype) for x in drawn)
        seen.add_rows(keys, values, opens_text=True)
        seen.add_queries(queries)
        maps.append(seen.fit(128, "the layer").keys)
    assert (maps[1].undo(maps[0].apply(drawn[1])) - drawn[1]).abs().max() < 0.05


@pytest.mark.parametrize("size", [0, 1e-12, 1e9])
def test_a_head_that_never_varied_still_stores_what_comes_later(size):
    seen, same = Observations(1, 32), torch.full((1, 50, 32), float(size))
    seen.add_rows(same, same, opens_text=True)
    seen.add_queries(same * 0)
    later = same + torch.randn(1, 50, 32, generator=torch.Generator().manual_seed(0)) * (size or 1)
    found = round_trip(later, seen.fit(64, "the layer").keys, 4)
    assert (found - later).norm() < 0.15 * (later - same).norm()


def test_a_model_that_overflows_during_calibration_is_refused():
    seen = Observations(1, 32)
    seen.add_queries(torch.full((1, 4, 32), torch.inf))
    with pytest.raises(QuantdockError, match="layer 7 gave NaN or infinity"):
        seen.fit(64, "layer 7")


@pytest.mark.parametrize("bits", [4, 3, 2])
@pytest.mark.parametrize("requests", [1, 256, 4096])
def test_rows_and_copies_take_at_most_half_a_bit_more_than_the_codes(bits, requests):
    layout, memory = RowLayout.of(bits, 128), 64 << 20
    copies = copies_for(requests, 1, memory, layout.row_bytes, layout.copy_bytes)
    tokens = (memory - copies * layout.copy_bytes) // layout.row_bytes
    assert 8 * memory / (tokens * 256) <= bits + 0.5
    assert copies >= 64 * min(requests, tokens // 4096)


def test_the_reference_is_torchs_attention():
    queries, keys, values = torch.randn(3, 6, 200, 16, generator=torch.Generator().manual_seed(0))
    found = reference.attend(queries[:, -150:], (keys[:2], values[:2]), reference.Scoring(0.25))
    batched = queries[None], keys[None, :2], values[None, :2]
    attend = torch.nn.functional.scaled_dot_product_attention
    torch.testing.assert_close(
        found, attend(*batched, is_causal=True, enable_gqa=True)[0, :, -150:]
    )


def test_eval_gives_what_each_cache_costs(cli, tmp_path):
    folder = save_dense(tiny_model("gemma2", sliding_window=64), tmp_path / "model")
    (text := tmp_path / "text.txt").write_text("A quick brown fox jumps over the lazy dog. " * 20)

    def divergence(cache, length):
        flags = "--kv-cache-dtype", cache, "--window-length", length, "--windows", 2, "--json"
        code, out, _ = cli("eval", folder, "--text", text, *flags)
        assert code == 0
        return json.loads(out)["kl_divergence"]

    four, two = divergence("rotorquant4", 200), divergence("RotorQuant2", 200)
    assert 0 < 5 * four < two
    assert divergence("rotorquant2", 32) < four / 10  # every token is still among the recent ones
