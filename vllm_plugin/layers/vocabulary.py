"""Embeddings and heads. vLLM builds them dense, and those that arrive packed are taken over."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from quantdock.checkpoint.config.names import has_token_rows
from quantdock.errors import QuantdockError
from quantdock.hosting.packed_view import PackedView, Part
from quantdock.layers.embedding import QuantEmbedding, RowEmbedding
from quantdock.layers.linear import QuantLinear
from quantdock.weight import Weight
from quantdock.weight.sharding import cut_inputs, cut_outputs, select_outputs
from vllm_plugin.layers.completeness import CompletenessCheck, misfit
from vllm_plugin.layers.install import install, leave_out_of_reloading
from vllm_plugin.layers.linear import mark_unloaded


class QuantVocabularyMethod(QuantizeMethodBase):
    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        raise TypeError("this method takes over a layer that already has its weights")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        packed = layer.packed
        head = packed.head if isinstance(packed, RowEmbedding) else packed
        result: Tensor = head.forward(x, bias)  # type: ignore[union-attr]
        return result

    def embedding(self, layer: Any, token_ids: Tensor) -> Tensor:
        result: Tensor = layer.packed.forward(token_ids)
        return result


class VocabularyLoader:
    """Fills one table. ``tied`` are the heads that share its weight."""

    def __init__(
        self,
        layer: Any,
        name: str,
        completeness: CompletenessCheck,
        tied: list[Any],
        gives_logits: bool,
    ) -> None:
        self.layer, self.name, self._completeness = layer, name, completeness
        self._tied, self._gives_logits = tied, gives_logits
        self._weight = layer.weight
        self.reloads_itself = False
        self.may_be_missing = False

    def mark_unloaded(self) -> None:
        mark_unloaded(self._weight)

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        weight = self._weight
        load = getattr(weight, "weight_loader", default_weight_loader)  # Whisper's is a plain table

        def receive(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> None:
            parts = loaded_weight.parts() if isinstance(loaded_weight, PackedView) else None
            if parts and len(parts) == 1:
                return self._take(parts[0])
            if hasattr(self.layer, "packed"):
                raise QuantdockError(f"{self.name} is packed, so it cannot take a dense weight")
            return load(param, loaded_weight, *args, **kwargs)

        weight.weight_loader = receive
        for each in self.layer, *self._tied:
            each.weight = weight
        try:
            yield
        finally:
            weight.weight_loader = load
            self._hide_weight()

    def finish(self) -> None:
        is_loaded = self.reloads_itself or not self._weight.data[:, 0].isnan().any()
        if not (is_loaded or self.may_be_missing):
            raise self._completeness.missing(f"{self.name} its weights")

    def finish_reload(self) -> None:
        """A table arrives whole, so nothing can be left half done."""

    def pack_head(self, weight: Weight) -> None:
        self._take_over(self._head(weight))

    def _head(self, weight: Weight) -> QuantLinear:
        """``weight`` is this rank's rows. vLLM pads the vocabulary, and drops those logits."""
        rows = torch.arange(self.layer.num_embeddings_per_partition, device=weight.codes.device)
        padded = select_outputs(weight, rows.clamp(max=weight.out_features - 1))
        return QuantLinear([padded], dtype=self._weight.dtype)

    def _take(self, part: Part) -> None:
        layer, table = self.layer, self._weight
        tokens, features = layer.org_vocab_size, layer.embedding_dim
        is_head, shape = isinstance(layer, ParallelLMHead), (len(part.rows), len(part.columns))
        by_rows = has_token_rows(part.layer.name)
        if shape != ((tokens, features) if is_head or by_rows else (features, tokens)):
            raise misfit(part.layer, f"{tokens} tokens of {features} features")
        self._completeness.record([part], has_bias=getattr(layer, "bias", None) is not None)
        (weight,), self.reloads_itself = part.weights(table.device, table.dtype), True
        if is_head:
            return self.pack_head(cut_outputs(weight, *self._own_tokens()))
        if by_rows:
            weight = cut_outputs(weight, *self._own_tokens())
            head = self._head(weight) if self._gives_logits else None
            return self._take_over(RowEmbedding(weight, head, dtype=table.dtype))
        weight = cut_inputs(weight, *self._own_tokens())
        if not self._gives_logits and weight.rotation is None:
            return self._take_over(QuantEmbedding(weight, dtype=table.dtype))
        # Its groups run along the vocabulary, which no kernel can multiply by.
        table.data.zero_()[: weight.in_features] = weight.dequantize(table.dtype).T
        for each in layer, *self._tied:
            leave_out_of_reloading(each)
        return None

    def _own_tokens(self) -> tuple[int, int]:
        """A rank that holds only padding gets one token, which vLLM masks."""
        shard = self.layer.shard_indices
        stop = shard.org_vocab_end_index
        return min(shard.org_vocab_start_index, stop - 1), stop

    def _take_over(self, packed: nn.Module) -> None:
        layer, self.reloads_itself = self.layer, True
        self._weight.data = self._weight.new_empty(0, layer.embedding_dim)
        install(layer, self.name, packed)
        for each in layer, *self._tied:
            each.packed = layer.packed
            each.quant_method, each.use_fused_embedding = QuantVocabularyMethod(), False
            leave_out_of_reloading(each)
        self._hide_weight()

    def _hide_weight(self) -> None:
        for each in (self.layer, *self._tied) if hasattr(self.layer, "packed") else ():
            del each.weight
            each.weight = self._weight.data  # LoRA and some models ask it for its dtype
