"""What keeps speculation fast: a draft's kernels and head, and the replay of its verification."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from tests import engines
from tests.vllm_plugin import gpu_runner
from tests.vllm_plugin.folders import quantized
from vllm_plugin import features
from vllm_plugin.speed import draft_heads, verification


def random_head(seed, tokens=2040):
    """Padded, as vLLM pads one."""
    weight = torch.zeros(2048, 128)
    weight[:tokens] = torch.randn(tokens, 128, generator=torch.manual_seed(seed))
    return SimpleNamespace(weight=weight, shard_indices=SimpleNamespace(num_org_elements=tokens))


@pytest.mark.parametrize("shift", [0, -1])
def test_a_shortlist_finds_the_likeliest_token_where_its_copy_alone_does_not(shift):
    """With the shift, every token is below the rows of padding."""
    head, hidden = random_head(0), torch.randn(500, 128) + 2
    head.weight[:2040] += shift
    shortlist, exact = draft_heads.Shortlist(head), (hidden @ head.weight.T)[:, :2040]
    logits = shortlist.logits(hidden)[:, :2040]
    listed = logits.isfinite()
    torch.testing.assert_close(logits[listed], exact[listed], rtol=0, atol=1e-3)
    assert (logits.argmax(1) == exact.argmax(1)).float().mean() > 0.98
    assert (shortlist.copy(hidden).argmax(1) == exact.argmax(1)).float().mean() < 0.9


def test_a_shortlist_follows_new_weights_in_place():
    head, hidden = random_head(0), torch.randn(8, 128)
    shortlist = draft_heads.Shortlist(head)
    addresses = [buffer.data_ptr() for buffer in shortlist.copy.buffers()]
    head.weight.copy_(random_head(1).weight)
    shortlist.refresh()
    assert torch.equal(shortlist.logits(hidden), draft_heads.Shortlist(head).logits(hidden))
    assert addresses == [buffer.data_ptr() for buffer in shortlist.copy.buffers()]


@pytest.mark.engine
def test_a_draft_keeps_a_packed_head_that_is_not_its_targets():
    """EAGLE-3 is trained with a head of its own."""

    def verdicts():
        from vllm.v1.worker.gpu.spec_decode.eagle import utils

        from vllm_plugin import patches

        copies = [draft_heads.Shortlist(random_head(seed)).copy for seed in (0, 0, 1)]
        target, *own = (SimpleNamespace(packed=each, weight=torch.empty(0, 128)) for each in copies)
        patches.install(*patches.DRAFTS)
        drafts = [SimpleNamespace(has_own=each) for each in (True, False)]
        return [utils._should_share(each, "has_own", h, target) for each in drafts for h in own]

    assert engines.run(verdicts).value == [True, False, True, True]


@pytest.mark.engine
def test_a_packed_draft_is_ours_if_its_target_is(tmp_path):
    packed = quantized(tmp_path, sym=True)

    def methods():
        from vllm import EngineArgs
        from vllm.config import ParallelConfig

        from vllm_plugin.routing import decision

        decision._has_operators = lambda: True  # as on a GPU, where vLLM could serve both
        for asked, draft in (
            ("quantdock", packed),
            ("quantdock", tmp_path / "dense"),
            (None, packed),
        ):
            settings = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 2}
            args = EngineArgs(
                str(packed), dtype="float16", quantization=asked, speculative_config=settings
            )
            config = args.create_speculative_config(args.create_model_config(), ParallelConfig())
            yield config.draft_model_config.quantization

    assert engines.run(lambda: list(methods())).value == ["quantdock", None, "auto_gptq"]


@dataclasses.dataclass
class Verdict:
    sampled_token_ids: torch.Tensor
    num_sampled: torch.Tensor
    num_rejected: torch.Tensor


def replays_of(monkeypatch, choose):
    """Over two batches, each of whose verdicts is held to that of ``choose``."""
    monkeypatch.setattr(verification, "capture", gpu_runner.capture)
    monkeypatch.setattr(verification, "_runs_on_the_card", lambda *_: True)
    monkeypatch.setattr(features.FEATURES, "lost", {})

    def verify(verifier, logits, batch):
        ones = torch.ones_like(batch.idx_mapping)
        return Verdict((choose(logits, step) + batch.idx_mapping)[:, None], ones, ones - 1)

    verifier, verdicts = SimpleNamespace(sampler=None), []
    for size in 2, 3:
        batch = SimpleNamespace(idx_mapping=torch.arange(size))
        for step in range(20):
            logits = torch.randn(size, 50, generator=torch.manual_seed(step))
            ours = verification.verify.replacement(verify, verifier, logits, batch)
            verdicts.append((ours, verify(verifier, logits, batch)))
    assert all(torch.equal(a.sampled_token_ids, b.sampled_token_ids) for a, b in verdicts)
    return verifier.quantdock_recording.replays, features.has(features.REPLAYED_VERIFICATION)


@pytest.mark.parametrize(
    ("choose", "expected"),
    [
        (lambda logits, step: logits.argmax(1)[torch.arange(len(logits))], (24, True)),
        (lambda logits, step: logits.argmax(1) + int(logits[0].argmin()), (0, True)),
        (lambda logits, step: logits.argmax(1) + len(logits[logits > 0]), (0, True)),
        (lambda logits, step: logits.argmax(1) + step, (1, False)),
    ],
    ids=["on the card", "a number read", "a size read", "a number of the host's"],
)
def test_only_what_the_card_does_alone_is_replayed(monkeypatch, choose, expected):
    assert replays_of(monkeypatch, choose) == expected
