"""Our ``WeightsLoader`` and ``Weight`` for TGI's layer factory."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import torch
from text_generation_server.utils import weights as tgi
from torch import Tensor, nn

from quantdock.checkpoint.config.names import has_token_rows, is_embedding, is_head
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.errors import QuantdockError
from quantdock.hosting.plan.float16 import check_packed_fits_float16
from quantdock.layers.embedding import QuantEmbedding, RowEmbedding
from quantdock.layers.linear import QuantLinear
from quantdock.weight import Weight
from tgi_layers.features import FEATURES, LOADING, MIXED_LAYERS
from tgi_layers.loading.cuts import Rank, separate_heads
from tgi_layers.loading.tensors import TensorSource
from tgi_layers.server import tgi_module

_SOURCE = "<quantdock>"  # stands where TGI keeps a file name


@dataclass
class Share(tgi.Weight):
    """One rank's share of a layer: packed and dense parts whose outputs stand side by side."""

    parts: Sequence[Weight | Tensor]
    dtype: torch.dtype
    device: torch.device

    def get_linear(self, bias: Tensor | None) -> nn.Module:
        if not isinstance(bias, Tensor | None):
            raise QuantdockError("TGI does not load the attention biases of this model: use vLLM")
        layers, start = [], 0
        for _, group in groupby(self.parts, lambda part: isinstance(part, Weight)):
            parts = list(group)
            packed = [part for part in parts if isinstance(part, Weight)]
            dense = [part for part in parts if isinstance(part, Tensor)]
            stop = start + sum(part.out_features for part in packed) + sum(map(len, dense))
            own_bias, start = None if bias is None else bias[start:stop], stop
            if packed:
                layers.append(QuantLinear(packed, own_bias, dtype=self.dtype))
            else:
                FEATURES.require(MIXED_LAYERS)
                layers.append(tgi_module("layers.linear").get_linear(torch.cat(dense), own_bias))
        linear: Any = layers[0]
        if len(layers) > 1:
            linear = tgi_module("layers.tensor_parallel").LayerConcat(nn.ModuleList(layers))
        # LoRA asks the weight for its device. Granite scales it in place if it can, so no tensor.
        linear.weight = SimpleNamespace(device=self.device)
        return linear


class ScaledEmbedding(nn.Module):
    """Each rank holds the whole table, which is small, and so needs no sum over the ranks."""

    def __init__(self, table: QuantEmbedding | RowEmbedding, device: torch.device) -> None:
        super().__init__()
        self.table = table
        # Stands in for the weight, which Gemma and Granite multiply in place.
        self.scale = nn.Parameter(torch.ones(1, dtype=table.dtype, device=device), False)

    def forward(self, token_ids: Tensor) -> Tensor:
        known = (token_ids >= 0) & (token_ids < self.table.num_embeddings)  # TGI zeroes the rest
        rows: Tensor = self.table(token_ids * known)
        return rows * (self.scale * known[..., None])


def rank_of(weights: tgi.Weights) -> Rank:
    return Rank(weights.process_group.rank(), weights.process_group.size())


