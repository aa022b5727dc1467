"""Greedy drafts from a model of their own, EAGLE or MTP. vLLM loads it, and we step it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.v1.worker.cpu.attn_utils import build_attn_metadata, build_slot_mappings_by_layer
from vllm.v1.worker.gpu.spec_decode import init_speculator
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

from vllm_plugin.cpu.operators.batch import Array


class DraftModel:
    """Its layers keep their keys in the target's blocks, so it reads all that the target reads."""

    def __init__(self, runner: Any) -> None:
        self._runner, drafts = runner, runner.vllm_config.speculative_config
        self._inner_states: list[Tensor] = []
        if drafts.speculator_config.uses_aux_hidden_states:
            set_eagle3_aux_hidden_state_layers(runner.model, drafts)
            runner.model.register_forward_hook(self._take_inner_states)
        self.speculator = init_speculator(runner.vllm_config, runner.device, runner.req_states)
        self.speculator.load_model(runner.model)
        self.model = self.speculator.model
        # EAGLE and MTP pair the target's state at a position with the token after it.
        self._lead = int(drafts.uses_target_hidden_states)

    def _take_inner_states(self, model: Any, inputs: Any, outputs: Any) -> Any:
        hidden, self._inner_states = outputs
        return hidden

    def propose(
        self, batch: Any, hidden: Tensor, verified: Array, wanted: Array
    ) -> list[list[int]]:
        """After a step that verified so many of our drafts: as many new ones as are ``wanted``."""
        states, requests = self._runner.req_states, batch.idx_mapping_np
        starts, stops = batch.num_computed_tokens_np, states.num_computed_tokens_np[requests]
        if self._lead:
            hidden = self._target_states(hidden)[_ranges(batch.query_start_loc_np, stops - starts)]
        else:  # it has read all of its drafts but the last, and now needs the newest token too
            starts, stops = starts + np.minimum(stops - starts, verified), stops + (wanted > 0)
        counts = stops - starts
        tokens = states.all_token_ids[requests.repeat(counts), _ranges(starts, counts) + self._lead]
        rows, drafts = np.flatnonzero(counts), np.zeros((len(requests), wanted.max()), int)
        place = 0
        while len(rows):
            ends, hidden = self._run(requests[rows], stops[rows], counts[rows], tokens, hidden)
            drafting = wanted[rows] > place  # a prompt that is half read wants none
            last, rows = counts[rows].cumsum()[drafting] - 1, rows[drafting]
            if len(rows):
                tokens = self.speculator.compute_draft_logits(ends[last], 0).argmax(1)
                drafts[rows, place] = tokens.numpy()
                place += 1
                going = wanted[rows] > place
                rows, tokens, hidden = rows[going], tokens[going], hidden[last[going]]
                stops, counts = stops + 1, np.ones_like(counts)
        return [own[:count] for own, count in zip(drafts.tolist(), wanted, strict=True)]

    def _target_states(self, hidden: Tensor) -> Any:
        if self._inner_states:
            return self.model.combine_hidden_states(torch.cat(self._inner_states, -1))
        return get_drafter_hidden_states(self._runner.model, hidden)

    def _run(
        self, requests: Array, stops: Array, counts: Array, tokens: Tensor, hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each request's last ``counts`` tokens. The states for the head, and for the next pass."""
        runner, tables, slots = self._runner, self._runner.block_tables, torch.tensor(requests)
        positions = torch.from_numpy(_ranges(stops - counts, counts))
        bounds = torch.tensor([0, *counts.cumsum().tolist()], dtype=torch.int32)
        lengths = torch.tensor(stops, dtype=torch.int32)
        places = tables.compute_slot_mappings(slots, bounds, positions, len(tokens))
        metadata = build_attn_metadata(
            attn_groups=runner.attn_groups,
            num_reqs=len(requests),
            num_tokens=len(tokens),
            query_start_loc=bounds,
            max_query_len=int(counts.max()),
            seq_lens=lengths,
            max_seq_len=int(stops.max()),
            block_tables=tables.gather_block_tables(slots, len(requests)),
            slot_mappings=places,
            kv_cache_config=runner.kv_cache_config,
            seq_lens_cpu_upper_bound=lengths,
            positions=positions,
            is_prefilling=torch.from_numpy(counts > 1),
        )
        inputs = {"input_ids": tokens.int(), "positions": positions}
        if self._lead:
            inputs |= {"hidden_states": hidden}
        by_layer = build_slot_mappings_by_layer(places, runner.kv_cache_config)
        with set_forward_context(
            metadata, runner.vllm_config, num_tokens=len(tokens), slot_mapping=by_layer
        ):
            output = self.model(**inputs)
        return output if isinstance(output, tuple) else (output, output)


def _ranges(starts: Array, counts: Array) -> Array:
    """``counts`` numbers from each start on, one range after another."""
    shifts = starts[: len(counts)] - (counts.cumsum() - counts)
    return np.arange(counts.sum()) + shifts.repeat(counts)
