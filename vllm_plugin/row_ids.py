"""How packed layers find their place in a model, without our knowing its names or its cuts.

In place of a layer's tensors the model is handed one number for each output row, shaped like
GPTQ's ``qweight``. The model's own loader renames, fuses, reorders and shards these tickets as it
would the weight. Those that end up in a layer say which rows of which checkpoint layer it needs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from quantdock.checkpoint.reader import Checkpoint
from quantdock.errors import QuantdockError
from quantdock.plan.float16 import check_packed_fits_float16
from quantdock.weight import Weight
from quantdock.weight.sharding import select_outputs

NO_TICKET = -1
_ROW_BITS = 32


def ticket_holder(rows: int, weight_loader: Callable[..., Any]) -> nn.Parameter:
    """A ``qweight`` parameter for vLLM to load tickets into."""
    holder = nn.Parameter(torch.full((1, rows), NO_TICKET, device="cpu"), requires_grad=False)
    vars(holder).update(output_dim=1, weight_loader=weight_loader)
    return holder


class Tickets:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._names = list(checkpoint.layers)
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._redeemed: Counter[str] = Counter()

    def issue(self, name: str) -> Tensor:
        rows = torch.arange(self.checkpoint.layers[name].out_features, device="cpu")
        return (rows + (self._numbers[name] << _ROW_BITS))[None]

    def name(self, tickets: Tensor) -> str:
        """The layer of the first ticket."""
        return self._names[int(tickets.flatten()[0]) >> _ROW_BITS]

    def redeem(
        self, tickets: Tensor, in_features: int, device: torch.device
    ) -> list[tuple[str, Weight]]:
        """The rows, in order, as a weight for each run that comes from one layer."""
        tickets = tickets.flatten()
        _, lengths = (tickets >> _ROW_BITS).unique_consecutive(return_counts=True)
        parts = []
        for run in tickets.split(lengths.tolist()):
            name, rows = self.name(run), run & ((1 << _ROW_BITS) - 1)
            if self.checkpoint.layers[name].in_features != in_features:
                raise self.misfit(name, f"{in_features} inputs")
            weight = self.checkpoint.weight(name, device)
            if not torch.equal(rows, torch.arange(weight.out_features, device="cpu")):
                weight = select_outputs(weight, rows.to(device))
            if torch.get_default_dtype() == torch.float16:  # the model's, while vLLM loads
                check_packed_fits_float16(name, weight)
            self._redeemed[name] += len(rows)
            parts.append((name, weight))
        return parts

    def check_rows_used(self, ranks: int) -> None:
        """vLLM cuts what it needs from a layer that is too tall, and says nothing."""
        for name, rows in self._redeemed.items():
            if rows * ranks < self.checkpoint.layers[name].out_features:
                raise self.misfit(name, "fewer outputs")

    def misfit(self, name: str, expected: str) -> QuantdockError:
        layer = self.checkpoint.layers[name]
        return QuantdockError(
            f"{self.checkpoint.folder}: layer {name} has {layer.out_features} outputs and "
            f"{layer.in_features} inputs, but the model in config.json has {expected}"
        )
