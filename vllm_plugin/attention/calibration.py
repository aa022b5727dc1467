"""Fitting the maps at start-up, from what the layers see while vLLM's own runner reads our texts.

The steps are made by hand, as vLLM's warm-up makes them, so no scheduler, connector or metric
sees them. Any model runs as it will in service: hybrid, pipelined, or with a draft.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm import PoolingParams, SamplingParams
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.request import Request

from quantdock.cache import reference
from quantdock.cache.calibration import Observations, Sample, samples
from vllm_plugin.attention.layer import LowBitAttention
from vllm_plugin.attention.metadata import Metadata
from vllm_plugin.features import logger

_REQUEST = "quantdock-calibration"


class _Observer:
    """Exact attention for the one request, which notes what it sees in ``owner``'s observations."""

    def __init__(self, layer: LowBitAttention, owner: _Observer | None) -> None:
        self.scoring, self.owner = layer.scoring, owner or self
        self.seen: Observations = (
            owner.seen if owner else Observations(layer.num_kv_heads, layer.head_size)
        )
        self.history: list[Tensor] = []

    def __call__(
        self, query: Tensor, key: Tensor | None, value: Tensor | None, metadata: Metadata
    ) -> Tensor:
        tokens = int(metadata.query_start_loc[1])
        earlier = int(metadata.seq_lens[0]) - tokens
        if key is not None and value is not None:
            new = [side[:tokens].transpose(0, 1) for side in (key, value)]
            self.seen.add_rows(new[0], new[1], opens_text=earlier == 0)
            old = [side[:, :earlier] for side in self.history] or [side[:, :0] for side in new]
            self.history = [torch.cat(pair, 1) for pair in zip(old, new, strict=True)]
        queries, (keys, values) = query[:tokens].transpose(0, 1), self.owner.history
        self.seen.add_queries(queries)
        return reference.attend(queries, (keys, values), self.scoring).transpose(0, 1)


@torch.inference_mode()
def calibrate(worker: Any, layers: dict[str, LowBitAttention]) -> None:
    """Every rank must call it, even one whose share of the model has no such layer."""
    start, model_config = time.monotonic(), worker.vllm_config.model_config
    observers: dict[str, _Observer] = {}
    for name, layer in layers.items():
        owner = layer.kv_sharing_target_layer_name
        layer.observer = observers[name] = _Observer(layer, observers[owner] if owner else None)
    worker.model_runner.kv_connector.set_disabled(True)
    for sample in samples(_tokenizer(model_config), model_config.hf_text_config):
        with _positions_moved(worker.model_runner.get_model(), sample):
            _read(worker, sample.tokens[: model_config.max_model_len - 1])
    worker.model_runner.kv_connector.set_disabled(False)
    for name, layer in layers.items():
        layer.observer = None
        if layer.kv_sharing_target_layer_name is None:
            _share_queries(observers[name].seen)
            layer.state.load(observers[name].seen.fit(layer.layout.width, name))
    logger.info(
        "quantdock: %s KV cache in %d layers, calibrated in %.1f s",
        *(worker.vllm_config.cache_config.cache_dtype, len(layers), time.monotonic() - start),
    )


def _tokenizer(model_config: Any) -> Any:
    """Also under --skip-tokenizer-init, if the model has one: the maps must not depend on flags."""
    if not model_config.skip_tokenizer_init:
        return cached_tokenizer_from_config(model_config)
    asking = copy.copy(model_config)
    asking.skip_tokenizer_init = False
    with contextlib.suppress(Exception):
        return cached_tokenizer_from_config(asking)
    return None


@contextlib.contextmanager
def _positions_moved(model: torch.nn.Module, sample: Sample) -> Iterator[None]:
    """In place, since compiled code relies on the strides, and only while the model runs."""
    tables = (table for name, table in model.named_buffers() if name.endswith("cos_sin_cache"))
    room = min((len(table) - len(sample.tokens) for table in tables), default=sample.offset)
    offset = max(0, min(sample.offset, room))

    def move(positions: Tensor, by: int) -> None:
        positions.add_((positions > 0) * by)

    with (
        model.register_forward_pre_hook(
            lambda _, args, named: move(named["positions"], offset), with_kwargs=True
        ),
        model.register_forward_hook(
            lambda _, args, named, result: move(named["positions"], -offset), with_kwargs=True
        ),
    ):
        yield


def _read(worker: Any, tokens: list[int]) -> None:
    """One prompt, in as many chunks as the settings ask for."""
    runner, config = worker.model_runner, worker.vllm_config
    blocks, sampling, pooling = _blocks(runner, len(tokens)), None, None
    if runner.is_pooling_model:
        task = config.model_config.get_pooling_task(runner.get_supported_tasks())
        pooling = PoolingParams(task=task)
        pooling.verify(config.model_config)
    else:
        sampling = SamplingParams(temperature=0, max_tokens=1)
    drafts = config.speculative_config
    chunk = config.scheduler_config.max_num_batched_tokens
    chunk -= drafts.max_num_new_slots_for_drafting if drafts else 0
    for done in range(0, len(tokens), chunk):
        request = Request(_REQUEST, tokens, sampling, pooling)
        request.num_computed_tokens = done
        step = SchedulerOutput.make_empty()
        step.scheduled_new_reqs = [NewRequestData.from_request(request, blocks, tokens)]
        step.total_num_scheduled_tokens = min(chunk, len(tokens) - done)
        step.num_scheduled_tokens = {_REQUEST: step.total_num_scheduled_tokens}
        worker.execute_model(step)
        if sampling:
            worker.sample_tokens(None)
        if not current_platform.is_cpu():
            torch.accelerator.synchronize()  # the runner reuses its staging buffers
    end = SchedulerOutput.make_empty()
    end.finished_req_ids = {_REQUEST}
    worker.execute_model(end)


def _blocks(runner: Any, tokens: int) -> tuple[list[int], ...]:
    """As many as the scheduler would reserve. Our layers write none, but recurrent layers do."""
    if current_platform.uses_standalone_cpu_model_runner():
        from vllm.v1.worker.cpu.warmup import _warmup_block_counter
    else:
        from vllm.v1.worker.gpu.warmup import _warmup_block_counter
    from vllm.v1.worker.extensible_kv_cache import ensure_kv_cache_blocks, num_committable_kv_blocks

    count = _warmup_block_counter(runner)
    counts = [count(tokens, group) for group in runner.kv_cache_config.kv_cache_groups]
    stop = min(1 + sum(counts), num_committable_kv_blocks(runner))
    ensure_kv_cache_blocks(runner, stop)
    numbers = itertools.cycle(range(1, stop))  # block 0 stands for none
    return tuple(list(itertools.islice(numbers, each)) for each in counts)


def _share_queries(seen: Observations) -> None:
    """Ranks that hold the same cached head see different queries, and must fit the same map."""
    group = get_tp_group()
    if group.world_size == 1:
        return
    keys = seen.others[0].sums
    gathered: list[Any] = [None] * group.world_size
    own = (keys, seen.queries.sums) if seen.heads == 1 else None
    torch.distributed.all_gather_object(gathered, own, group.cpu_group)
    if own:
        alike = [
            queries
            for other, queries in filter(None, gathered)
            if (other - keys).norm() <= 1e-4 * keys.norm()
        ]
        seen.queries.sums = torch.stack(alike or [own[1]]).sum(0)
