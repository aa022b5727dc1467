"""A whole decoder layer of the Llama and Gemma families in one native call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.kernels.cpu import CpuKernel, fields
from quantdock.kernels.cpu.attention import Batch, Scoring
from quantdock.kernels.cpu.fields import Fields, rows
from quantdock.kernels.cpu.library import library

Stream = tuple[Tensor, Tensor | None]  # the residual stream, and a term that is kept apart from it
MAX_PARTS = 3


class Part(NamedTuple):
    kernel: CpuKernel
    packed: Tensor
    bias: Tensor | None


Projection = Sequence[Part]  # their outputs lie side by side


class Norm(NamedTuple):
    """An RMS norm. Without gains it is left out."""

    gains: Tensor | None = None  # float32
    epsilon: float = 0.0


class Norms(NamedTuple):
    before_attention: Norm
    query: Norm
    key: Norm
    after_attention: Norm
    before_mlp: Norm
    after_mlp: Norm


class Tokens:
    """What the layers of one step share: each token's cache slot, request and position.

    ``cos`` and ``sin`` are [tokens, half of a head's rotated width].
    """

    def __init__(self, slots: Tensor, batch: Batch, cos: Tensor, sin: Tensor) -> None:
        self._owners = slots, batch, cos, sin
        self.fields = *fields.array(slots, torch.int64), *batch.fields, *rows(cos), *rows(sin)


@dataclass
class Decoder:
    qkv: Projection
    out: Projection
    gate_up: Projection
    down: Projection
    norms: Norms
    scoring: Scoring
    gelu: bool  # the tanh form; otherwise SiLU

    def __post_init__(self) -> None:
        values: list[int] = []
        for parts in self.qkv, self.out, self.gate_up, self.down:
            values.append(len(parts))
            for kernel, packed, bias in [*parts, *[parts[0]] * MAX_PARTS][:MAX_PARTS]:
                values += kernel.linear_fields(packed, bias)
        for gains, epsilon in self.norms:
            values += *fields.array(gains, torch.float32), fields.double(epsilon)
        self._struct = torch.tensor([*values, *self.scoring.fields, self.gelu], device="cpu")

    def step(self, pages: Fields, tokens: Tokens, before: Stream, after: Stream) -> None:
        """Run the layer from ``before`` into ``after``, and add its tokens to the cache."""
        streams = *rows(before[0]), *rows(before[1]), *rows(after[0]), *rows(after[1])
        library().call("decoder_step", self._struct.data_ptr(), *pages, *tokens.fields, *streams)
