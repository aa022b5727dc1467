"""How ``cuda-8bit`` mixes, scales and shares out its work, and who gets it. Needs no GPU."""

import subprocess
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

from quantdock.errors import QuantdockError
from quantdock.kernels.cuda.large import rounding, schedule
from quantdock.kernels.cuda.large.rounding import mixed, row_multipliers
from quantdock.kernels.cuda.linear import tiles
from quantdock.kernels.cuda.runtime import compiler
from quantdock.kernels.cuda.runtime.driver import Gpu
from quantdock.layers.experts import Expert, QuantExperts
from quantdock.weight.sharding import cut_inputs
from quantdock.weight.synthetic import random_weight


@given(units=st.integers(1, 5))
def test_mixing_keeps_a_product(units):
    x, weights = torch.randn(2, 5, 128 * units, generator=torch.Generator().manual_seed(units))
    torch.testing.assert_close(mixed(x) @ mixed(weights).T / 16, x @ weights.T, atol=1e-3, rtol=0)


def test_mixing_spreads_an_outlier_and_a_groups_offset():
    spread = mixed(torch.eye(128)).abs()
    assert (spread.sum(1) == 16).all() and spread.max() == 1
    for group in 16, 32, 64, 128:
        offsets = torch.eye(128 // group).repeat_interleave(group, 1)
        assert mixed(offsets).abs().max() <= (group / 4) ** 0.5


def test_padding_costs_a_symmetric_weight_no_range():
    wide = random_weight(40, 640, 4, 64, symmetric=True)
    narrow = cut_inputs(wide, 0, 576)
    wide.scales[:, -1] = 0
    torch.testing.assert_close(row_multipliers(narrow), row_multipliers(wide))


@given(
    columns=st.integers(1, 400), bits=st.sampled_from([2, 3, 4, 8]), size=st.sampled_from([32, -1])
)
def test_every_row_fills_int8_with_the_padding_that_the_kernel_reads(columns, bits, size):
    weight = random_weight(40, columns, bits, size)
    stored = tiles.stored_group(weight.layout)
    layout = weight.layout._replace(columns=-(-columns // 128) * 128, group_size=stored)
    codes = tiles.unpack_codes(tiles.pack_codes(weight), layout)
    encoding = tiles.Encoding.of(layout, torch.float16)
    groups = tiles.unpack_groups(tiles.pack_groups(weight, encoding), layout, encoding)
    read = replace(weight, group_size=stored, codes=codes, **groups).decode()
    assert torch.equal(read[:, :columns], weight.decode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounding, "_WEIGHTS_AT_ONCE", 7 * columns)
        multipliers = row_multipliers(weight).flatten()
    peaks = mixed(read).abs().amax(1)
    torch.testing.assert_close(pad(peaks, (0, 8)) * multipliers, pad(126 * peaks.sign(), (0, 8)))


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """Runs the kernel's own ``Pieces``. A row is a cluster and one of its pieces, in its order."""
    source = (compiler._FOLDER / "large/pieces.cuh").read_text()
    program = f"""
        #include <algorithm>
        #include <iostream>
        #define INLINE inline
        using namespace std;
        using u32 = unsigned;
        {source[source.index("struct Sharing") :]}
        int main() {{
          int clusters, items;
          Sharing all;
          cin >> clusters >> items >> all.units >> all.split_items >> all.span >> all.share;
          for (int c = 0; c < clusters; ++c) {{
            Pieces pieces(all, c, clusters);
            for (Piece p; pieces.next(p, items);)
              printf("%d %d %d %d %d %d\\n", c, p.item, p.first, p.stop, p.first_helper,
                     p.hands_over);
          }}
        }}"""
    path = tmp_path_factory.mktemp("pieces") / "pieces"
    subprocess.run(
        ["c++", "-std=c++17", "-xc++", "-", "-o", path], input=program, text=True, check=True
    )

    @cache
    def run(*numbers):
        lines = subprocess.check_output([path], input=" ".join(map(str, numbers)), text=True)
        return [tuple(map(int, line.split())) for line in lines.splitlines()]

    return run


@given(
    multiprocessors=st.sampled_from([2, 16, 78, 114, 132]),
    tokens=st.integers(1, 3000),
    outputs=st.integers(1, 20000),
    units=st.integers(1, 200),
)
def test_every_unit_is_multiplied_once_and_nobody_waits_in_vain(
    pieces, multiprocessors, tokens, outputs, units
):
    gpu, block = Gpu(0, 90, multiprocessors, 227 << 10), schedule.PersistentBlock(256, 5, 64, 2)
    items = -(-tokens // 256) * -(-outputs // 256)
    for _, sharing in schedule.sharings(gpu, block, tokens, outputs, units):
        rows = pieces(multiprocessors // 2, items, *sharing)
        done = Counter(
            (item, unit) for _, item, first, stop, *_ in rows for unit in range(first, stop)
        )
        assert done == Counter((item, unit) for item in range(items) for unit in range(units))
        assert all(first < stop for _, _, first, stop, *_ in rows)
        handed = [(cluster, item) for cluster, item, *_, hands_over in rows if hands_over]
        awaited = [
            (other, item)
            for cluster, item, _, _, helper, hands_over in rows
            for other in range(helper, cluster)
            if not hands_over
        ]
        assert sorted(handed) == sorted(awaited)
        firsts = {row[0]: row[:2] for row in reversed(rows)}
        assert set(handed) <= set(firsts.values())


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
@pytest.mark.parametrize(
    ("capability", "file_asks", "user_asks", "chosen"),
    [
        ((9, 0), False, None, "cuda"),
        ((9, 0), True, None, "cuda-8bit"),
        ((9, 0), True, "cuda", "cuda"),
        ((9, 0), False, "cuda-8bit", "cuda-8bit"),
        ((8, 6), True, None, "cuda"),
        ((8, 6), False, "cuda-8bit", None),
    ],
)
def test_only_the_user_or_the_file_turns_it_on(
    monkeypatch, capability, file_asks, user_asks, chosen
):
    monkeypatch.setenv("QUANTDOCK_KERNEL", user_asks or "auto")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    experts = [Expert(*[replace(random_weight(128, 128), rounds_inputs=file_asks)] * 3)] * 2
    settings = {"dtype": torch.float16, "device": torch.device("cuda", 0)}
    if chosen:
        assert QuantExperts(experts, **settings).kernel == chosen
    else:
        with pytest.raises(QuantdockError, match="needs a Hopper card"):
            QuantExperts(experts, **settings)
