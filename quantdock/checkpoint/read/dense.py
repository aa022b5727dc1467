"""The tensors outside packed layers must be plain numbers, and the files must be whole."""

import math
from collections.abc import Collection, Mapping

from torch import Tensor

from quantdock.checkpoint.config.names import is_expert, is_token_matrix
from quantdock.checkpoint.formats import CODE_SUFFIXES, PACKED_SUFFIXES, fp8
from quantdock.checkpoint.store import damage, leftovers
from quantdock.checkpoint.store.tensors import Header, TensorFiles, holds_codes
from quantdock.errors import DamagedFile, QuantdockError
from quantdock.weight import Weight
from quantdock.weight.sharding import cut_outputs

_COMPARED_BLOCKS, _BLOCK_ROWS = 32, 128
_LONG_END = 256 << 20  # or a quarter of the file; shorter runs are judged tensor by tensor
_LAST_NUMBERS = 64  # bytes of zeros that may end an intact tensor by chance
# A model's own parameters may be called scale or codebook, but have no name of two such words.
_OF_PACKED_LAYERS = frozenset(suffix for suffix in PACKED_SUFFIXES if "_" in suffix)


def is_quantized(name: str, header: Header) -> bool:
    """Whether a tensor means nothing alone: codes, or what decodes them."""
    suffix = name.rpartition(".")[2]
    if leftovers.is_recomputed(name):
        return False
    if suffix in _OF_PACKED_LAYERS or leftovers.is_of_another_method(name):
        return True
    if header.dtype in fp8.TYPES or (holds_codes(name, header) and header.dtype.itemsize == 1):
        return True
    is_parameter = suffix in ("weight", "bias") or name.endswith(CODE_SUFFIXES)
    return is_parameter and not header.dtype.is_floating_point


def refuse_unlabelled_codes(headers: Mapping[str, Header]) -> None:
    """For a folder that no config calls quantized."""
    found = [name for name, header in headers.items() if is_quantized(name, header)]
    if not found:
        return
    name = min(found, key=lambda name: (not holds_codes(name, headers[name]), name))
    kind = str(headers[name].dtype).removeprefix("torch.")
    kind = "FP8" if headers[name].dtype in fp8.TYPES else kind
    raise QuantdockError(
        f"{name} ({kind}) is part of a quantized layer, but no config says how to decode "
        "it: restore quantization_config in config.json, or use the model that it was made from"
    )


def refuse_strays(headers: Mapping[str, Header], layers: Collection[str], title: str) -> None:
    """``headers`` are of the tensors that stand beside ``layers``, which are packed."""
    for name, header in headers.items():
        layer, _, suffix = name.rpartition(".")
        if layer in layers and suffix == "weight":
            raise QuantdockError(
                f"{name} stands beside the same layer packed, and no index says which "
                "is right: remove one"
            )
        is_foreign = layer in layers and not leftovers.may_sit_on_a_packed_layer(suffix)
        if is_foreign or is_quantized(name, header):
            raise QuantdockError(
                f"the tensor {name} ({header.dtype}) is no part of a {title} layer or of "
                "a dense one, and may change the weights: remove it if it is a leftover"
            )


def check_values(name: str, tensor: Tensor) -> None:
    if leftovers.is_recomputed(name) or not tensor.numel():
        return
    may_be_a_bound = tensor.ndim < 2 and not name.endswith("weight")
    damage.check_finite(name, tensor, may_be_infinite=may_be_a_bound)
    if tensor.ndim > 1 and damage.zero_blocks(tensor) is not None:
        damage.check_zero_rows(name, tensor)
        if is_token_matrix(name.removesuffix(".weight")) and damage.is_zero(tensor):
            raise DamagedFile(f"{name} is all zeros: {damage.WAY_OUT}")


def is_rounding_of(weight: Weight, matrix: Tensor) -> bool:
    """On blocks of rows from the first to the last: a whole head is slow to decode."""

    def size(values: Tensor) -> float:
        return float(values.float().square().mean().sqrt())

    if (weight.out_features, weight.in_features) != matrix.shape:
        return False
    last = (len(matrix) - 1) // _BLOCK_ROWS
    # Real quantizers stay within twice 2 ** -bits. The second term is bfloat16's rounding.
    tolerance, typical = min(0.9, 4 * 0.5**weight.bits + 2**-7), size(matrix[:: last + 1])
    for block in {round(i * last / _COMPARED_BLOCKS) for i in range(_COMPARED_BLOCKS + 1)}:
        rows = matrix[(start := block * _BLOCK_ROWS) : start + _BLOCK_ROWS]
        error = cut_outputs(weight, start, start + len(rows)).dequantize() - rows
        if size(error) > tolerance * max(typical, size(rows)):
            return False
    return True


def refuse_unfinished_files(files: TensorFiles) -> None:
    """A download that stops leaves zeros in the room that it took. Dead experts do too."""
    for path in (each for each in files.paths if each.is_file()):
        count, size = damage.zeros_at_the_end(path), path.stat().st_size
        if count >= min(size // 4, _LONG_END) and not _may_be_dead(files.contents(path), count):
            raise DamagedFile(
                f"{path} ends in {count:,} zero bytes of {size:,}, as a download that stopped "
                "does: download or copy it again"
            )


def _may_be_dead(contents: Mapping[str, Header], last_bytes: int) -> bool:
    for name, header in reversed(list(contents.items())):
        if last_bytes < header.nbytes:
            row = math.prod(header.shape[-1:]) * header.dtype.itemsize
            return (last_bytes % row if is_expert(name) else last_bytes) < _LAST_NUMBERS
        if not is_expert(name) and len(header.shape) > 1:
            return False
        last_bytes -= header.nbytes
    return True
