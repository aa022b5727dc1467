"""A step's inputs from the runner's request state. Argument order is vLLM's.

``requests`` gives each batch row's index in that state, and ``starts`` its first token in the batch.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def _spans(requests: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    bounds = starts.tolist()
    return zip(requests.tolist(), bounds, bounds[1:], strict=False)


def _request_of_token(requests: Tensor, starts: Tensor) -> Tensor:
    return requests.repeat_interleave(starts[: len(requests) + 1].diff())


def gather_block_table(
    table: Tensor, output: Tensor, requests: Tensor, num_blocks: Tensor, padded_rows: int
) -> None:
    for row, request in enumerate(requests.tolist()):
        used = int(num_blocks[request])
        output[row, :used] = table[request, :used]


def cache_slots(
    table: Tensor,
    slots: Tensor,
    requests: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    slots.fill_(padding)
    if enabled:
        owners = _request_of_token(requests, starts)
        at = positions[: len(owners)]
        slots[: len(owners)] = table[owners, at // block_size].long() * block_size + at % block_size


def encoder_slots(
    starts: Tensor, positions: Tensor, table: Tensor, slots: Tensor, block_size: int
) -> None:
    rows = torch.arange(len(starts) - 1)
    cache_slots(table, slots, rows, starts, positions, block_size, True, -1)


def prompt_inputs(
    input_ids: Tensor,
    next_tokens: Tensor,
    requests: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    for request, start, stop in _spans(requests, starts):
        first, length = int(computed[request]), int(prefill_lengths[request])
        if first < length:
            after = first + stop - start
            input_ids[start:stop] = tokens[request, first:after]
            next_tokens[0, request] = tokens[request, after] if after < length else 0


def prompt_targets(
    count: int, starts: Tensor, requests: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    """The token that follows each token of the batch."""
    targets = torch.zeros(count, dtype=torch.int64)
    for request, start, stop in _spans(requests, starts):
        first = int(computed[request]) + 1
        following = tokens[request, first : first + stop - start]
        targets[start : start + len(following)] = following
    return targets


def positions_and_lengths(
    requests: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    rows = len(requests)
    counts, done = starts[: rows + 1].diff(), computed[requests]
    lengths[:rows] = done + counts
    lengths[rows:] = 0
    shifts = (done - starts[:rows]).repeat_interleave(counts)
    positions[: len(shifts)] = torch.arange(len(shifts)) + shifts


def multimodal_positions(
    positions: Tensor,
    prefill_positions: Tensor,
    deltas: Tensor,
    requests: Tensor,
    starts: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    by_request = prefill_positions.unflatten(0, (-1, len(positions)))
    for request, start, stop in _spans(requests, starts):
        first = int(computed[request])
        steps = torch.arange(first, first + stop - start)
        if first < prefill_lengths[request]:
            positions[:, start:stop] = by_request[request][:, steps]
        else:
            positions[:, start:stop] = steps + deltas[request]


def decode_inputs(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    draft_tokens: Tensor,
    logit_starts: Tensor,
    logit_count: int,
    new_tokens: int,
) -> Tensor:
    """Feed back each last sampled token; return the tokens that need logits. No drafts come here."""
    rows = len(requests)
    last = starts[1 : rows + 1].long() - 1
    decoding = lengths[:rows] > prefill_lengths[requests]
    input_ids[last[decoding]] = last_sampled[requests[decoding], 0].to(input_ids.dtype)
    return last


def record_step(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    total_lengths: Tensor,
) -> None:
    present = requests >= 0
    advance = -num_rejected if starts is None else starts[: len(requests) + 1].diff() - num_rejected
    computed[requests[present]] += advance[present].to(computed.dtype)
    produced = present & (num_sampled > 0)
    owners, new = requests[produced], sampled[produced, 0]
    last_sampled[owners, 0] = new.to(last_sampled.dtype)
    tokens[owners, total_lengths[owners]] = new.to(tokens.dtype)
    total_lengths[owners] += 1
    if token_counts is not None:
        token_counts[owners, new] += 1