class Loader(tgi.WeightsLoader):
    """The four cuts, for every format. Layers that the checkpoint leaves dense go to TGI's own."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.source = TensorSource(checkpoint)
        self._dense = tgi.DefaultWeightsLoader(tgi.UnquantizedWeight)

    def attach(self, weights: tgi.Weights) -> None:
        """Have ``weights``, made without files, read everything through the checkpoint."""
        if not hasattr(weights, "routing"):  # no probe can see an instance's attributes
            FEATURES.lose([LOADING], "has no Weights.routing")
            FEATURES.require(LOADING)
        weights.routing.update(dict.fromkeys(self.source.names, _SOURCE))
        open_file = weights._get_handle  # a speculator adds files of its own
        weights._get_handle = lambda name: self.source if name == _SOURCE else open_file(name)

    def packed_layer(self, weights: tgi.Weights, prefix: str) -> str | None:
        """The stored name, after TGI's aliases, if the layer is a packed linear one."""
        layer = self._stored_name(weights, prefix)
        return None if layer is None or is_embedding(layer) else layer

    def packed_embedding(self, weights: tgi.Weights, prefix: str) -> ScaledEmbedding | None:
        layer = self._stored_name(weights, prefix)
        if layer is None or not (is_embedding(layer) or has_token_rows(layer)):
            return None
        kind = RowEmbedding if has_token_rows(layer) else QuantEmbedding
        table = kind(self._read(weights, layer), dtype=weights.dtype)
        return ScaledEmbedding(table, weights.device)

    def _stored_name(self, weights: tgi.Weights, prefix: str) -> str | None:
        if not weights.has_tensor(f"{prefix}.weight"):
            raise QuantdockError(
                f"{self.source.checkpoint.folder}: layer {prefix} is missing, and the model in "
                "config.json needs it: download or copy the checkpoint again"
            )
        return self.source.packed_layer(weights.get_filename(f"{prefix}.weight")[1])

    def packed_head(self, weights: tgi.Weights, prefix: str) -> nn.Module | None:
        """A packed head counts even where the config still ties it to the embedding."""
        prefix = next(filter(is_head, self.source.checkpoint.layers), prefix)
        if self.packed_layer(weights, prefix) is None:
            return None
        shards = rank_of(weights).count
        gathers = shards > 1 and weights.get_shape(f"{prefix}.weight")[0] % shards == 0
        if gathers:
            share = self.get_multi_weights_col(weights, [prefix], 0)
        else:
            share = self.get_weights(weights, prefix)
        head_class = tgi_module("layers.tensor_parallel").TensorParallelHead
        return head_class(share.get_linear(None), weights.process_group, gathers)

    def get_weights(self, weights: tgi.Weights, prefix: str) -> tgi.Weight:
        if (layer := self.packed_layer(weights, prefix)) is None:
            return self._dense.get_weights(weights, prefix)
        return Share([self._read(weights, layer)], weights.dtype, weights.device)

    def get_weights_col_packed(
        self, weights: tgi.Weights, prefix: str, block_sizes: int | list[int]
    ) -> tgi.Weight:
        if (layer := self.packed_layer(weights, prefix)) is None:
            return self._dense.get_weights_col_packed(weights, prefix, block_sizes)
        whole = self._read(weights, layer)
        share = rank_of(weights).columns(layer, whole, block_sizes)
        return Share([share], weights.dtype, weights.device)

    def get_multi_weights_col(
        self, weights: tgi.Weights, prefixes: list[str], dim: int
    ) -> tgi.Weight:
        layers = [self.packed_layer(weights, prefix) for prefix in prefixes]
        if not any(layers):
            return self._dense.get_multi_weights_col(weights, prefixes, dim)
        parts = [
            self._columns(weights, layer) if layer else weights.get_sharded(f"{prefix}.weight", 0)
            for prefix, layer in zip(prefixes, layers, strict=True)
        ]
        return Share(parts, weights.dtype, weights.device)

    def get_weights_row(self, weights: tgi.Weights, prefix: str) -> tgi.Weight:
        if (layer := self.packed_layer(weights, prefix)) is None:
            return self._dense.get_weights_row(weights, prefix)
        share = rank_of(weights).rows(layer, self._read(weights, layer))
        return Share([share], weights.dtype, weights.device)

    def _read(self, weights: tgi.Weights, layer: str) -> Weight:
        weight = self.source.weight(layer, weights.device)
        if weights.dtype == torch.float16:
            check_packed_fits_float16(layer, weight)
        return weight

    def _columns(self, weights: tgi.Weights, layer: str) -> Weight:
        rank, config = rank_of(weights), self.source.checkpoint.config
        share = rank.columns(layer, self._read(weights, layer))
        # TGI's NeoX expects its heads in this order, and reorders only a dense matrix.
        if config.get("model_type") == "gpt_neox" and layer.endswith(".query_key_value"):
            return separate_heads(share, config["num_attention_heads"] // rank.count)
        return share
