"""A step's inputs from the runner's request state. Argument order is vLLM's.

``requests`` gives each row's index in that state, and ``starts`` its first token in the batch.
The arrays share memory with vLLM's tensors: on a few numbers, NumPy costs a quarter of torch.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.signedinteger]


def _spans(requests: Array, starts: Array) -> Iterator[tuple[int, int, int]]:
    bounds = starts.tolist()
    return zip(requests.tolist(), bounds, bounds[1:], strict=False)


def _counts(requests: Array, starts: Array) -> Array:
    return starts[1 : len(requests) + 1] - starts[: len(requests)]


def _request_of_token(requests: Array, starts: Array) -> Array:
    return requests.repeat(_counts(requests, starts))


def gather_block_table(
    table: Array, output: Array, requests: Array, num_blocks: Array, padded_rows: int
) -> None:
    for row, request in enumerate(requests.tolist()):
        used = int(num_blocks[request])
        output[row, :used] = table[request, :used]


def cache_slots(
    table: Array,
    slots: Array,
    requests: Array,
    starts: Array,
    positions: Array,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    slots.fill(padding)
    if enabled:
        owners = _request_of_token(requests, starts)
        at = positions[: len(owners)]
        blocks = table[owners, at // block_size].astype(np.int64)
        slots[: len(owners)] = blocks * block_size + at % block_size


def encoder_slots(
    starts: Array, positions: Array, table: Array, slots: Array, block_size: int
) -> None:
    rows = np.arange(len(starts) - 1)
    cache_slots(table, slots, rows, starts, positions, block_size, True, -1)


def prompt_inputs(
    input_ids: Array,
    next_tokens: Array,
    requests: Array,
    starts: Array,
    tokens: Array,
    prefill_lengths: Array,
    computed: Array,
) -> None:
    for request, start, stop in _spans(requests, starts):
        first, length = int(computed[request]), int(prefill_lengths[request])
        if first < length:
            after = first + stop - start
            input_ids[start:stop] = tokens[request, first:after]
            next_tokens[0, request] = tokens[request, after] if after < length else 0


def prompt_targets(
    count: int, starts: Array, requests: Array, computed: Array, tokens: Array
) -> Array:
    """The token that follows each token of the batch."""
    targets = np.zeros(count, np.int64)
    for request, start, stop in _spans(requests, starts):
        first = int(computed[request]) + 1
        following = tokens[request, first : first + stop - start]
        targets[start : start + len(following)] = following
    return targets


def positions_and_lengths(
    requests: Array, starts: Array, computed: Array, positions: Array, lengths: Array
) -> None:
    rows = len(requests)
    counts, done = _counts(requests, starts), computed[requests]
    lengths[:rows] = done + counts
    lengths[rows:] = 0
    shifts = (done - starts[:rows]).repeat(counts)
    positions[: len(shifts)] = np.arange(len(shifts)) + shifts


def multimodal_positions(
    positions: Array,
    prefill_positions: Array,
    deltas: Array,
    requests: Array,
    starts: Array,
    prefill_lengths: Array,
    computed: Array,
) -> None:
    by_request = prefill_positions.reshape(-1, len(positions), prefill_positions.shape[1])
    for request, start, stop in _spans(requests, starts):
        first = int(computed[request])
        steps = np.arange(first, first + stop - start)
        if first < prefill_lengths[request]:
            positions[:, start:stop] = by_request[request][:, steps]
        else:
            positions[:, start:stop] = steps + deltas[request]


def decode_inputs(
    input_ids: Array,
    requests: Array,
    last_sampled: Array,
    starts: Array,
    lengths: Array,
    prefill_lengths: Array,
    draft_tokens: Array,
    logit_starts: Array,
    logit_count: int,
    new_tokens: int,
) -> Array:
    """Feed back each last sampled token; return those that need logits. No drafts come here."""
    rows = len(requests)
    last = starts[1 : rows + 1].astype(np.int64) - 1
    decoding = lengths[:rows] > prefill_lengths[requests]
    input_ids[last[decoding]] = last_sampled[requests[decoding], 0]
    return last


def record_step(
    requests: Array,
    computed: Array,
    last_sampled: Array,
    token_counts: Array | None,
    sampled: Array,
    num_sampled: Array,
    num_rejected: Array,
    starts: Array | None,
    tokens: Array,
    total_lengths: Array,
) -> None:
    present = requests >= 0
    advance = -num_rejected if starts is None else _counts(requests, starts) - num_rejected
    computed[requests[present]] += advance[present]
    produced = present & (num_sampled > 0)
    owners, new = requests[produced], sampled[produced, 0]
    last_sampled[owners, 0] = new
    tokens[owners, total_lengths[owners]] = new
    total_lengths[owners] += 1
    if token_counts is not None:
        token_counts[owners, new] += 1
