"""One launch in place of vLLM's cache write, FlashAttention and its combine, for a few tokens.

A traced graph gets one operator for vLLM's two. It decides at each call, and otherwise calls those,
so a graph from vLLM's cache is right under any setting. Each layer is first compared with them.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, fx
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.distributed.kv_transfer import has_kv_transfer_group
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import attention as stock
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name, direct_register_custom_op

from quantdock.cache.reference import Scoring
from quantdock.hosting.plan import enabled
from quantdock.kernels.cuda.attention import decoding
from quantdock.kernels.cuda.attention.launches import Batch, NewRows
from quantdock.kernels.cuda.linear.schedule import HOPPER
from quantdock.kernels.cuda.runtime.driver import gpu_at
from vllm_plugin import features
from vllm_plugin.speed import ATTENTION_VARIABLE

OPERATOR = "quantdock::store_and_attend"
_STORE, _ATTEND = "unified_kv_cache_update", "unified_attention_with_output"
_FLASH = "vllm.v1.attention.backends.flash_attn", "FlashAttentionImpl"
_KNOWN_TENSORS = {
    "query_start_loc",
    "seq_lens",
    "block_table",
    "slot_mapping",
    "scheduler_metadata",
}
_TOLERANCE = 0.02

logger = init_logger("vllm.quantdock")


def allow_fusion(splitting_ops: list[str]) -> None:
    """Where vLLM cuts its graph at both operators, as by default, it must cut at ours."""
    if {f"vllm::{_STORE}", f"vllm::{_ATTEND}"} <= {
        *splitting_ops
    } and OPERATOR not in splitting_ops:
        splitting_ops.append(OPERATOR)


def fuse_attention(module: fx.GraphModule, splitting_ops: list[str]) -> None:
    if OPERATOR not in splitting_ops:
        return
    graph = module.graph
    for store in graph.find_nodes(op="call_function", target=getattr(torch.ops.vllm, _STORE)):
        attend = store.next
        if (
            attend.target is getattr(torch.ops.vllm, _ATTEND)
            and list(store.users) == [attend]
            and store.args == (*attend.args[1:3], *attend.args[4:])
            and all(value in (None, store) for value in attend.kwargs.values())
        ):
            attend.target, attend.kwargs = torch.ops.quantdock.store_and_attend, {}
            graph.erase_node(store)
    module.recompile()


@eager_break_during_capture
def _store_and_attend(
    query: Tensor, key: Tensor, value: Tensor, output: Tensor, layer_name: LayerNameType
) -> None:
    if len(query) <= decoding.MOST_TOKENS and features.has(features.QUICK_ATTENTION):
        with features.failing_safe(features.QUICK_ATTENTION):
            if _attend_quickly(query, key, value, output, _resolve_layer_name(layer_name)):
                return
    getattr(stock, _STORE)(key, value, layer_name)
    getattr(stock, _ATTEND)(query, key, value, output, layer_name)


def _attend_quickly(query: Tensor, key: Tensor, value: Tensor, output: Tensor, name: str) -> bool:
    metadata, layer, pages, slots = stock.get_attention_context(name)
    if metadata is None or slots is None or not _is_plain(layer.impl, metadata):
        return False
    impl, batch, new = layer.impl, _batch(metadata), NewRows(key, value, slots)
    scoring = Scoring(
        impl.scale, impl.logits_soft_cap, impl.sliding_window[0] + 1, None, impl.sinks
    )
    if not decoding.takes(pages, batch, scoring, new, query, output):
        return False
    if not hasattr(layer, "quantdock_decoding"):
        if torch.cuda.is_current_stream_capturing():
            return False
        ours = decoding.Decoding(gpu_at(query.get_device()), pages)
        if not _agrees(ours, layer, metadata, pages, scoring):
            features.lose(features.QUICK_ATTENTION, f"attends in another way in {name}")
            return False
        layer.quantdock_decoding = ours
        logger.info_once("quantdock: small batches attend in one launch")
    layer.quantdock_decoding.attend(pages, batch, scoring, new, query, output)
    return True


def _is_plain(impl: Any, metadata: Any) -> bool:
    """Any other tensor in a batch's description may be a mask. A connector watches vLLM's own."""
    return (
        (type(impl).__module__, type(impl).__name__) == _FLASH
        and {name for name, v in vars(metadata).items() if isinstance(v, Tensor)} <= _KNOWN_TENSORS
        and (impl.attn_type, impl.dcp_world_size) == ("decoder", 1)
        and impl.alibi_slopes is None
        and not (impl.batch_invariant_enabled or has_kv_transfer_group())
        and gpu_at(metadata.seq_lens.get_device()).capability == HOPPER
        and enabled(ATTENTION_VARIABLE)
    )


def _batch(metadata: Any) -> Batch:
    tensors = metadata.query_start_loc, metadata.seq_lens, metadata.block_table
    return Batch(*tensors, metadata.max_query_len, metadata.causal)


def _agrees(
    ours: decoding.Decoding, layer: Any, metadata: Any, like: Tensor, scoring: Scoring
) -> bool:
    """On a made-up request that is longer than the window. Only its last page is not repeated."""
    impl, page_tokens, device = layer.impl, like.shape[2], like.device
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=like.dtype)

    def integers(*values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    repeats = scoring.window // page_tokens + 1
    length, pages = 2 * repeats * page_tokens + 5, random(3, *like.shape[1:])
    made_up = dataclasses.replace(
        metadata,
        num_actual_tokens=1,
        max_query_len=1,
        query_start_loc=integers(0, 1),
        max_seq_len=length,
        seq_lens=integers(length),
        block_table=integers([1] * repeats + [0] * repeats + [2]),
        slot_mapping=integers(2 * page_tokens + 4).long(),
        scheduler_metadata=None,
        max_num_splits=1,
    )
    query = 4 * random(1, impl.num_heads, impl.head_size)
    key, value = random(2, 1, impl.num_kv_heads, impl.head_size)
    new = NewRows(key, value, made_up.slot_mapping)
    own_pages, output, expected = pages.clone(), torch.zeros_like(query), torch.zeros_like(query)
    impl.do_kv_cache_update(layer, key, value, pages, new.slots)
    impl.forward(layer, query, key, value, pages, made_up, output=expected)
    torch.cuda.synchronize(device)  # ours reads the cache without waiting
    ours.attend(own_pages, _batch(made_up), scoring, new, query, output)
    error = (output.float() - expected).norm() / expected.float().norm()
    return bool(error < _TOLERANCE) and torch.equal(own_pages, pages)


_library = torch.library.Library("quantdock", "FRAGMENT")
direct_register_custom_op(
    "store_and_attend",
    _store_and_attend,
    ["output"],
    lambda *_, **__: None,
    _library,
    "CompositeExplicitAutograd",
)
