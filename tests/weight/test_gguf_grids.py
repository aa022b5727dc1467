"""IQ1 to IQ3, and inputs in another order, against how ``gguf`` decodes random blocks."""

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quantdock.kernels import choose_kernel
from quantdock.kernels.cuda.linear.checks import layout_refusal
from quantdock.layers.embedding import RowEmbedding
from quantdock.layers.linear import QuantLinear
from quantdock.weight.sharding import cut_inputs, join_outputs, reorder_inputs, select_outputs
from tests.gguf_blocks import GRID_TYPES, TYPES, random_blocks


@pytest.mark.parametrize("kind", GRID_TYPES)
def test_it_decodes_bit_for_bit_at_the_files_size(kind, monkeypatch):
    monkeypatch.delenv("QUANTDOCK_KERNEL", raising=False)
    weight, dense = random_blocks(kind, rows=40)
    layer = QuantLinear([weight], dtype=torch.float32)
    assert torch.equal(layer(torch.eye(768)).T, dense)
    assert torch.equal(layer.half().parts[0].unpack().dequantize(), dense)
    table = RowEmbedding(weight, dtype=torch.float32)
    for rows in [], [3], [39, 0]:
        assert torch.equal(table(torch.tensor(rows, dtype=torch.long)), dense[rows])
    held = sum(tensor.nbytes for tensor in layer.buffers()) - weight.codebook.nbytes
    assert held == 40 * 3 * gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    assert choose_kernel(weight.layout, torch.device("cpu"), torch.float32).name == "reference"
    assert layout_refusal(weight.layout, torch.float16)


def test_only_grids_of_one_type_join():
    weights = [random_blocks(kind)[0] for kind in ("IQ2_XS", "IQ2_XS", "IQ2_S")]
    assert [each.out_features for each in join_outputs(weights)] == [12, 6]


@pytest.mark.parametrize("kind", [*TYPES, *GRID_TYPES])
@settings(max_examples=6)
@given(
    heads=st.sampled_from([6, 12, 96]).flatmap(lambda count: st.permutations(range(count))),
    cut=st.lists(st.integers(0, 12), min_size=2, max_size=2, unique=True).map(sorted),
)
def test_any_order_and_shard_of_inputs_keeps_the_numbers(kind, heads, cut):
    (weight, dense), (start, stop) = random_blocks(kind), (64 * each for each in cut)
    order, rows = torch.arange(768).view(len(heads), -1)[heads].flatten(), torch.tensor([4, 1])
    moved = reorder_inputs(select_outputs(weight, rows), order)
    assert moved.gather is None or kind in GRID_TYPES or len(heads) == 96
    layer = QuantLinear([cut_inputs(moved, start, stop)], dtype=torch.float32, kernel="reference")
    assert torch.equal(layer(torch.eye(stop - start)).T, dense[rows][:, order[start:stop]])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q6_K", "Q4_K", "Q8_0", "IQ4_XS", "IQ1_M", "IQ2_XXS"])
def test_an_embedding_compiles_for_any_number_of_tokens(kind):
    """As vLLM compiles it: once, and then with no check of the sizes."""
    weight, dense = random_blocks(kind, rows=40)
    torch.compiler.reset()
    table = torch.compile(RowEmbedding(weight, dtype=torch.float32), fullgraph=True)
    torch._dynamo.mark_dynamic(first := torch.arange(7), 0)
    torch.testing.assert_close(table(first), dense[first])
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(table(torch.tensor([39, 0, 5])), dense[[39, 0, 5]])
