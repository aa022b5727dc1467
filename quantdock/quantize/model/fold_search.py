"""Where a scale on a layer's input can go. Each guess is tried, and kept if it changes nothing."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from quantdock.quantize.model.block import Block
from quantdock.quantize.model.streams import Call
from quantdock.quantize.model.tracing import Event, in_each_expert, reads_the_routed_tokens
from quantdock.quantize.rounding.channel_scales import WIDEST_RATIO
from quantdock.quantize.rounding.folds import (
    Fold,
    QueryKey,
    Tensors,
    fold_query_key,
    fold_scale,
    per_key_channel,
)

_NEAREST_LAYERS = 4
# Of the change that half the fold makes. Rounding leaves about a millionth.
_TOLERANCE = 1e-4


class FoldFinder:
    def __init__(
        self,
        block: Block,
        call: Call,
        events: list[Event],
        groups: list[list[Event]],
        norms: Mapping[str, float],
    ) -> None:
        self._block, self._call, self._events, self._norms = block, call, events, norms
        self._expected = self._results({})
        self._routed = [group for group in groups if reads_the_routed_tokens(group, events)]
        self._of_norm: dict[str, Fold | None] = {}

    def find(self, group: list[Event]) -> list[Fold | None]:
        """One for each of the stages that ``group`` stands for."""
        if group[0].expert is None or group in self._routed:
            norm = self._norm_before(group)
            if norm is None:
                return [self._first_proven(self._through_layers(group))]
            if norm.name not in self._of_norm:
                self._of_norm[norm.name] = self._first_proven(self._through_norm(norm))
            return [self._of_norm[norm.name]]
        experts = self._block.module.get_submodule(group[0].experts or "")
        # The other experts' biases could differ from those of the one that is tried.
        fold = None if experts._parameters else self._first_proven(self._through_layers(group))
        producers = [event for event in self._events if fold and event.name == fold.producer]
        return [
            fold and replace(fold, producer=names[-1], readers=names[:-1])
            for names in in_each_expert(self._block, [*group, *producers])
        ]

    def with_key_fold(self, pair: QueryKey) -> QueryKey:
        """Rotary embeddings mix channels in pairs, and a norm on the keys undoes any scale."""
        tensors, keys = self._block.tensors(), len(self._block.weight(pair.key))
        for tied in 1, 2:
            guess = replace(pair, tied_channels=tied)
            scale = per_key_channel(self._random_scale(keys // tied), guess)
            if self._is_proven(fold_query_key(tensors, guess, scale), pair.key):
                return guess
        return pair

    def _before(self, event: Event) -> list[Event]:
        return self._events[: self._events.index(event)][::-1]

    def _norm_before(self, group: list[Event]) -> Event | None:
        first = group[0]
        norms = (event for event in self._before(first) if event.name in self._norms)
        if first.expert:  # it is given only some of the rows
            return next((n for n in norms if n.y.shape[-1] == first.x.shape[-1]), None)
        return next((norm for norm in norms if first.reads(norm.y)), None)

    def _readers(self, tensor: Tensor) -> list[Event]:
        return [e for e in self._events if e.module.weight.ndim == 2 and e.reads(tensor)]

    def _through_norm(self, norm: Event) -> Iterator[Fold]:
        readers = [event.name for event in self._readers(norm.y) if not event.expert]
        for group in self._routed:
            if self._norm_before(group) is norm:
                readers += [name for each in in_each_expert(self._block, group) for name in each]
        channels = len(norm.module.weight)
        widths = {self._block.weight(name).shape[1] for name in readers}
        if len(widths) == 1 and (columns := widths.pop()) % channels == 0:
            repeats, offset = columns // channels, self._norms[norm.name]
            yield Fold(norm.name, tuple(readers), channels, repeats, channels, offset)

    def _through_layers(self, group: list[Event]) -> Iterator[Fold]:
        first, columns = group[0], group[0].x.shape[-1]
        if group in self._routed:
            return
        readers = tuple(e.name for e in self._readers(first.x) if e.expert == first.expert)
        earlier = [
            event
            for event in self._before(first)
            if isinstance(event.module, nn.Linear) and event.expert == first.expert
        ]
        repeats, head_dim = heads_around(self._block, first.name)
        for event in earlier[:_NEAREST_LAYERS]:
            for each in dict.fromkeys([repeats, 1]):
                fits = each == 1 or columns % (each * head_dim) == 0
                if fits and columns // each <= len(event.module.weight):
                    yield Fold(event.name, readers, columns // each, each, head_dim)

    def _first_proven(self, guesses: Iterator[Fold]) -> Fold | None:
        def is_right(fold: Fold) -> bool:
            scale = self._random_scale(fold.channels)
            folded = fold_scale(self._block.tensors(), fold, scale)
            return self._is_proven(folded, fold.producer)

        return next(filter(is_right, guesses), None)

    def _random_scale(self, channels: int) -> Tensor:
        """As wide as any that a method chooses, so that it meets the same clamps."""
        exponents = torch.rand(channels, generator=torch.Generator().manual_seed(0)) * 2 - 1
        return (WIDEST_RATIO**exponents).to(self._block.device)

    def _is_proven(self, folded: Tensors, half: str) -> bool:
        """Half the fold must show, or the probe says nothing about this part of the block."""
        halved = {name: tensor for name, tensor in folded.items() if name.startswith(f"{half}.")}
        return self._change(folded) < _TOLERANCE * min(1.0, self._change(halved))

    def _change(self, tensors: Tensors) -> float:
        return sum(
            float(((new - old).norm(dim=-1) / old.norm(dim=-1).clamp(min=1e-20)).mean())
            for new, old in zip(self._results(tensors), self._expected, strict=True)
        )

    def _results(self, tensors: Tensors) -> list[Tensor]:
        """With what the block leaves for later ones in its arguments."""
        output = self._block.run(self._call, tensors)
        given = (*self._call.args, *self._call.kwargs.values())
        leaves = tree_leaves([output, [dict(each) for each in given if isinstance(each, Mapping)]])
        tensors_only = (leaf for leaf in leaves if isinstance(leaf, Tensor))
        return [leaf.clone() for leaf in tensors_only if leaf.is_floating_point() and leaf.numel()]


def heads_around(block: Block, layer: str) -> tuple[int, int]:
    """Query heads for each value head, and their size, if the layer is part of an attention."""
    owner = block.module.get_submodule(layer.rpartition(".")[0])
    head_dim = getattr(owner, "head_dim", None) or 1
    return getattr(owner, "num_key_value_groups", 1), head_dim
