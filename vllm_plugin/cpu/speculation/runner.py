"""vLLM's CPU runner, with drafts in its batches.

The model samples after each draft as it would without speculation, and a draft is accepted if it
is the token that was drawn. For a draft that is certain, that is rejection sampling: it passes
with its own probability, and otherwise another token comes with the rest. A draw depends only on
the request's seed and position, so a seeded answer is the same with and without speculation.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from vllm_plugin.cpu.speculation import NGRAMS
from vllm_plugin.cpu.speculation.draft_model import DraftModel
from vllm_plugin.cpu.speculation.ngrams import continuation


class SpeculatingRunner(StandaloneCPUModelRunner):
    drafter: DraftModel | None = None
    _proposed: DraftTokenIds | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self._settings = self.vllm_config.speculative_config
        self.decode_query_len += self._settings.num_speculative_tokens
        self.structured_outputs_worker.mask_stride = self.decode_query_len
        if self._settings.method not in NGRAMS:
            self.drafter = DraftModel(self)

    def get_draft_model(self) -> Any:
        return self.drafter and self.drafter.model

    def prepare_inputs(self, scheduled: Any, state: Any) -> Any:
        batch = super().prepare_inputs(scheduled, state)
        drafts = scheduled.scheduled_spec_decode_tokens
        # The scheduler pads with -1, which no token equals.
        self._drafts = [drafts.get(request, []) for request in batch.req_ids]
        self._most_drafts = 0 if scheduled.skip_drafts else scheduled.num_spec_tokens_to_schedule
        if drafts:
            self._add_drafts(batch)
        return batch

    def _add_drafts(self, batch: Any) -> None:
        inputs, known = batch.input_ids.numpy(), self.req_states.all_token_ids.numpy()
        positions, ends = batch.positions.numpy(), batch.query_start_loc_np[1:]
        rows: list[int] = []
        for request, end, drafts in zip(batch.idx_mapping_np, ends, self._drafts, strict=True):
            first = end - len(drafts) - 1
            inputs[first:end] = known[request, positions[first]], *(max(d, 0) for d in drafts)
            rows += range(first, end)
        counts = np.array([len(drafts) + 1 for drafts in self._drafts])
        batch.logits_indices = torch.tensor(rows)
        batch.cu_num_logits_np[1:] = counts.cumsum()
        batch.cu_num_logits = torch.from_numpy(batch.cu_num_logits_np)
        batch.expanded_idx_mapping = torch.from_numpy(batch.idx_mapping_np.repeat(counts))
        places = np.arange(len(rows)) - batch.cu_num_logits_np[:-1].repeat(counts)
        batch.expanded_local_pos = torch.from_numpy(places).int()

    def sample(self, hidden: Tensor, batch: Any, grammar: Any) -> tuple[Any, Tensor, Tensor]:
        output, sampled, rejected = super().sample(hidden, batch, grammar)
        if not any(self._drafts):
            return output, sampled, rejected
        drawn, starts = output.sampled_token_ids.view(-1).tolist(), batch.cu_num_logits_np[:-1]
        width, answers, accepted = 1 + max(map(len, self._drafts)), [], []
        for start, drafts in zip(starts, self._drafts, strict=True):
            own = drawn[start : start + len(drafts) + 1]
            answers.append(own + [0] * (width - len(own)))
            accepted.append(next((i for i, d in enumerate(drafts) if d != own[i]), len(drafts)))
        output.sampled_token_ids, gained = torch.tensor(answers), torch.tensor(accepted)
        if output.num_nans is not None:
            output.num_nans = torch.from_numpy(np.add.reduceat(output.num_nans.numpy(), starts))
        return output, sampled.add_(gained), rejected.sub_(gained)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        step = self.execute_model_state
        output = super().sample_tokens(grammar_output)
        if step is not None:
            drafts = self._propose(step.input_batch, step.hidden_states)
            self._proposed = DraftTokenIds(step.input_batch.req_ids, drafts)
        return output

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        proposed, self._proposed = self._proposed, None
        return proposed

    def _propose(self, batch: Any, hidden: Tensor) -> list[list[int]]:
        states, requests = self.req_states, batch.idx_mapping_np
        lengths = states.total_len.numpy()[requests]
        has_sampled = lengths > batch.prefill_len_np
        room = np.minimum(states.max_seq_len[requests], self.max_model_len) - lengths - 1
        wanted = room.clip(0, self._most_drafts) * has_sampled
        if self.drafter:
            verified = np.array([sum(token >= 0 for token in drafts) for drafts in self._drafts])
            return self.drafter.propose(batch, hidden, verified, wanted)
        known = states.all_token_ids.numpy()
        limits = self._settings.prompt_lookup_min, self._settings.prompt_lookup_max
        return [
            continuation(known[request, :length], *limits, count)
            for request, length, count in zip(requests, lengths, wanted, strict=True)
        ]
