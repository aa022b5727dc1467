"""The memory that vLLM takes on its fullest rank, for one way to serve a model."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from quantdock.cache.layout import WIDTHS, RowLayout, copies_for
from quantdock.fit.machine import CUDA_CONTEXT, Load, Machine
from quantdock.fit.shape import Shape
from quantdock.fit.source import DENSE, Widths

STEP_TOKENS = 2048  # of prompts. More gain little, and cost activations and windows' pages
_PAGE_TOKENS = 128  # the most that a back end rounds to
_STATES = 3  # for each request: the current one, the last, and one for the prefix cache
_LIBRARIES = 310_000_000  # on a GPU: kernels, workspaces and graphs
_BLOCK_SLACK = 6_000_000  # torch rounds each weight up, and keeps some room between them
_TUNING = 1_900_000_000  # that the driver keeps for stacks once Triton has tuned the delta rule
_COMMUNICATION = 600_000_000  # NCCL's buffers
_PROCESSES = 1_600_000_000  # on a CPU: Python, torch and vLLM, in the server and its engine


class Setup(NamedTuple):
    widths: Widths
    cache_bits: int = DENSE
    tensor_ranks: int = 1
    stages: int = 1  # of a pipeline


def takes_low_bit_cache(shape: Shape) -> bool:
    return not (shape.latent or shape.head_size % 8 or shape.head_size > WIDTHS[-1])


@dataclass(frozen=True)
class Footprint:
    shape: Shape
    setup: Setup
    load: Load
    machine: Machine

    @cached_property
    def layers(self) -> float:
        """All in the blocks but the routed experts."""
        shape, ranks = self.shape, self.setup.tensor_ranks
        matrices = [matrix for block in shape.blocks for matrix in block.matrices]
        packed = sum(m.size / (ranks if m.is_split else 1) for m in matrices)
        # Latent attention multiplies by a dense copy of this one.
        copied = sum(m.size / ranks for m in matrices if m.name.endswith("kv_b_proj"))
        whole = packed * self.setup.widths.layers / 8 + 2 * (copied + shape.small_weights)
        return whole * self._stage_blocks / len(shape.blocks)

    @cached_property
    def expert_blocks(self) -> int:
        return min(self._stage_blocks, sum(bool(block.expert) for block in self.shape.blocks))

    @cached_property
    def experts(self) -> float:
        one = max(sum(matrix.size for matrix in block.expert) for block in self.shape.blocks)
        weights = one * self.shape.experts * self.expert_blocks / self.setup.tensor_ranks
        return weights * self.setup.widths.experts / 8

    @property
    def expert_layer(self) -> int:
        return math.ceil(self.experts / self.expert_blocks)

    @property
    def head(self) -> float:
        return self.shape.table_weights * self.setup.widths.head / 8 / self.setup.tensor_ranks

    @property
    def tables(self) -> float:
        """The head and the embedding."""
        both = self.head, self.head * self.setup.widths.embedding / self.setup.widths.head
        return max(both) if self.shape.is_tied or self.setup.stages > 1 else sum(both)

    @property
    def kv_heads(self) -> int:
        return max(1, self.shape.kv_heads // self.setup.tensor_ranks)

    @cached_property
    def token_bytes(self) -> int:
        """In one layer's cache."""
        if self._rows:
            return self.kv_heads * self._rows.row_bytes
        return 2 * (self.shape.latent or 2 * self.kv_heads * self.shape.head_size)

    @cached_property
    def page_tokens(self) -> int:
        """Or a few more. A page must also hold a recurrent layer's state."""
        state = max(block.state_bytes for block in self.shape.blocks) / self.setup.tensor_ranks
        return _PAGE_TOKENS * max(1, math.ceil(state / self.token_bytes / _PAGE_TOKENS))

    @property
    def step_tokens(self) -> int:
        return max(STEP_TOKENS, self.load.users, self.page_tokens)

    @cached_property
    def cache(self) -> int:
        """Enough that no request is preempted.

        vLLM puts layers of a kind in groups of one size, padding the last, and gives out pages
        to a whole group.
        """
        kinds = Counter((block.window, bool(block.state_bytes)) for block in self.shape.blocks)
        fewest, most = min(kinds.values()), max(kinds.values())
        group = most if most < 1.5 * fewest else fewest
        tokens = sum(math.ceil(n / group) * self._tokens(*kind) for kind, n in kinds.items())
        if (stages := self.setup.stages) > 1:
            group = min(group, math.ceil(group / stages) + (len(kinds) > 1))
        pages = (tokens + self.page_tokens) * group * self.token_bytes  # the first is reserved
        return math.ceil((pages + self._copies(pages)) / 1e6) * 10**6

    @cached_property
    def runtime(self) -> float:
        shape, ranks, users = self.shape, self.setup.tensor_ranks, self.load.users
        widest = max(
            max(matrix.outputs for matrix in block.matrices)
            + shape.experts_per_token * sum(matrix.outputs for matrix in block.expert)
            for block in set(shape.blocks)
        )
        activations = 2 * self.step_tokens * (2 * widest / ranks + 8 * shape.hidden)
        logits = 24 * users * shape.vocabulary
        if not self.machine.is_gpu:
            return _PROCESSES + 2 * activations + logits + self.head
        fixed = CUDA_CONTEXT + _LIBRARIES + _COMMUNICATION * (ranks * self.setup.stages > 1)
        fixed += _BLOCK_SLACK * self._stage_blocks + _TUNING * shape.is_recurrent
        return fixed + activations + logits + self._prompt_scratch

    @property
    def peak(self) -> float:
        """With all the experts. Before there is a cache, compiling copies the embedding."""
        shape, setup = self.shape, self.setup
        copy = shape.table_weights * setup.widths.embedding / 8 / setup.tensor_ranks
        starting = max(0, copy - self.cache) if self.machine.is_gpu else 0
        return self.layers + self.experts + self.tables + self.cache + self.runtime + starting

    @property
    def _stage_blocks(self) -> int:
        return math.ceil(len(self.shape.blocks) / self.setup.stages)

    @cached_property
    def _rows(self) -> RowLayout | None:
        bits = self.setup.cache_bits
        return None if bits == DENSE else RowLayout.of(bits, self.shape.head_size)

    def _tokens(self, window: int, is_recurrent: bool) -> int:
        """That all the requests hold in one group of layers."""
        (users, context), page = self.load, self.page_tokens
        if is_recurrent:
            return users * _STATES * page
        whole = users * page * math.ceil(context / page)
        if not window:
            return whole
        # Pages that have left a window come free only once the steps under way have ended.
        under_way = (2 + self.setup.stages) * self.step_tokens
        return min(whole + users * page, users * (window + 2 * page) + under_way)

    def _copies(self, pages: int) -> int:
        """A low-bit cache pays for 8-bit copies of recent tokens from the same memory."""
        if not self._rows:
            return 0
        heads = self.kv_heads * sum(not block.state_bytes for block in self.shape.blocks)
        row, copy = heads * self._rows.row_bytes, heads * self._rows.copy_bytes
        return copy * copies_for(self.load.users, 1, int(1.1 * pages), row, copy)

    @property
    def _prompt_scratch(self) -> int:
        """Where a cache that is low-bit or latent is expanded for a prompt."""
        shape, (users, context) = self.shape, self.load
        if shape.latent:
            tokens = min(1 << 16, max(8 * context, 4 * users * self.page_tokens))
            expanded = max(m.outputs for m in shape.blocks[0].matrices if "kv_b" in m.name)
            return 2 * tokens * (shape.latent + 2 * expanded // self.setup.tensor_ranks)
        if not self._rows:
            return 0
        windows = {min(block.window or context, context) for block in shape.blocks}
        tokens = sum(window + self.step_tokens for window in windows)
        return 4 * tokens * self.kv_heads * shape.head_size
