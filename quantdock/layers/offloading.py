"""Layers of experts whose weights move to host memory, behind one cache on the card."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.kernels import kernel_named
from quantdock.kernels.cpu import gpu_experts
from quantdock.layers.experts import AlikeExperts, QuantExperts, StackedWeight
from quantdock.offload.budget import Group, choose_slots
from quantdock.offload.cache import ExpertCache
from quantdock.offload.records import Records
from quantdock.offload.sharing import WORTHWHILE, Sharing


class _Hosted(NamedTuple):
    number: int  # of the group in its layer
    products: list[StackedWeight]
    records: Records


def _large_names(product: StackedWeight) -> list[str]:
    kernel = kernel_named(product.kernel)
    if not kernel.cached_tensors:
        raise QuantdockError(f"the {kernel.name} kernel cannot read experts from a cache")
    return product.names[: kernel.cached_tensors]


def _dealt(products: list[StackedWeight], stacks: list[Tensor]) -> list[dict[str, Tensor]]:
    """Each product's part of a record's stacks, by name."""
    rest = iter(stacks)
    names = map(_large_names, products)
    return [dict(zip(own, islice(rest, len(own)), strict=True)) for own in names]


def _hold(products: list[StackedWeight], stacks: list[Tensor]) -> None:
    for product, own in zip(products, _dealt(products, stacks), strict=True):
        product._buffers.update(own)


def _to_host(number: int, group: AlikeExperts) -> _Hosted:
    products = group.products
    records = Records([each.get_buffer(name) for each in products for name in _large_names(each)])
    _hold(products, records.views(records.rows))
    return _Hosted(number, products, records)


class OffloadedExperts:
    """Their large buffers become views of host memory; small ones, such as biases, stay.

    The layers can run once there is a ``cache``.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.cache: ExpertCache | None = None
        self.sharing: Sharing | None = None
        self._cached: list[tuple[QuantExperts, list[_Hosted]]] = []  # by their numbers in it
        self._layers: dict[int, tuple[QuantExperts, list[_Hosted]]] = {}

    def add(self, position: int, layer: QuantExperts) -> None:
        """``position`` orders the layers as the model runs them."""
        self._layers[position] = layer, [_to_host(*each) for each in enumerate(layer.groups)]

    @property
    def host_bytes(self) -> int:
        """Of the buffers that lie there."""
        hosted = (each.records for _, own in self._layers.values() for each in own)
        return sum(stack.nbytes for records in hosted for stack in records.views(records.rows))

    def make_cache(self, card_bytes: int) -> ExpertCache:
        """In place of any earlier one, whose CUDA graphs must not run again.

        It exceeds ``card_bytes`` only if the smallest cache does.
        """
        layers = [self._layers[position] for position in sorted(self._layers)]
        groups = [[Group(*each.records.rows.shape) for each in own] for _, own in layers]
        slots = choose_slots(groups, card_bytes)
        self._drop_cache()
        for _, own in layers:
            for large in [each for each in own if each.records.size > slots.size]:
                stacks = large.records.views(large.records.rows)
                _hold(large.products, [stack.to(self.device).contiguous() for stack in stacks])
            own[:] = [each for each in own if each.records.size <= slots.size]
        self._cached = layers = [(layer, own) for layer, own in layers if own]
        records = [[each.records for each in own] for _, own in layers]
        self.cache = cache = ExpertCache(records, slots.count, self.device)
        for index, (layer, own) in enumerate(layers):
            counts, numbers = [len(each.records.rows) for each in own], cache.numbers[index]
            tables = cache.table.slots[numbers.start : numbers.stop].split(counts)
            for (_, products, held), numbered in zip(own, tables, strict=True):
                views = _dealt(products, held.views(cache.pool))
                for product, cached in zip(products, views, strict=True):
                    product.cached, product.slots = cached, numbered
            starts = zip(own, accumulate(counts, initial=0), strict=False)
            firsts = {each.number: at for each, at in starts}
            layer.through_cache = partial(_fetch_and_run, cache, index, firsts)
        return cache

    def share_with_cpu(self, threads: int, *, if_it_pays: bool) -> float:
        """Lets the CPU compute some of the cache's misses. Returns its measured share."""
        if not (self.cache and (readable := self._readable())):
            return 0
        first = self._cached[min(readable)][0]
        like = torch.empty(first.in_features, dtype=first.dtype, device="meta")
        sharing = Sharing(self.cache, readable, like, threads)
        if sharing.share >= WORTHWHILE or not if_it_pays:
            self.sharing = sharing
            for index in readable:
                layer = self._cached[index][0]
                assert layer.through_cache is not None
                layer.through_cache = partial(layer.through_cache, sharing=sharing)
        return sharing.share

    def refresh(self) -> None:
        """After new weights were copied into the layers' buffers."""
        if self.cache:
            self.cache.clear()
        if self.sharing:
            self.sharing.restart(self._readable())

    def _readable(self) -> dict[int, gpu_experts.GpuLayer]:
        found, width = {}, self._cached[0][0].in_features
        for index, (layer, own) in enumerate(self._cached):
            (group, *others), records = layer.groups, own[0].records
            stacks = [product.stack for product in group.products]
            is_whole = group.fused and not (others or layer.in_steps)
            is_tiled = is_whole and "cuda" in layer.kernel and layer.in_features == width
            if is_tiled and gpu_experts.can_read(stacks, group.activation):
                arguments = records.rows, records.offsets, stacks, group.activation
                found[index] = gpu_experts.describe(*arguments)
        return found

    def _drop_cache(self) -> None:
        self.sharing = None
        for layer, own in self._layers.values():
            layer.through_cache = None
            for product in (product for each in own for product in each.products):
                product.cached, product.slots = {}, None
        if self.cache and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            self.cache = None
            torch.cuda.empty_cache()


def _fetch_and_run(
    cache: ExpertCache,
    index: int,
    firsts: dict[int, int],
    places: Tensor,
    step: Callable[..., Any],
    x: Tensor,
    experts: Tensor,
    *weights: Tensor,
    sharing: Sharing | None = None,
) -> Any:
    """Only a step with routing weights runs whole experts, which the CPU can share."""
    if sharing and weights:
        return sharing.run(index, step, x, experts, *weights)
    wanted = experts
    if len(places) > 1:  # the cache numbers a layer's experts group by group, from each one's first
        by_group, wanted = places[:, experts.clamp(min=-1)], torch.full_like(experts, -1)
        for number, first in firsts.items():
            wanted = torch.where(by_group[number] < 0, wanted, by_group[number] + first)
    cache.bring(index, wanted.contiguous())
    return step(x, experts, *weights)
