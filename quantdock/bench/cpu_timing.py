"""Timing on the CPU, where contenders take turns so that a busy spell costs them all alike."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from quantdock.bench.gpu_timing import relative_error

CHECKED_OUTPUTS = 256
ROUNDS = 5

Layer = Callable[[Tensor], Tensor]


@dataclass
class Contender:
    copies: Iterator[Layer]
    nbytes: int
    checked_rows: Tensor  # dense, for the first outputs
    seconds: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))


def take_turn(contender: Contender, x: Tensor) -> float:
    """Time calls for a moment and return the last one's relative error."""
    time.sleep(0.01)  # lets the previous contender's threads stop spinning
    deadline = time.perf_counter() + 0.02
    for layer in contender.copies:
        start = time.perf_counter()
        y = layer(x)
        contender.seconds[len(x)].append(time.perf_counter() - start)
        if time.perf_counter() > deadline:
            break
    wanted = x @ contender.checked_rows.T
    return relative_error(y[:, :CHECKED_OUTPUTS], wanted)


def take_turns(
    contenders: Mapping[str, Contender], inputs: int, batches: Sequence[int]
) -> dict[str, float]:
    """Fills in their times, and gives each one's largest error."""
    errors = dict.fromkeys(contenders, 0.0)
    for tokens in batches:
        x = torch.randn(tokens, inputs)
        for _ in range(ROUNDS if tokens <= 16 else 3):
            for name, contender in contenders.items():
                errors[name] = max(errors[name], take_turn(contender, x))
    return errors
