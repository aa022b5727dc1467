"""A whole decoder layer of the Llama and Gemma families in one native call."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.kernels.cpu import CpuKernel, fields
from quantdock.kernels.cpu.attention import Batch, Scoring, pages
from quantdock.kernels.cpu.library import library


class Projection(NamedTuple):
    kernel: CpuKernel
    packed: Tensor
    bias: Tensor | None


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
        for kernel, packed, bias in self.qkv, self.out, self.gate_up, self.down:
            values += kernel.linear_fields(packed, bias)
        for gains, epsilon in self.norms:
            values += *fields.array(gains, torch.float32), fields.double(epsilon)
        self._struct = torch.tensor([*values, *self.scoring.fields, self.gelu], device="cpu")

    def step(
        self,
        cache: Tensor,
        slots: Tensor,
        batch: Batch,
        rotary: tuple[Tensor, Tensor],
        before: tuple[Tensor, Tensor | None],
        after: tuple[Tensor, Tensor | None],
    ) -> None:
        """Run the layer and add its tokens to the cache.

        ``rotary`` is each token's cosines and sines, for the first half of a head's rotated width.
        ``before`` and ``after`` are the residual stream and, optionally, a term kept apart from it.
        """
        rows = fields.rows
        library().call(
            "decoder_step",
            self._struct.data_ptr(),
            *pages(cache),
            *fields.array(slots, torch.int64),
            *batch.fields,
            *rows(rotary[0]),
            *rows(rotary[1]),
            *rows(before[0]),
            *rows(before[1]),
            *rows(after[0]),
            *rows(after[1]),
        )
