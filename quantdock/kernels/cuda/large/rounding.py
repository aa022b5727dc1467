"""8-bit activations: how a layer is rounded, its rows' multipliers, and the rounding of inputs."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantdock.kernels.base import DENSE_BITS, Norm
from quantdock.kernels.cuda.linear import tiles
from quantdock.kernels.cuda.linear.tiles import TILE_COLUMNS, TILE_ROWS
from quantdock.kernels.cuda.linear.transform import MAX_THREADS
from quantdock.kernels.cuda.runtime.driver import Gpu, float_argument, function_of
from quantdock.weight import AFFINE, BUTTERFLY, TRELLIS, Layout, Weight
from quantdock.weight.packing import round_up
from quantdock.weight.rotation import hadamard
from quantdock.weight.sharding import cut_outputs

UNROUNDED, ROUNDED, MIXED = range(3)  # see mixing.cuh
_MIXED_COLUMNS = 16
_RUN = 16  # columns of a thread in round_inputs.cu
_MOST_PARTS = 2  # runs of a thread, since a block holds a whole row in its registers
_WIDEST_FUSED_BUTTERFLY = 32 * _RUN
_LARGEST_LEVEL = 126  # leaves room for float16's errors
_EXL3_BOUND = 4.0  # of any hash's values
_WEIGHTS_AT_ONCE = 1 << 24


class Rounded(NamedTuple):
    pairs: Tensor  # of bytes, which the copy engine moves as it does 16-bit inputs
    steps: Tensor


def rounding_of(layout: Layout) -> int:
    """A butterfly leaves no outliers, so it needs no mixing."""
    if layout.bits == DENSE_BITS or layout.columns > _MOST_PARTS * MAX_THREADS * _RUN:
        return UNROUNDED
    is_spread = layout.rotation == BUTTERFLY and layout.group_size >= _MIXED_COLUMNS
    return ROUNDED if is_spread else MIXED


def is_quick(layout: Layout) -> bool:
    """Whether round_weights.cuh rounds it in few instructions."""
    return rounding_of(layout) == ROUNDED or (layout.decoding == AFFINE and layout.bits <= 4)


def fuses_rotation(layout: Layout) -> bool:
    is_narrow = layout.group_size <= _WIDEST_FUSED_BUTTERFLY
    return layout.rotation == BUTTERFLY and is_narrow and not layout.has_gather


def mixed(rows: Tensor) -> Tensor:
    """Whole units, mixed as mixing.cuh says."""
    octet = torch.arange(_MIXED_COLUMNS, device=rows.device)
    matrix = hadamard(_MIXED_COLUMNS, rows.device)
    signed = matrix * matrix[octet, octet >> 1]
    return (signed @ rows.unflatten(1, (-1, _MIXED_COLUMNS, 8))).flatten(1)


def row_multipliers(weight: Weight) -> Tensor:
    """What takes each row's largest weight to the end of int8, as [tile rows, 16]."""
    layout, rows = weight.layout, weight.out_features
    if layout.is_exl3:
        peaks = weight.scales.new_full((len(weight.codes) * TILE_ROWS,), _EXL3_BOUND).float()
    elif layout.decoding == TRELLIS and rounding_of(layout) == ROUNDED:  # its levels are bytes
        peaks = _LARGEST_LEVEL * weight.scales.float().flatten()
    else:
        step = max(1, _WEIGHTS_AT_ONCE // weight.columns)
        parts = (cut_outputs(weight, at, min(at + step, rows)) for at in range(0, rows, step))
        prepare = mixed if rounding_of(layout) == MIXED else Tensor.detach
        peaks = torch.cat([prepare(_as_tiled(part).decode()).abs().amax(1) for part in parts])
    multipliers = _LARGEST_LEVEL / peaks.where(peaks.abs() > 1e-30, 1e-30)
    return pad(multipliers, (0, -len(peaks) % TILE_ROWS), value=1.0).view(-1, TILE_ROWS)


def _as_tiled(weight: Weight) -> Weight:
    """With its padding, which mixing brings into the other columns."""
    if weight.columns % TILE_COLUMNS == 0:
        return weight
    codes = tiles.padded_codes(weight.codes, weight.bits)
    if weight.layout.has_trellis:
        return replace(weight, codes=codes)
    sources = tiles.stored_sources(weight.layout, codes.device)
    by_group = {name: getattr(weight, name) for name in ("scales", "zeros", "offsets")}
    stored = {name: part[:, sources] for name, part in by_group.items() if part is not None}
    return replace(weight, group_size=tiles.stored_group(weight.layout), codes=codes, **stored)


class Normed(NamedTuple):
    """A norm, and where its new residual goes."""

    norm: Norm
    totals: Tensor


def round_inputs(
    gpu: Gpu,
    x: Tensor,
    layout: Layout,
    factors: Tensor | None = None,
    places: Tensor | None = None,
    normed: Normed | None = None,
) -> Rounded:
    """``x`` is aligned, and transformed unless ``factors`` are its butterfly's.

    With experts' ``places``, the result has a row for each pair, sorted.
    """
    rows = len(x if places is None else places)
    pairs = x.new_empty(rows, round_up(layout.columns, TILE_COLUMNS) // 2)
    steps = x.new_empty(rows, dtype=torch.float32)
    settings = rounding_of(layout), 1 if factors is None else layout.group_size
    _launch(gpu, x, normed, settings, (factors, places, pairs, steps), rows // len(x))
    return Rounded(pairs, steps)


def normalise(gpu: Gpu, x: Tensor, normed: Normed) -> Tensor:
    result = torch.empty_like(x)
    _launch(gpu, x, normed, (UNROUNDED, 1), (None, None, result, None), 1)
    return result


def _launch(
    gpu: Gpu,
    x: Tensor,
    normed: Normed | None,
    settings: tuple[int, int],
    tensors: tuple[Tensor | None, ...],
    top_k: int,
) -> None:
    rows, columns = x.shape
    runs = round_up(columns, TILE_COLUMNS) // _RUN
    parts = 1 if runs <= MAX_THREADS // 2 else _MOST_PARTS
    row_threads = round_up(-(-runs // parts), 32)
    at_once = max(1, 256 // row_threads)
    (residual, scales, epsilon), totals = normed or ((None, None, 0.0), None)
    function_of(gpu, "large/round_inputs.cu", x.dtype, bool(normed), *settings, parts).launch(
        (-(-rows // at_once), 1, 1),
        at_once * row_threads,
        (x, residual, scales, totals, *tensors),
        (rows, columns, runs, row_threads, top_k, float_argument(epsilon)),
    )
