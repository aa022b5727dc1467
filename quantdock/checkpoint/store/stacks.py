"""Quantized experts that are stored as one tensor, seen as the layers of single experts."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from quantdock.checkpoint.store.tensors import Header, Origin
from quantdock.errors import DamagedFile, QuantdockError

_BLOCK_BYTES = 16  # 32 codes of MXFP4
_CODES_IN_A_BYTE = {torch.float8_e4m3fn: 1, torch.uint8: 2}
# What follows a stack's name, and the same tensor's name in a layer.
_COMPANIONS = {
    "scale": "weight_scale",
    "scale_inv": "weight_scale_inv",
    **{n: n for n in ("weight_scale", "weight_scale_2", "input_scale", "activation_scale")},
}


def unstacked(headers: Mapping[str, Header]) -> dict[str, Header]:
    result = dict(headers)
    for name, header in headers.items():
        if name.endswith("_blocks") and len(header.shape) == 4 and header.dtype == torch.uint8:
            _unstack_blocks(result, name.removesuffix("_blocks"))
        elif name.endswith(".experts.down_proj"):
            _unstack_pair(result, name.removesuffix("down_proj") + "gate_up_proj", name)
    return result


def _unstack_blocks(headers: dict[str, Header], stack: str) -> None:
    """gpt-oss's: [experts, outputs, groups], with the codes of each group along a further axis."""
    blocks, scales = f"{stack}_blocks", f"{stack}_scales"
    count, outputs, groups, size = shape = headers[blocks].shape
    if scales not in headers:
        raise DamagedFile(f"the tensor {scales} is missing")
    if size != _BLOCK_BYTES or headers[scales].shape != shape[:3]:
        raise QuantdockError(
            f"{blocks} is {list(shape)} and {scales} is {list(headers[scales].shape)}; expected "
            f"one scale for each block of {_BLOCK_BYTES} bytes"
        )
    headers[blocks] = replace(headers[blocks], shape=(count, outputs, groups * size))
    _spread(headers, stack, {blocks: "weight_packed", scales: "weight_scale"}, False)


def _unstack_pair(headers: dict[str, Header], first: str, down: str) -> None:
    """Only the two shapes together show which axis holds the inputs."""
    pair = [headers[name] for name in (first, down) if name in headers]
    codes = _CODES_IN_A_BYTE.get(pair[0].dtype)
    if not codes or [(len(each.shape), each.dtype) for each in pair] != [(3, pair[0].dtype)] * 2:
        return
    for is_transposed, order in (False, 1), (True, -1):
        (both, hidden), (outputs, inner) = (each.shape[1:][::order] for each in pair)
        if (both, outputs) == (2 * codes * inner, codes * hidden):
            for stack in first, down:
                others = {f"{stack}_{end}": suffix for end, suffix in _COMPANIONS.items()}
                held = {name: suffix for name, suffix in others.items() if name in headers}
                _spread(headers, stack, {stack: "weight", **held}, is_transposed)


def _spread(
    headers: dict[str, Header], stack: str, suffixes: Mapping[str, str], is_transposed: bool
) -> None:
    """The codes come first. A single number stands for every expert."""
    (owner, _, kind), count = stack.rpartition("."), headers[next(iter(suffixes))].shape[0]
    for stored, suffix in suffixes.items():
        header = headers.pop(stored)
        is_shared = math.prod(header.shape) == 1
        if not is_shared and header.shape[0] != count:
            raise QuantdockError(f"{stored} is {list(header.shape)}; expected {count} experts")
        turns = is_transposed and not is_shared and len(header.shape) == 3
        shape = () if is_shared else header.shape[1:][:: -1 if turns else 1]
        for expert in range(count):
            if (name := f"{owner}.{expert}.{kind}.{suffix}") in headers:
                raise QuantdockError(f"{stored} and another tensor both hold {name}: remove one")
            origin = Origin(stored, None if is_shared else expert, turns)
            headers[name] = replace(header, shape=shape, origin=origin)
