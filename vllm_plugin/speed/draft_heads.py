"""A draft reads its whole output head for every token, and a dense one outweighs its layers.

A greedy draft needs only the likeliest token. A 4-bit copy of the head draws up a shortlist, and
the head's own rows choose from it. The target never sees the copy, so no answer depends on it.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from quantdock.layers.linear import QuantLinear
from quantdock.layers.warmup import compile_kernels
from vllm_plugin import features

SWITCH_VARIABLE = "QUANTDOCK_DRAFT_HEADS"
LISTED = 64  # one token for each remainder of its number: common tokens have neighbouring ones
_BITS, _GROUP_SIZES = 4, (128, 64, 32)
_SCRATCH_ELEMENTS = 1 << 22
_ROWS_PER_LISTED = 6  # a listed row is moved three times, and the copy saves over half a head


class Shortlist:
    def __init__(self, head: Any) -> None:
        self._head, self.copy = head, _rounded(head)
        self.most_tokens = len(head.weight) // (_ROWS_PER_LISTED * LISTED)

    def logits(self, hidden: Tensor) -> Tensor:
        """Exact for the listed tokens, and minus infinity for the others."""
        rough = self.copy.forward(hidden)
        places = rough.unflatten(1, (-1, LISTED)).mT.contiguous().argmax(2)
        listed = torch.arange(LISTED, device=places.device).add(places, alpha=LISTED)
        exact = nn.functional.embedding(listed, self._head.weight) @ hidden[:, :, None]
        logits = torch.full_like(rough, -torch.inf, dtype=torch.float32)  # for vLLM's fast argmax
        return logits.scatter_(1, listed, exact[:, :, 0].float())

    def refresh(self) -> None:
        """In place, where CUDA graphs read it."""
        for old, new in zip(self.copy.buffers(), _rounded(self._head).buffers(), strict=True):
            old.copy_(new)


def shortlist_heads(speculator: Any) -> None:
    """Of a speculator that has its model. Its head may be the target's, but not its processor."""
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator

    needs_every_logit = speculator.use_draft_logits or speculator.enable_adaptive_verification
    if needs_every_logit or not isinstance(speculator, AutoRegressiveSpeculator):
        return
    made = {head: Shortlist(head) for head in output_heads(speculator.model) if _gains(head)}
    made = {head: each for head, each in made.items() if "reference" not in each.copy.kernel}
    for each in made.values():
        compile_kernels(each.copy, each.most_tokens)
    for processor in speculator.model.modules():
        if made and isinstance(processor, LogitsProcessor):
            processor._apply_head = functools.partial(_apply_head, processor._apply_head, made)
    speculator.quantdock_shortlists = list(made.values())


def refresh(speculator: Any) -> None:
    for shortlist in getattr(speculator, "quantdock_shortlists", ()):
        shortlist.refresh()


def output_heads(model: nn.Module) -> list[Any]:
    """Some tied models, such as Gemma-2, have no head and multiply by their embedding."""
    from vllm.model_executor.layers import vocab_parallel_embedding as vocab

    tables = [each for each in model.modules() if isinstance(each, vocab.VocabParallelEmbedding)]
    return [table for table in tables if isinstance(table, vocab.ParallelLMHead)] or tables


def _apply_head(
    original: Any, shortlists: dict[Any, Shortlist], head: Any, hidden: Tensor, bias: Tensor | None
) -> Any:
    shortlist = shortlists.get(head)
    if shortlist and bias is None and hidden.ndim == 2 and len(hidden) <= shortlist.most_tokens:
        return shortlist.logits(hidden)
    return original(head, hidden, bias)


def _gains(head: Any) -> bool:
    if not type(head.quant_method).__name__.startswith("Unquantized"):
        return False
    tokens, inputs = head.weight.shape
    fits = not (tokens % LISTED or inputs % _GROUP_SIZES[-1])
    return bool(fits and tokens >= _ROWS_PER_LISTED * LISTED)


def _rounded(head: Any) -> QuantLinear:
    """To the nearest level. Rows of padding repeat the last token, and so keep none off a list."""
    from quantdock.quantize.rounding.grid import affine_grid, group_range, split_groups

    weight, parts = head.weight.data, []
    size = next(size for size in _GROUP_SIZES if weight.shape[1] % size == 0)
    last = max(head.shard_indices.num_org_elements - 1, 0)
    tokens = torch.arange(len(weight), device=weight.device).clamp(max=last)
    for some in tokens.split(max(1, _SCRATCH_ELEMENTS // weight.shape[1])):
        rows = weight[some].float()
        grid = affine_grid(*group_range(split_groups(rows, size)), _BITS, size, symmetric=False)
        parts.append(grid.to_weight(grid.round(rows)))
    return QuantLinear(parts, dtype=weight.dtype)


@features.patch("vllm.v1.worker.gpu.spec_decode.eagle.utils:_should_share", features.PACKED_DRAFTS)
def should_share(original: Any, model: Any, flag: str, own: Any, targets: Any, /) -> bool:
    """vLLM compares two tables by their ``weight``, which is empty in every packed one."""
    if not (getattr(model, flag, False) and hasattr(own, "packed") and hasattr(targets, "packed")):
        return bool(original(model, flag, own, targets))
    ours, theirs = list(own.packed.buffers()), list(targets.packed.buffers())
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
