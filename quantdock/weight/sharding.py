"""Cutting and joining weights, once, for every engine. Nothing here changes a decoded number."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantdock.weight import TRELLIS, Weight
from quantdock.weight.exl3 import Exl3Weight
from quantdock.weight.grids import GridWeight

COLUMN_BLOCK = 32  # the fast kernels take groups, and K, in multiples of this
_BY_GROUP = "scales", "zeros", "offsets"
_BY_SUPER_BLOCK = "super_scales", "super_offsets"


def cut_outputs(weight: Weight, start: int, stop: int) -> Weight:
    """A column-parallel shard: outputs ``start`` to ``stop``."""
    _check_range(start, stop, weight.out_features)
    return select_outputs(weight, torch.arange(start, stop, device=weight.codes.device))


def select_outputs(weight: Weight, rows: Tensor) -> Weight:
    if isinstance(weight, Exl3Weight):
        return weight.with_outputs(rows)
    return replace(weight, **{name: getattr(weight, name)[rows] for name in _by_output(weight)})


def cut_inputs(weight: Weight, start: int, stop: int) -> Weight:
    """A row-parallel shard that reads inputs ``start`` to ``stop``. The shards' outputs add up."""
    _check_range(start, stop, weight.in_features)
    size, width = weight.group_size, stop - start
    if width == weight.in_features:
        return weight
    columns = weight.column_of_input()[start:stop]
    if isinstance(weight, GridWeight):
        return weight.with_inputs(columns)
    if weight.rotation is not None:
        return _cut_rotated(weight, columns)
    step = width if start // size == (stop - 1) // size else math.gcd(size, start)
    if (
        weight.gather is None
        and width % COLUMN_BLOCK == 0
        and (step == size or step % COLUMN_BLOCK == 0)
    ):
        codes = weight.codes[:, start:stop].clone()
        shard = replace(weight, group_size=step, in_features=width, codes=codes)
        return _with_groups(shard, columns[::step] // size)
    shard = replace(weight, in_features=width, codes=weight.codes[:, columns])
    return _pad_groups(shard, columns // size)


def reorder_inputs(weight: Weight, columns: Tensor) -> Weight:
    """Input i reads column ``columns[i]``. It needs no gather if groups move whole."""
    if isinstance(weight, GridWeight):
        return weight.with_inputs(columns)
    groups = (columns // weight.group_size).view(-1, weight.group_size)
    if (groups != groups[:, :1]).any():
        return replace(weight, gather=columns.argsort().int())
    return _with_groups(replace(weight, codes=weight.codes[:, columns]), groups[:, 0])


def sort_into_groups(weight: Weight, group_of_input: Tensor) -> Weight:
    """Make each group contiguous, given codes in input order."""
    group_of_input = group_of_input.long()
    regular = torch.arange(weight.in_features, device=group_of_input.device) // weight.group_size
    if torch.equal(group_of_input, regular):
        return weight
    ascending, order = group_of_input.sort(stable=True)
    if torch.equal(ascending, regular):
        return replace(weight, codes=weight.codes[:, order], gather=order.int())
    return _pad_groups(weight, group_of_input)


def in_smaller_groups(weight: Weight, size: int) -> Weight:
    """Which repeat their scales. -1 is for a weight that has one group."""
    size = weight.columns if size == -1 else size
    firsts = torch.arange(0, weight.columns, size, device=weight.codes.device)
    return _with_groups(replace(weight, group_size=size), firsts // weight.group_size)


def can_join(first: Weight, second: Weight) -> bool:
    """Whether one kernel call can serve both: they may differ only in their outputs."""
    if first.layout.is_exl3:  # each has input scales of its own
        return False
    if first.layout._replace(out_features=0) != second.layout._replace(out_features=0):
        return False
    if _super_blocks(first) != _super_blocks(second):
        return False
    if first.rotation and second.rotation and not first.rotation.equals(second.rotation):
        return False
    pairs = (first.gather, second.gather), (first.codebook, second.codebook)
    return all(a is None or b is None or torch.equal(a, b) for a, b in pairs)


def join_outputs(parts: Sequence[Weight]) -> list[Weight]:
    """Merge each run of neighbours that ``can_join``, keeping the order of the outputs."""
    runs: list[list[Weight]] = []
    for part in parts:
        if runs and can_join(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [run[0] if len(run) == 1 else _concatenate(run) for run in runs]


def _concatenate(run: list[Weight]) -> Weight:
    parts = {name: [getattr(part, name) for part in run] for name in _by_output(run[0])}
    joined: dict[str, Any] = {name: torch.cat(each) for name, each in parts.items()}
    return replace(run[0], **joined, rounds_inputs=all(part.rounds_inputs for part in run))


def _by_output(weight: Weight) -> list[str]:
    """The fields that have a row for each output."""
    return _present(weight, ("codes", "divisors", *_BY_GROUP, *_BY_SUPER_BLOCK))


def _present(weight: Weight, names: Sequence[str]) -> list[str]:
    return [name for name in names if getattr(weight, name) is not None]


def _super_blocks(weight: Weight) -> dict[str, int]:
    return {name: getattr(weight, name).shape[1] for name in _present(weight, _BY_SUPER_BLOCK)}


def _check_range(start: int, stop: int, size: int) -> None:
    if not 0 <= start < stop <= size:
        raise IndexError(f"cannot cut {start}:{stop} from {size} features")


def _with_groups(weight: Weight, groups: Tensor) -> Weight:
    parts = {name: getattr(weight, name)[:, groups] for name in _present(weight, _BY_GROUP)}
    for name, count in _super_blocks(weight).items():  # one that is cut becomes several narrower
        above = groups // (weight.scales.shape[1] // count)
        span = math.gcd(*above.unique_consecutive(return_counts=True)[1].tolist())
        parts[name] = getattr(weight, name)[:, above[::span]]
    return replace(weight, **parts)


def _pad_groups(weight: Weight, group_of_input: Tensor) -> Weight:
    """Pad groups of uneven sizes to whole blocks with columns that read zero."""
    ascending, order = group_of_input.sort(stable=True)
    groups, counts = ascending.unique_consecutive(return_counts=True)
    blocks = (counts + COLUMN_BLOCK - 1) // COLUMN_BLOCK
    padding = blocks * COLUMN_BLOCK - counts
    shift = (padding.cumsum(0) - padding).repeat_interleave(counts)
    gather = order.new_full((int(blocks.sum()) * COLUMN_BLOCK,), -1)
    gather[torch.arange(len(order), device=order.device) + shift] = order
    padded = replace(
        weight, group_size=COLUMN_BLOCK, codes=weight.codes[:, gather], gather=gather.int()
    )
    return _with_groups(padded, groups.repeat_interleave(blocks))


def _cut_rotated(weight: Weight, columns: Tensor) -> Weight:
    """A rotation is linear, so two ranks can share a group, each zeroing the other's inputs."""
    assert weight.rotation is not None
    size, width = weight.group_size, len(columns)
    first, stop = int(columns[0]) // size, int(columns[-1]) // size + 1
    gather = columns.new_full(((stop - first) * size,), -1)
    gather[columns - first * size] = torch.arange(width, device=columns.device)
    shard = replace(
        weight,
        in_features=width,
        gather=None if len(gather) == width else gather.int(),
        rotation=weight.rotation.cut(first, stop),
    )
    if isinstance(shard, Exl3Weight):
        return shard.with_groups(first, stop)
    shard = replace(shard, codes=weight.codes[:, first * size : stop * size].clone())
    if shard.decoding == TRELLIS:
        return shard
    return _with_groups(shard, torch.arange(first, stop, device=columns.device))
