"""Where one rank keeps its experts. It is decided before the first weight is read."""

import math
from typing import Any

import torch
from torch import nn
from vllm.model_executor.offloader import get_offloader

from quantdock.checkpoint.config.names import is_expert
from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.kernels.base import DENSE_BITS
from quantdock.layers.offloading import OffloadedExperts
from quantdock.memory import free_bytes, size_text
from quantdock.offload.budget import SMALLEST_CACHE, layers_to_host
from vllm_plugin import features
from vllm_plugin.offload import report, room, settings

_ANY_EXPERT = "model.layers.1.mlp.experts.0.up_proj"
_HOST_RESERVE = 2 << 30  # that a rank takes later, for compiling and for requests


def bytes_per_weight(source: Checkpoint | Spec) -> float:
    """Of the experts as the kernels hold them, roughly."""
    if isinstance(source, Spec):
        bits, group_size = source.layer_settings(_ANY_EXPERT) or (DENSE_BITS, -1)
        return (bits + 16 / group_size * (group_size > 0)) / 8
    named = {name: layer for name, layer in source.layers.items() if is_expert(name)}
    dense = sum(
        math.prod(source.files.headers[n].shape) for n in source.dense_names if is_expert(n)
    )
    layers = (named if named or dense else source.layers).values()  # some models have other names
    weights = [layer.out_features * layer.in_features for layer in layers]
    held = (max(each.nbytes, each.bits * n / 8) for each, n in zip(layers, weights, strict=True))
    return (sum(held) + dense * DENSE_BITS / 8) / (sum(weights) + dense)


class Placement:
    """``layers`` are vLLM's layers of experts, in the model's order and still empty."""

    def __init__(
        self, model: nn.Module, layers: list[Any], config: Any, source: Checkpoint | Spec
    ) -> None:
        self._layers, self._config, device = layers, config, layers[0].w2_weight.device
        self.experts = OffloadedExperts(device)
        self._setting = settings.expert_memory(config.additional_config)
        weights = max(each.w13_weight.numel() + each.w2_weight.numel() for each in layers)
        count, layer_bytes = len(layers), math.ceil(weights * bytes_per_weight(source))
        total, smallest = count * layer_bytes, min(count, SMALLEST_CACHE) * layer_bytes
        offloader: Any = get_offloader()
        if isinstance(self._setting, int):
            self._card_bytes = self._setting
        elif self._setting == settings.AUTO:
            self._card_bytes = max(smallest, room.before_loading(model, layers, config, device))
        else:
            self._card_bytes = max(smallest, total - offloader.cpu_offload_max_bytes)
        host_bytes = max(
            0, free_bytes(torch.device("cpu")) // settings.ranks_here(config) - _HOST_RESERVE
        )
        hosted = layers_to_host(count, layer_bytes, self._card_bytes, host_bytes)
        self._hosted = layers[count - hosted :]  # the first ones repeat their choices least
        if hosted and hasattr(offloader, "cpu_offload_bytes"):  # any rest is for other layers
            offloader.cpu_offload_bytes += total - self._card_bytes

    def take(self, layer: Any) -> bool:
        """Moves a layer that has just been packed, if its place is the host. See ``Mover``."""
        if layer in self._hosted:
            self.experts.add(self._hosted.index(layer), layer.packed)
        return bool(self._hosted)

    def finish(self) -> None:
        if self._grows_after_profiling():
            self.experts.make_cache(0)
        elif self._hosted:
            held = sum(t.nbytes for each in self._layers for t in each.packed.buffers())
            self._make_cache(self._card_bytes - (held - self.experts.host_bytes))

    def grow(self, available: int) -> int:
        """Takes what the KV cache can spare of ``available`` bytes, and returns the rest."""
        if not (self.experts.cache and self._grows_after_profiling()):
            return available
        before = self.experts.cache.pool.nbytes
        spare = max(0, available - room.for_kv_cache(self._config, available))
        return available + before - self._make_cache(before + spare)

    def _grows_after_profiling(self) -> bool:
        """vLLM measures nothing if it is given the KV cache's size, and cannot free a sleeper's."""
        config = self._config
        is_fixed = (
            config.cache_config.kv_cache_memory_bytes or config.model_config.enable_sleep_mode
        )
        is_measured = features.has(features.MEASURED_EXPERT_MEMORY) and not is_fixed
        return bool(self._hosted) and self._setting == settings.AUTO and is_measured

    def _make_cache(self, card_bytes: int) -> int:
        cache = self.experts.make_cache(card_bytes)
        features.logger.info(
            "quantdock: the experts of %d of %d layers are in host memory (%s), and the GPU caches "
            "%d of those %d (%s)",
            len(self._hosted),
            len(self._layers),
            size_text(self.experts.host_bytes),
            len(cache.pool),
            len(cache.table.slots),
            size_text(cache.pool.nbytes),
        )
        threads, is_given = settings.expert_threads(self._config)
        if threads and (share := self.experts.share_with_cpu(threads, if_it_pays=not is_given)):
            verdict = "and are used" if self.experts.sharing else "which does not pay"
            features.logger.info(
                "quantdock: %d CPU threads could compute %.0f%% of the misses, %s",
                *(threads, 100 * share, verdict),
            )
        report.start(cache, logs=self._config.parallel_config.rank == 0)
        return cache.pool.nbytes
