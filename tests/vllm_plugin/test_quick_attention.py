"""Which graphs get our operator for attention, and when it stands aside. tests/gpu runs ours."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from quantdock.cache import reference
from quantdock.kernels.cuda.runtime.driver import Gpu

attention = pytest.importorskip("vllm_plugin.speed.attention")

VLLMS = ["vllm::unified_attention_with_output", "vllm::unified_kv_cache_update"]


def traced(change):
    graph = torch.fx.Graph()
    query, key, value, output, name = map(graph.placeholder, "qkvon")
    store = graph.call_function(torch.ops.vllm.unified_kv_cache_update, (key, value, name))
    if change == "a step between":
        graph.call_method("neg_", (key,))
    arguments = query, value if change == "other keys" else key, value, output, name
    scale = query if change == "a scale" else None
    named = {"kv_cache_dummy_dep": store, "output_scale": scale}
    graph.call_function(torch.ops.vllm.unified_attention_with_output, arguments, named)
    graph.output(store if change == "a second reader" else output)
    return torch.fx.GraphModule({}, graph)


@pytest.mark.parametrize(
    "change", [None, "a step between", "other keys", "a scale", "a second reader", "no cuts"]
)
def test_only_a_plain_pair_of_operators_is_fused_and_still_cuts_the_graph(change):
    from vllm.compilation.partition_rules import should_split

    module, cuts = traced(change), VLLMS[: 1 if change == "no cuts" else 2]
    attention.allow_fusion(cuts)
    attention.fuse_attention(module, cuts)
    ours = [node for node in module.graph.nodes if "store_and_attend" in str(node.target)]
    assert len(ours) == (change is None) == ("vllm.unified" not in module.code)
    assert all(should_split(node, cuts) for node in ours)


def plain_attention(pages, batch, scoring, new, query, output):
    rows, (length,) = pages.transpose(1, 2), batch.lengths
    rows[divmod(int(new.slots), pages.shape[2])] = torch.cat(new[:2], 2)[0]
    cached = rows[batch.table[0]].flatten(0, 1)[:length].transpose(0, 1).chunk(2, 2)
    output[0] = reference.attend(query.transpose(0, 1), cached, scoring)[:, 0]


@pytest.fixture
def engine(monkeypatch):
    """vLLM's own layer and batch. Only the kernels of both sides are stood in for."""
    from vllm.v1.attention.backends import flash_attn

    from vllm_plugin import features

    impl = object.__new__(flash_attn.FlashAttentionImpl)
    vars(impl).update(num_heads=4, num_kv_heads=2, head_size=64, scale=0.1, logits_soft_cap=0)
    vars(impl).update(sliding_window=(23, 0), sinks=None, alibi_slopes=None, attn_type="decoder")
    vars(impl).update(dcp_world_size=1, batch_invariant_enabled=False)
    own = SimpleNamespace(impl=impl, calls=[], scoring=reference.Scoring(0.1, window=24))

    def forward(layer, query, key, value, pages, metadata, output, **others):
        own.calls.append("vllm")
        new = attention.NewRows(key, value, metadata.slot_mapping)
        plain_attention(pages, attention._batch(metadata), own.scoring, new, query, output)

    def attend(*arguments):
        own.calls.append("ours")
        plain_attention(*arguments)

    impl.forward, impl.do_kv_cache_update = forward, lambda *_: None
    starts, lengths, table = (torch.tensor(each).int() for each in ([0, 1], [20], [[1, 0]]))
    slots, pages = torch.tensor([3]), torch.randn(2, 2, 16, 128).half()
    own.metadata = flash_attn.FlashAttentionMetadata(1, 1, starts, 20, lengths, table, slots)
    monkeypatch.setattr(
        attention.stock, "get_attention_context", lambda _: (own.metadata, own, pages, slots)
    )
    monkeypatch.setattr(attention.decoding, "Decoding", lambda *_: SimpleNamespace(attend=attend))
    monkeypatch.setattr(attention, "gpu_at", lambda _: Gpu(0, 90, 132, 227 << 10))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(features.FEATURES, "lost", {})

    def step():
        own.calls.clear()
        vectors = torch.randn(1, 12, 64).half().split([4, 2, 2, 4], 1)
        attention._store_and_attend(*vectors, "layer")
        return own.calls, bool(features.FEATURES.lost)

    own.step = step
    return own


def test_a_layer_is_compared_once_and_then_ours(engine):
    assert engine.step() == (["vllm", "ours", "ours"], False)
    assert engine.step() == (["ours"], False)


@pytest.mark.parametrize("change", [{"window": 0}, {"scale": 0.11}, {"soft_cap": 5}])
def test_an_attention_that_differs_turns_the_feature_off(engine, change):
    engine.scoring = engine.scoring._replace(**change)
    assert engine.step() == (["vllm", "ours", "vllm"], True)
    assert engine.step() == (["vllm"], True)


@pytest.mark.parametrize(
    "change", [{"causal": False}, {"max_query_len": 9}, {"rswa_prefix_lens": torch.ones(1)}, {}]
)
def test_other_batches_and_the_switch_leave_it_to_vllm(engine, change, monkeypatch):
    monkeypatch.setenv(attention.ATTENTION_VARIABLE, str(len(change)))
    engine.metadata = dataclasses.replace(engine.metadata, **change)
    assert engine.step() == (["vllm"], False)
