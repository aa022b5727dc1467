"""Which convention GPTQ-layout zero points follow, and whether they survived packing."""

import random
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.formats import gptq
from quantdock.checkpoint.formats.layer import Geometry, StoredLayer
from quantdock.errors import QuantdockError, warn
from quantdock.weight.packing import unpack_bits

CONVENTIONS = ("v1", "v1-borrow", "v2")
OVERRIDE_VARIABLE = "QUANTDOCK_ZERO_POINTS"

_OFFSETS = {"v1": 1, "v2": 0}  # a zero point less its stored field
_FEW_LAYERS, _MANY_LAYERS, _SAMPLED_OUTPUTS = 8, 64, 256
_LAYER_MEAN = 0.005  # how far from zero a layer's weights may average, in standard deviations

Layer = tuple[StoredLayer, Geometry]


@dataclass(frozen=True)
class ZeroPoints:
    convention: str  # one of CONVENTIONS, or "exact" for formats that leave no doubt
    evidence: str
    all_ones: int = 0  # stored fields on which the v1 dialects disagree


class _AllOnes(NamedTuple):
    """One layer's fields that are all ones. Places are [n, 2]: a group and an output."""

    total: int
    isolated: Tensor  # those that did not smear over the rest of their word
    unlikely_run: Tensor  # one to the top of a word, if it is too long to be chance


def find_zero_points(layers: Mapping[str, Layer], spec: Spec, override: str | None) -> ZeroPoints:
    if override is not None and override not in CONVENTIONS:
        raise QuantdockError(
            f"zero points {override!r} are unknown: choose {', '.join(CONVENTIONS)}"
        )
    ones = {name: _all_ones(*layer) for name, layer in layers.items()}
    count = sum(each.total for each in ones.values())
    if override:
        return ZeroPoints(override, "set by the user", count)
    found = replace(_label_or_test(list(layers.values()), spec), all_ones=count)
    # AutoGPTQ leaves a lone all-ones field only for the highest zero point, never for 0.
    lone = [(layers[name], each.isolated) for name, each in ones.items() if len(each.isolated)]
    heights = [_heights(*each) for each in lone[:_FEW_LAYERS] if found.convention == "v1"]
    if heights and torch.cat(heights).mean() < 0.3:
        evidence = f"{found.evidence}; all-ones fields sit on groups whose zero point is 0"
        return ZeroPoints("v1-borrow", evidence, count)
    for name, each in ones.items():
        if _is_destroyed(layers[name], each, found.convention):
            raise QuantdockError(
                f"layer {name} has lost zero points: its packer overwrote the neighbours of one "
                f"that was out of range. Quantize the model again, or {_choice(found.convention)} "
                "to read it as that packer would, with wrong weights"
                + "; if GPTQModel wrote it, v1-borrow is exact"
                * (found.convention == "v1")
            )
    return found


def _choice(convention: str) -> str:
    return f"pass --zero-points {convention} ({OVERRIDE_VARIABLE}={convention} in a server)"


def _label_or_test(layers: list[Layer], spec: Spec) -> ZeroPoints:
    possible, finding = _mean_test(layers, _FEW_LAYERS)
    label = spec.zero_points and spec.zero_points.partition("-")[0]
    if label not in possible and len(possible) != 1 and len(layers) > _FEW_LAYERS:
        possible, finding = _mean_test(layers, _MANY_LAYERS)
    if spec.zero_points and label in possible:
        source = "labelled in the config" if spec.zero_points == label else "written by GPTQModel"
        return ZeroPoints(spec.zero_points, source)
    if label and possible:
        raise QuantdockError(
            f"the config labels the zero points {label}, but the tensors clearly say {possible[0]} "
            f"({finding}): correct checkpoint_format, or {_choice(possible[0])}"
        )
    if not possible:
        raise QuantdockError(
            f"the zero points fit neither v1 nor v2 ({finding}): quantize the model again or, if "
            f"its weights truly lean so far to one side, {_choice(label or 'v1')}"
        )
    is_autogptqs = spec.label not in ("", "omniquant") or spec.sym is not None
    if len(possible) == 1:
        if possible == ["v2"] and spec.label == "gptq":
            warn(
                "the config says gptq with no checkpoint_format, which other readers take for v1, "
                f"but the tensors clearly say v2 ({finding}). Reading them as v2"
            )
        return ZeroPoints(possible[0], f"detected: {finding}")
    if is_autogptqs:
        return ZeroPoints("v1", f"GPTQ's default: the test is inconclusive, {finding}")
    raise QuantdockError(
        f"neither a config nor the tensors show how the zero points are stored ({finding}): "
        f"{_choice('v1')} if AutoGPTQ packed them, or v2 if OmniQuant's fork of it did"
    )


