"""What the maps are fitted to: a few short texts that come with the package, spread over all of
the model's positions. Nothing in it depends on how the model is served."""

import random
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantdock.cache.maps import CacheMaps, Moments, fit_map
from quantdock.errors import QuantdockError

_TOKENS = 384
# Slow rotary frequencies turn a key's bias over thousands of tokens, so texts also stand far back.
_DEPTHS = 0, 1 / 32, 1 / 8, 1 / 2, 1 / 64, 1, 1 / 4, 1 / 16


class Sample(NamedTuple):
    tokens: list[int]
    offset: int  # added to every position but the first


def samples(tokenizer: Any, text_config: Any) -> list[Sample]:
    """Without a tokenizer, random tokens stand in for the texts."""
    vocabulary = text_config.vocab_size
    positions = getattr(text_config, "max_position_embeddings", None) or _TOKENS
    texts = files(__package__).joinpath("calibration.txt").read_text("utf-8").split("\n<|next|>\n")
    generator, length = random.Random(0), min(_TOKENS, positions)
    found = []
    for text, depth in zip(texts, _DEPTHS, strict=True):
        ids = [] if tokenizer is None else [i for i in _encode(tokenizer, text) if i < vocabulary]
        if len(ids) < _TOKENS // 4:
            ids = [int(generator.random() * vocabulary) for _ in range(length)]
        found.append(Sample(ids[:length], int(depth * (positions - length))))
    return found


def _encode(tokenizer: Any, text: str) -> list[int]:
    """No chat template: it may hold today's date, and the maps must never change."""
    question, _, answer = text.partition("\n<|answer|>\n")
    return list(tokenizer.encode(f"User: {question}\n\nAssistant: {answer}" if answer else text))


class Observations:
    """What one layer's cache has seen. Tensors are [heads, tokens, head size]."""

    def __init__(self, heads: int, head_size: int) -> None:
        self.heads, self.queries = heads, Moments.empty(heads, head_size)
        # For the keys, and for the values.
        self.firsts, self.others = (
            [Moments.empty(heads, head_size) for _ in range(2)] for _ in range(2)
        )

    def add_rows(self, keys: Tensor, values: Tensor, opens_text: bool) -> None:
        for side, vectors in enumerate((keys, values)):
            self.firsts[side].add(vectors[:, : int(opens_text)])
            self.others[side].add(vectors[:, int(opens_text) :])

    def add_queries(self, queries: Tensor) -> None:
        self.queries.add(queries.reshape(self.heads, -1, queries.shape[-1]))

    def fit(self, width: int, layer: str) -> CacheMaps:
        if not all(
            each.sums.isfinite().all() for each in (self.queries, *self.firsts, *self.others)
        ):
            raise QuantdockError(
                f"{layer} gave NaN or infinity while its KV cache was calibrated: "
                "check the model with `quantdock eval`, or serve it in a wider dtype"
            )
        # A key's error counts through the queries. A value's counts alike in every direction:
        # weighing it by the next layer's matrix gains only a twentieth.
        by_queries = self.queries.second
        alike = torch.ones_like(by_queries[..., 0]).diag_embed()
        sides = zip(self.others, self.firsts, (by_queries, alike), strict=True)
        return CacheMaps(*(fit_map(*side, width) for side in sides))
