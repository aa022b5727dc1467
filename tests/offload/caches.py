"""Caches of numbered records, and offloaded layers beside their resident twins, on any device."""

import torch

from quantdock.layers.experts import QuantExperts
from quantdock.layers.offloading import OffloadedExperts
from quantdock.offload.cache import ExpertCache
from quantdock.offload.records import Records


def cache_of(counts, slots, device="cpu", words=32):
    """Every word of an expert's record is its number among all, plus the word's place."""
    numbers = torch.arange(sum(counts), dtype=torch.int32, device=device)
    stacks = numbers[:, None] + torch.arange(words, dtype=torch.int32, device=device)
    layers = [[Records([stack])] for stack in stacks.split(counts)]
    return ExpertCache(layers, slots, stacks.device)


def assert_consistent(cache, layer=None, experts=None):
    """The two tables agree, each slot holds its owner's bytes, and the chosen are there."""
    slots, owners = cache.table.slots.cpu(), cache.table.owners.cpu()
    (used,) = (owners >= 0).nonzero(as_tuple=True)
    assert (slots >= 0).sum() == len(used) and torch.equal(slots[owners[used]], used.int())
    words = cache.pool.view(torch.int32).cpu()[used]
    assert torch.equal(words, owners[used, None] + torch.arange(words.shape[1]))
    if experts is not None:
        numbers = cache.numbers[layer]
        known = experts[(experts >= 0) & (experts < len(numbers))].cpu()
        assert (slots[numbers.start + known] >= 0).all()


def routing(tokens, count, top_k, generator, device="cpu"):
    """Uneven, with repeats and absent experts."""
    draws = torch.rand(2, tokens, top_k, generator=generator)
    ids = (draws[0].square() * count * 1.05 - 0.05 * count).floor().clamp(min=-1).int()
    return ids.to(device), draws[1].to(device)


def twins(layers, card_bytes=0, **options):
    """Each list of experts as a resident layer and as an offloaded one, and the offloading."""
    resident, hosted = ([QuantExperts(each, **options) for each in layers] for _ in range(2))
    offloaded = OffloadedExperts(resident[0].places.device)
    for position, layer in reversed(list(enumerate(hosted))):
        offloaded.add(position, layer)
    offloaded.make_cache(card_bytes)
    return resident, hosted, offloaded


def assert_same_outputs(resident, hosted, batches, top_k=3):
    """Bit for bit. All layers are launched before any is compared, as in a model."""
    generator, device = torch.Generator().manual_seed(0), resident[0].places.device
    for tokens in batches:
        x = torch.randn(tokens, resident[0].in_features, generator=generator)
        x = x.to(device, resident[0].dtype)
        routes = [
            routing(tokens, layer.places.shape[1] - 1, top_k, generator, device)
            for layer in resident
        ]
        found = [layer(x, *route) for layer, route in zip(hosted, routes, strict=True)]
        for layer, route, result in zip(resident, routes, found, strict=True):
            assert torch.equal(result, layer(x, *route)), tokens
