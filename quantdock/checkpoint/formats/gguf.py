"""A layer of a GGUF file: one tensor of blocks, whose header names their type."""

from collections.abc import Mapping

from quantdock.checkpoint.formats.layer import Format, Geometry, StoredLayer
from quantdock.checkpoint.store import damage
from quantdock.checkpoint.store.gguf import EMBEDDING
from quantdock.checkpoint.store.tensors import BLOCKS, BlocksHeader, Header
from quantdock.errors import QuantdockError
from quantdock.weight import Weight, blocks, grids
from quantdock.weight.sharding import reorder_inputs


def _header(layer: StoredLayer) -> BlocksHeader:
    if not isinstance(header := layer.headers[BLOCKS], BlocksHeader):
        raise QuantdockError("only a GGUF file says of which type its blocks are")
    return header


def _measure(layer: StoredLayer) -> Geometry:
    kind, (outputs, row_bytes) = _header(layer).kind, layer.matrix(BLOCKS)
    if grid := grids.TYPES.get(kind):
        size = blocks.SUPER_BLOCK
        return Geometry(grid.bits, size, outputs, row_bytes // grid.nbytes * size)
    plain = blocks.TYPES[kind]
    return Geometry(plain.bits, plain.group_size, outputs, row_bytes // plain.nbytes * plain.length)


def _read(layer: StoredLayer, _: Geometry) -> Weight:
    header, data = _header(layer), layer.load(BLOCKS)
    weight = grids.from_any_blocks(header.kind, data)
    for numbers in weight.scales, weight.offsets:
        if numbers is not None:
            damage.check_finite(f"a block of its {header.kind}", numbers)
    inputs = header.inputs
    return weight if inputs is None else reorder_inputs(weight, inputs.to(data.device))


def _is_the_embedding(headers: Mapping[str, Header]) -> bool:
    origin = headers[BLOCKS].origin
    return origin is not None and origin.name == EMBEDDING


FORMAT = Format(
    "GGUF",
    (BLOCKS,),
    _measure,
    _read,
    scales=(BLOCKS,),
    held_bits=lambda bits: bits,
    type_name=lambda layer: _header(layer).kind,
    has_token_rows=_is_the_embedding,
    has_groups=False,
    describes_zero_points=False,
)
