"""TGI's cuts on every format, without TGI: the ranks together must give the whole layer."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.errors import QuantdockError
from quantdock.layers.linear import QuantLinear
from quantdock.weight.synthetic import random_weight
from tests.tgi_layers.layers import LAYERS, inputs, open_layer, relative_error, write_checkpoint
from tgi_layers.loading.accounting import check_unread
from tgi_layers.loading.cuts import Rank, separate_heads
from tgi_layers.loading.tensors import TensorSource

TWO = Rank(0, 2), Rank(1, 2)


def product(weight, x):
    return QuantLinear([weight], dtype=torch.float32, kernel="cpu-exact")(x)


@pytest.fixture(scope="module", params=LAYERS)
def weight(request, tmp_path_factory):
    checkpoint, name = open_layer(request.param, tmp_path_factory.mktemp("layer"))
    return TensorSource(checkpoint).weight(name, torch.device("cpu"))


def test_row_shards_add_up_to_the_whole_layer(weight):
    x = inputs(weight.in_features)
    shares = [rank.rows("layer", weight) for rank in TWO]
    total = sum(product(share, half) for share, half in zip(shares, x.chunk(2, 1), strict=True))
    assert relative_error(total, x @ weight.dequantize().T) < 1e-4
    assert all(share.in_features == weight.in_features // 2 for share in shares)


@pytest.mark.parametrize(("blocks", "sizes"), [(1, [4]), (2, [2, 2]), ([4, 2, 2], [2, 1, 1])])
def test_each_rank_gets_its_half_of_every_block(weight, blocks, sizes):
    x = inputs(weight.in_features)
    whole = (x @ weight.dequantize().T).split(
        [size * weight.out_features // 4 for size in sizes], 1
    )
    for rank in TWO:
        expected = torch.cat([block.chunk(2, 1)[rank.index] for block in whole], 1)
        assert relative_error(product(rank.columns("layer", weight, blocks), x), expected) < 1e-4


@given(
    bits=st.sampled_from([2, 3, 4, 8]),
    group_size=st.sampled_from([32, 64, 128, -1]),
    ranks=st.sampled_from([2, 3, 4, 8]),
    share=st.integers(1, 20).map(lambda n: 8 * n),
    act_order=st.booleans(),
)
def test_no_cut_changes_a_weight(bits, group_size, ranks, share, act_order):
    weight = random_weight(2 * ranks, ranks * share, bits, group_size, act_order=act_order)
    everyone = [Rank(index, ranks) for index in range(ranks)]
    rows = torch.cat([rank.rows("layer", weight).dequantize() for rank in everyone], 1)
    columns = torch.cat([rank.columns("layer", weight).dequantize() for rank in everyone])
    assert torch.equal(rows, weight.dequantize())
    assert torch.equal(columns, weight.dequantize())


def test_cuts_that_do_not_divide_name_the_layer_and_the_way_out():
    weight = random_weight(96, 128)
    with pytest.raises(QuantdockError, match=r"o_proj: 128 inputs .* 3 shards.*--num-shard"):
        Rank(0, 3).rows("o_proj", weight)
    with pytest.raises(QuantdockError, match="qkv: 24 outputs do not divide among 16 shards"):
        Rank(0, 16).columns("qkv", weight, [2, 1, 1])
    with pytest.raises(QuantdockError, match=r"qkv: 96 outputs do not split as \[3, 1, 1\]"):
        Rank(0, 1).columns("qkv", weight, [3, 1, 1])


def test_interleaved_heads_are_separated():
    weight = random_weight(2 * 3 * 4, 32)
    q0, k0, v0, q1, k1, v1 = weight.dequantize().chunk(6)
    assert torch.equal(separate_heads(weight, 2).dequantize(), torch.cat([q0, q1, k0, k1, v0, v1]))


@pytest.fixture
def source(tmp_path):
    layers = {"embed_tokens": random_weight(32, 64, 4, 32), "proj": random_weight(32, 64, 4, 32)}
    dense = {"proj.bias": torch.ones(32), "norm.weight": torch.arange(32.0)}
    return TensorSource(Checkpoint(write_checkpoint(tmp_path / "model", "gptq_v2", layers, dense)))


def test_a_packed_embedding_reads_as_the_dense_table(source):
    table = source.checkpoint.weight("embed_tokens").dequantize().T
    view = source.get_slice("embed_tokens.weight")
    assert view.get_shape() == [64, 32]
    assert torch.equal(view[32:64], table[32:])
    assert view[32:64].untyped_storage().nbytes() == table.nbytes // 2


def test_a_packed_layer_is_never_handed_over_as_a_dense_matrix(source):
    with pytest.raises(QuantdockError, match="takes only a dense proj"):
        source.get_tensor("proj.weight")


def test_tensors_that_the_model_did_not_read_are_refused(source):
    source.get_tensor("embed_tokens.weight")
    with pytest.raises(QuantdockError, match="no place for proj"):
        check_unread(source.checkpoint, source.read)
    source.weight("proj", torch.device("cpu"))
    with pytest.raises(QuantdockError, match=r"no place for norm\.weight"):
        check_unread(source.checkpoint, source.read)
    source.get_slice("norm.weight")[:16]
    with pytest.raises(QuantdockError, match=r"proj\.bias is not zero"):
        check_unread(source.checkpoint, source.read)
    source.get_tensor("proj.bias")
    check_unread(source.checkpoint, source.read)
