"""Embeddings and heads. vLLM builds them dense, and those that get tickets are then packed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from quantdock.errors import QuantdockError
from quantdock.layers.embedding import QuantEmbedding
from quantdock.layers.linear import QuantLinear
from quantdock.weight import Weight
from quantdock.weight.sharding import cut_inputs, cut_outputs, select_outputs
from vllm_plugin.linear import drop_biases, mark_unloaded
from vllm_plugin.row_ids import Tickets, ticket_holder


class QuantVocabularyMethod(QuantizeMethodBase):
    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        raise TypeError("this method takes over a layer that already has its weights")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        result: Tensor = layer.packed.forward(x, bias)
        return result

    def embedding(self, layer: Any, token_ids: Tensor) -> Tensor:
        result: Tensor = layer.packed.forward(token_ids)
        return result


def prepare(layer: Any) -> None:
    def keep_whole(holder: nn.Parameter, tickets: Tensor) -> None:
        holder.data = tickets

    layer.qweight = ticket_holder(0, keep_whole)
    mark_unloaded(layer.weight)


def finish(layers: dict[str, Any], tickets: Tickets, computes_logits: bool) -> None:
    held = {name: layer.qweight.data[0] for name, layer in layers.items()}
    heads = {name: layer for name, layer in layers.items() if isinstance(layer, ParallelLMHead)}
    for layer in layers.values():
        del layer.qweight
    for name, head in heads.items():
        if len(held[name]):
            _load_head(head, held[name], tickets)
    for name, layer in layers.items():
        if name not in heads and len(held[name]):
            tied = any(head.weight is layer.weight for head in heads.values())
            _load_embedding(layer, held[name], tickets, tied or (computes_logits and not heads))
    for name, layer in layers.items():
        if not hasattr(layer, "packed") and layer.weight.data[:, 0].isnan().any():
            raise QuantdockError(
                f"{tickets.checkpoint.folder}: no tensor gives {name} its weights: "
                "the checkpoint is incomplete, or is not the model in config.json"
            )


def pack_head(head: Any, weight: Weight) -> None:
    """``weight`` is this rank's rows. vLLM pads the vocabulary, and drops the padding's logits."""
    rows = torch.arange(head.num_embeddings_per_partition, device=weight.codes.device)
    padded = select_outputs(weight, rows.clamp(max=weight.out_features - 1))
    _take_over(head, QuantLinear([padded], dtype=head.weight.dtype))


def _own_tokens(layer: Any) -> tuple[int, int]:
    """A rank that holds only padding gets one token, which vLLM masks."""
    stop = layer.shard_indices.org_vocab_end_index
    return min(layer.shard_indices.org_vocab_start_index, stop - 1), stop


def _load_head(head: Any, held: Tensor, tickets: Tickets) -> None:
    if len(held) != head.org_vocab_size:
        raise tickets.misfit(tickets.name(held), f"{head.org_vocab_size} tokens")
    [(name, weight)] = tickets.redeem(held, head.embedding_dim, head.weight.device)
    if head.bias is None:
        drop_biases(tickets, [name])
    pack_head(head, cut_outputs(weight, *_own_tokens(head)))


def _load_embedding(layer: Any, held: Tensor, tickets: Tickets, is_also_head: bool) -> None:
    if len(held) != layer.embedding_dim:
        raise tickets.misfit(tickets.name(held), f"{layer.embedding_dim} features")
    [(_, weight)] = tickets.redeem(held, layer.org_vocab_size, layer.weight.device)
    weight = cut_inputs(weight, *_own_tokens(layer))
    # Its groups run along the vocabulary, which no kernel can multiply by.
    if is_also_head or weight.rotation is not None:
        layer.weight.data.zero_()[: weight.in_features] = weight.dequantize(layer.weight.dtype).T
    else:
        _take_over(layer, QuantEmbedding(weight, dtype=layer.weight.dtype))


def _take_over(layer: Any, packed: nn.Module) -> None:
    empty = layer.weight.data.new_empty(0, layer.embedding_dim)
    del layer.weight
    layer.weight = empty  # LoRA and some models ask it for the device and dtype
    layer.packed, layer.quant_method = packed, QuantVocabularyMethod()
    layer.use_fused_embedding = False
