"""A step's inputs from the runner's request state.

``idx_mapping`` gives each row's index in that state, and ``query_start_loc`` its first token.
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
    block_table: Array, output: Array, idx_mapping: Array, num_blocks: Array, num_reqs_padded: int
) -> None:
    for row, request in enumerate(idx_mapping.tolist()):
        used = int(num_blocks[request])
        output[row, :used] = block_table[request, :used]


def cache_slots(
    block_table: Array,
    slot_mapping: Array,
    idx_mapping: Array,
    query_start_loc: Array,
    positions: Array,
    block_size: int,
    mapping_enabled: bool,
    pad_slot_id: int,
) -> None:
    slot_mapping.fill(pad_slot_id)
    if mapping_enabled:
        owners = _request_of_token(idx_mapping, query_start_loc)
        at = positions[: len(owners)]
        blocks = block_table[owners, at // block_size].astype(np.int64)
        slot_mapping[: len(owners)] = blocks * block_size + at % block_size


def encoder_slots(
    starts: Array, positions: Array, table: Array, slots: Array, block_size: int
) -> None:
    rows = np.arange(len(starts) - 1)
    cache_slots(table, slots, rows, starts, positions, block_size, True, -1)


def prompt_inputs(
    input_ids: Array,
    next_prefill_tokens: Array,
    idx_mapping: Array,
    query_start_loc: Array,
    all_token_ids: Array,
    prefill_len: Array,
    num_computed_tokens: Array,
) -> None:
    for request, start, stop in _spans(idx_mapping, query_start_loc):
        first, length = int(num_computed_tokens[request]), int(prefill_len[request])
        if first < length:
            after = first + stop - start
            input_ids[start:stop] = all_token_ids[request, first:after]
            next_prefill_tokens[0, request] = all_token_ids[request, after] if after < length else 0


def prompt_targets(
    num_tokens: int,
    query_start_loc: Array,
    idx_mapping: Array,
    num_computed_tokens: Array,
    all_token_ids: Array,
) -> Array:
    """The token that follows each token of the batch."""
    targets = np.zeros(num_tokens, np.int64)
    for request, start, stop in _spans(idx_mapping, query_start_loc):
        first = int(num_computed_tokens[request]) + 1
        following = all_token_ids[request, first : first + stop - start]
        targets[start : start + len(following)] = following
    return targets


def positions_and_lengths(
    idx_mapping: Array,
    query_start_loc: Array,
    num_computed_tokens: Array,
    pos: Array,
    seq_lens: Array,
) -> None:
    rows = len(idx_mapping)
    counts, done = _counts(idx_mapping, query_start_loc), num_computed_tokens[idx_mapping]
    seq_lens[:rows] = done + counts
    seq_lens[rows:] = 0
    shifts = (done - query_start_loc[:rows]).repeat(counts)
    pos[: len(shifts)] = np.arange(len(shifts)) + shifts


def multimodal_positions(
    positions: Array,
    prefill_positions: Array,
    prefill_delta: Array,
    idx_mapping: Array,
    query_start_loc: Array,
    prefill_lens: Array,
    num_computed_tokens: Array,
) -> None:
    by_request = prefill_positions.reshape(-1, len(positions), prefill_positions.shape[1])
    for request, start, stop in _spans(idx_mapping, query_start_loc):
        first = int(num_computed_tokens[request])
        steps = np.arange(first, first + stop - start)
        if first < prefill_lens[request]:
            positions[:, start:stop] = by_request[request][:, steps]
        else:
            positions[:, start:stop] = steps + prefill_delta[request]


def decode_inputs(
    input_ids: Array,
    idx_mapping: Array,
    last_sampled_tokens: Array,
    query_start_loc: Array,
    seq_lens: Array,
    prefill_len: Array,
    draft_tokens: Array,
    cu_num_logits: Array,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> Array:
    """Feed back each last sampled token; return those that need logits. Drafts are added later."""
    rows = len(idx_mapping)
    last = query_start_loc[1 : rows + 1].astype(np.int64) - 1
    decoding = seq_lens[:rows] > prefill_len[idx_mapping]
    input_ids[last[decoding]] = last_sampled_tokens[idx_mapping[decoding], 0]
    return last


def record_step(
    idx_mapping: Array,
    num_computed_tokens: Array,
    last_sampled_tokens: Array,
    output_bin_counts: Array | None,
    sampled_tokens: Array,
    num_sampled: Array,
    num_rejected: Array,
    query_start_loc: Array | None,
    all_token_ids: Array,
    total_len: Array,
) -> None:
    present = idx_mapping >= 0
    advance = (
        -num_rejected
        if query_start_loc is None
        else _counts(idx_mapping, query_start_loc) - num_rejected
    )
    num_computed_tokens[idx_mapping[present]] += advance[present]
    for place in range(sampled_tokens.shape[1]):
        produced = present & (num_sampled > place)
        owners, new = idx_mapping[produced], sampled_tokens[produced, place]
        last_sampled_tokens[owners, 0] = new
        all_token_ids[owners, total_len[owners]] = new
        total_len[owners] += 1
        if output_bin_counts is not None:
            output_bin_counts[owners, new] += 1