def _mean_test(layers: list[Layer], count: int) -> tuple[list[str], str]:
    """Weights average about zero, so codes average their zero points. Gives those not ruled out."""
    offsets, variances = [], []
    for layer, geometry in random.Random(0).sample(layers, min(count, len(layers))):
        outputs = torch.arange(geometry.out_features, device="cpu")
        outputs = outputs[:: len(outputs) // (_SAMPLED_OUTPUTS + 1) + 1]
        mean, variance = _group_codes(layer, geometry, outputs)
        fields = gptq.stored_zeros(layer, geometry)[:, outputs]
        # Equal codes are those of a pruned row or of damage, and say nothing of a mean.
        if (telling := (fields != (1 << geometry.bits) - 1) & (variance > 0)).any():
            offsets.append((mean - fields)[telling])
            variances.append(variance[telling])
    if sum(map(len, offsets)) < 16:
        return list(_OFFSETS), "too few groups"
    offset, variance = torch.cat(offsets), torch.cat(variances).mean()
    if offset.var() > variance / 4:
        return list(_OFFSETS), "the codes do not centre on the zero points"
    means = [float(each.mean()) for each in offsets]
    centre = statistics.median(means)  # so that one odd layer cannot decide
    spread = 1.5 * statistics.median(abs(mean - centre) for mean in means)
    spread = max(spread, _LAYER_MEAN * float(variance) ** 0.5)
    error = max(spread / len(means) ** 0.5, float(offset.std()) / len(offset) ** 0.5)
    possible = [
        name for name, ideal in _OFFSETS.items() if abs(centre - ideal) < max(0.7, 4 * error)
    ]
    return possible, f"codes average {centre:+.2f} from the stored zero points"


def _group_codes(layer: StoredLayer, geometry: Geometry, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of the codes of some outputs, each [G, outputs]."""
    words = layer.load("qweight")
    words = words.view(torch.int32) if words.dtype == torch.uint32 else words
    codes = unpack_bits(words[:, outputs].T, geometry.bits).T.float()
    groups = layer.headers["scales"].shape[0]
    index = gptq.group_index(layer, groups)
    if index is None:
        index = torch.arange(geometry.in_features, device="cpu") // geometry.group_size
    sizes = index.bincount(minlength=groups).clamp(min=1)[:, None]
    empty = codes.new_zeros(groups, len(outputs))
    mean = empty.index_add(0, index, codes) / sizes
    return mean, empty.index_add(0, index, codes.square()) / sizes - mean.square()


def _heights(layer: Layer, places: Tensor) -> Tensor:
    """Where in their range the codes of some groups lie, from 0 to 1."""
    groups, outputs = places[:_SAMPLED_OUTPUTS].unbind(1)
    return _group_codes(*layer, outputs)[0][groups].diagonal() / ((1 << layer[1].bits) - 1)


def _all_ones(layer: StoredLayer, geometry: Geometry) -> _AllOnes:
    bits, word = geometry.bits, 8 * layer.headers["qzeros"].dtype.itemsize
    ones = gptq.stored_zeros(layer, geometry) == (1 << bits) - 1
    nowhere = ones[:0].nonzero()
    if not ones.any():
        return _AllOnes(0, nowhere, nowhere)
    # A negative value sets every higher bit of its word, so the next field is all ones as well.
    starts = torch.arange(geometry.out_features - 1, device="cpu") * bits
    next_in_word = starts // word == (starts + 2 * bits - 1) // word
    isolated = (ones[:, :-1] & ~ones[:, 1:] & next_in_word).nonzero()
    word_bits = unpack_bits(layer.load("qzeros"), 1).unflatten(1, (-1, word))
    runs = word_bits.flip(2).cummin(2).values.sum(2) // bits
    longest, (group, place) = int(runs.max()), divmod(int(runs.argmax()), runs.shape[1])
    if runs.numel() * float(ones.float().mean()) ** longest >= 1e-3:
        return _AllOnes(int(ones.sum()), isolated, nowhere)
    stop = min((place + 1) * word // bits, geometry.out_features)
    run = [(group, output) for output in range(max(0, stop - longest), stop)]
    return _AllOnes(int(ones.sum()), isolated, torch.tensor(run, device="cpu"))


def _is_destroyed(layer: Layer, ones: _AllOnes, convention: str) -> bool:
    if convention == "v1":  # where all ones is a zero point of 0, or one above the highest code
        return ones.total > len(ones.isolated)
    # Outliers can give neighbours the highest zero point, but then their codes lie high too.
    is_suspect = convention == "v2" and len(ones.unlikely_run) > 0
    return is_suspect and bool(_heights(layer, ones.unlikely_run).mean() < 0.65)
