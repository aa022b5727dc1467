"""Layers of experts whose weights move to host memory, behind one cache on the card."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, islice
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.kernels import kernel_named
from quantdock.layers.experts import AlikeExperts, QuantExperts, StackedWeight
from quantdock.offload.budget import Group, choose_slots
from quantdock.offload.cache import ExpertCache
from quantdock.offload.records import Records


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

    The layers can run once there is a ``cache``. New weights may be copied into their buffers,
    after which the cache must be cleared.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.cache: ExpertCache | None = None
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
        layers = [(layer, own) for layer, own in layers if own]
        records = [[each.records for each in own] for _, own in layers]
        self.cache = cache = ExpertCache(records, slots.count, self.device)
        for index, (layer, own) in enumerate(layers):
            counts, numbers = [len(each.records.rows) for each in own], cache.numbers[index]
            tables = cache.ledger.slots[numbers.start : numbers.stop].split(counts)
            for (_, products, held), table in zip(own, tables, strict=True):
                views = _dealt(products, held.views(cache.pool))
                for product, cached in zip(products, views, strict=True):
                    product.cached, product.slots = cached, table
            firsts = zip(own, accumulate(counts, initial=0), strict=False)
            layer.bring = partial(_bring, cache, index, {each.number: at for each, at in firsts})
        return cache

    def _drop_cache(self) -> None:
        for layer, own in self._layers.values():
            layer.bring = None
            for product in (product for each in own for product in each.products):
                product.cached, product.slots = {}, None
        if self.cache and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            self.cache = None
            torch.cuda.empty_cache()


def _bring(
    cache: ExpertCache, index: int, firsts: dict[int, int], by_group: Sequence[Tensor]
) -> None:
    """The cache numbers a layer's experts group by group, from each group's first."""
    experts = None
    for number, first in firsts.items():
        own = by_group[number]
        experts = own if experts is None else torch.where(own < 0, experts, own + first)
    assert experts is not None
    cache.bring(index, experts)
