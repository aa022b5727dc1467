"""vLLM's own verification of drafts, replayed as a CUDA graph while the batch stays the same.

It is eight small kernels, for which the host needs far longer than the card. Quick steps keep a
batch's tensors where they are, so only the logits have to be brought to the graph.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_plugin import features
from vllm_plugin.speed.steps import is_due

_STEADY_STEPS = 8  # a recording costs about as much as this many replays save
_MOST_ROWS = 64  # more keep the card busy anyway, and vLLM has set no memory aside for the graph
_OWN_SAMPLER = "vllm.v1.worker.gpu.sample."


@dataclasses.dataclass
class _Recording:
    requests: Tensor | None = None  # the same object for as long as quick steps keep the batch
    steps: int = 0
    replays: int = 0
    graph: Any = None  # outlives its batch, so that the next one can take over its memory
    logits: Any = None
    output: Any = None  # None until this batch is recorded


class _HostWatch(TorchDispatchMode):
    """Notes whether a value goes to or from the host, which no replay would repeat."""

    has_crossed = False

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, Tensor)]
        reads_a_size = torch.Tag.dynamic_output_shape in operator.tags
        if operator is torch.ops.aten.index.Tensor:  # only a mask's result has a size to be read
            reads_a_size = any(each.dtype == torch.bool for each in tensors)
        copies = len({each.device for each in tensors}) > 1
        self.has_crossed |= reads_a_size or copies or isinstance(result, int | float)
        return result


@features.patch(
    "vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler.__call__",
    features.REPLAYED_VERIFICATION,
)
def verify(original: Any, verifier: Any, /, logits: Tensor, input_batch: Any, *rest: Any) -> Any:
    """vLLM launches each of its kernels from Python."""
    if not features.has(features.REPLAYED_VERIFICATION):
        return original(verifier, logits, input_batch, *rest)
    recording = vars(verifier).setdefault("quantdock_recording", _Recording())
    if recording.requests is not input_batch.idx_mapping:
        recording.requests, recording.steps = input_batch.idx_mapping, 0
        recording.logits = recording.output = None
    recording.steps += 1

    def vllms_own(given: Tensor) -> Any:
        return original(verifier, given, input_batch, *rest)

    if recording.output is not None:
        return _replay(recording, vllms_own, logits)
    if recording.steps == _STEADY_STEPS and len(logits) <= _MOST_ROWS:
        with features.failing_safe(features.REPLAYED_VERIFICATION):
            if _runs_on_the_card(verifier.sampler, input_batch):
                _record(recording, vllms_own, logits)
    return vllms_own(logits)


def _runs_on_the_card(sampler: Any, batch: Any) -> bool:
    """A user's processor may keep its state in Python, and scores come with lists."""
    parts = sampler, *sampler.logits_processors
    return (
        all(type(part).__module__.startswith(_OWN_SAMPLER) for part in parts)
        and sampler.get_logprobs_dims(batch.idx_mapping_np) is None
        and not sampler.return_sampling_mask
    )


def _record(recording: _Recording, vllms_own: Callable[[Tensor], Any], logits: Tensor) -> None:
    recording.logits = logits.clone()
    with _HostWatch() as watch:  # this also compiles whatever the copy's strides call for
        vllms_own(recording.logits)
    if not watch.has_crossed:
        work = functools.partial(vllms_own, recording.logits)
        recording.graph, recording.output = capture(work, recording.graph)


def capture(work: Callable[[], Any], former: Any) -> tuple[Any, Any]:
    """``torch.cuda.graph`` would wait for the card and empty the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_side_stream()):
        graph.capture_begin(former and former.pool(), capture_error_mode="thread_local")
        try:
            return graph, work()
        finally:
            graph.capture_end()


@functools.cache
def _side_stream() -> Any:
    return torch.cuda.Stream()


def _replay(recording: _Recording, vllms_own: Callable[[Tensor], Any], logits: Tensor) -> Any:
    recording.logits.copy_(logits)
    recording.graph.replay()
    recording.replays += 1
    output = recording.output
    if is_due(recording.replays):
        theirs = vllms_own(logits)
        if _verdict(theirs) != _verdict(output):
            features.lose(features.REPLAYED_VERIFICATION, "verifies drafts with the host's help")
        return theirs
    # Another stream may still be reading these when the next replay writes.
    found = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return type(output)(**{k: v if v is None else v.clone() for k, v in found.items()})


def _verdict(output: Any) -> object:
    """What follows a request's last token is never written."""
    rows = zip(output.sampled_token_ids.tolist(), output.num_sampled.tolist(), strict=True)
    return [tokens[:count] for tokens, count in rows], output.num_rejected.tolist()
