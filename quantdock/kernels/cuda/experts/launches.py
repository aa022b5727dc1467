"""The launches of a layer of experts: route, multiply, combine. Shapes are already checked."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from torch import Tensor

from quantdock.kernels.cuda.experts.schedule import ExpertSchedule, GroupedBlock, schedule_experts
from quantdock.kernels.cuda.large import persistent
from quantdock.kernels.cuda.large.rounding import round_inputs
from quantdock.kernels.cuda.large.schedule import PersistentBlock
from quantdock.kernels.cuda.linear import launches
from quantdock.kernels.cuda.linear.launches import Projection, is_aligned
from quantdock.kernels.cuda.linear.tiles import TILE_COLUMNS
from quantdock.kernels.cuda.linear.transform import CHUNK, MAX_THREADS
from quantdock.kernels.cuda.runtime.driver import Gpu, function_of
from quantdock.weight.packing import round_up

BACKGROUND_BLOCKS = 4  # that copy the next layer from the host while this one runs
_COMBINE_THREADS = 256
_ROUTED_BY_A_BLOCK = 4 * MAX_THREADS  # pairs; see route.cu


class _Routing(NamedTuple):
    """routing.cuh explains these. Only ``experts`` is there if pairs are not sorted."""

    experts: Tensor
    order: Tensor | None = None
    places: Tensor | None = None
    batches: Tensor | None = None


def run(
    gpu: Gpu, x: Tensor, experts: Tensor, weights: Tensor | None, projections: Sequence[Projection]
) -> Tensor:
    """Each token's weighted sum or, without ``weights``, a row for each of its choices."""
    (tokens, top_k), count = experts.shape, projections[0].packed.count_of_experts
    shapes = tuple((projection.layout, projection.encoding) for projection in projections)
    roundings = tuple(projection.rounding for projection in projections)
    schedule = schedule_experts(gpu, shapes, count, tokens, top_k, roundings)
    routing = _route(gpu, experts, count, schedule) if schedule.batch else _Routing(experts)
    for i in range(len(projections)):
        x = _multiply(gpu, x, projections[i], routing, schedule, i)
    return _combine(gpu, x, routing, weights, count)


@cache
def _beside_copies(gpu: Gpu) -> Gpu:
    return gpu._replace(multiprocessors=max(2, gpu.multiprocessors - BACKGROUND_BLOCKS))


def _route(gpu: Gpu, experts: Tensor, count: int, schedule: ExpertSchedule) -> _Routing:
    pairs, batch = experts.numel(), schedule.batch
    capacity = 1 + min(pairs, (pairs + count * (batch - 1)) // batch)  # for any routing
    order, places = experts.new_empty(pairs), experts.new_empty(pairs)
    batches = experts.new_empty(capacity, 4)
    function_of(gpu, "experts/route.cu").launch(
        (-(-pairs // _ROUTED_BY_A_BLOCK), 1, 1),
        min(MAX_THREADS, round_up(max(pairs, count + 1), 32)),
        (experts, order, places, batches),
        (pairs, count, capacity, batch, schedule.step),
        shared_bytes=12 * (count + 1),
    )
    return _Routing(experts, order, places, batches)


def _multiply(
    gpu: Gpu,
    x: Tensor,
    projection: Projection,
    routing: _Routing,
    schedule: ExpertSchedule,
    position: int,
) -> Tensor:
    """The first projection reads a row for each token, and the second one for each pair."""
    packed, layout, encoding, _, bias, epilogue, slots = projection
    experts, order, places, batches = routing
    top_k, block = 0 if position else experts.shape[1], schedule.blocks[position]
    if slots is not None:  # a block that waited for the copies to end would hold up the rest
        gpu = _beside_copies(gpu)
    if layout.has_gather or layout.rotation or not is_aligned(x):
        x, top_k = launches.transform(gpu, x, packed, layout, experts, order, top_k), 0
    if isinstance(block, PersistentBlock):
        assert batches is not None
        rounded = round_inputs(gpu, x, layout, places=places if top_k else None)
        return persistent.multiply(gpu, rounded, projection, (block, batches))
    pairs, outputs, columns = experts.numel(), layout.out_features, x.shape[1]
    y = x.new_empty(pairs, outputs // 2 if epilogue.gated else outputs)
    settings = gpu, encoding, x.dtype, block, bool(layout.rotation), epilogue
    function, shared_bytes = launches.product_function(*settings)
    if isinstance(block, GroupedBlock):
        assert batches is not None
        function.launch(
            (gpu.multiprocessors, 1, 1),
            block.threads,
            (x, packed.constants, packed.divisors, bias, y, order, batches, slots),
            (outputs, columns, top_k, batches.shape[0], position),
            shared_bytes=shared_bytes,
            maps=launches.weight_maps(packed, encoding, block.warps * block.tiles),
        )
        return y
    units, strides = -(-columns // TILE_COLUMNS), (packed.codes.stride(0), packed.groups.stride(0))
    function.launch(
        (1, -(-outputs // block.rows), pairs if batches is None else batches.shape[0] - 1),
        block.threads,
        (x, *packed.weights, bias, y, order, batches, experts, slots),
        (pairs, outputs, columns, units, top_k, packed.count_of_experts, position, *strides),
        shared_bytes=shared_bytes,
    )
    return y


def _combine(
    gpu: Gpu, rows: Tensor, routing: _Routing, weights: Tensor | None, count: int
) -> Tensor:
    (pairs, columns), top_k = rows.shape, 1 if weights is None else weights.shape[1]
    width = 1 if columns % CHUNK else CHUNK
    threads = min(_COMBINE_THREADS if pairs > 2048 else 64, round_up(columns // width, 32))
    y = rows.new_empty(pairs // top_k, columns)
    function_of(gpu, "experts/combine.cu", rows.dtype, width).launch(
        (pairs // top_k, -(-columns // (width * threads)), 1),
        threads,
        (rows, routing.experts, routing.places, weights, y),
        (columns, top_k, count),
    )
    return y
