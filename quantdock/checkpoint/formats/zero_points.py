"""Which convention GPTQ-layout zero points follow, and whether they survived packing."""

import statistics
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.formats import gptq
from quantdock.checkpoint.formats.layer import Geometry, StoredLayer
from quantdock.errors import CheckpointWarning, QuantdockError
from quantdock.weight.packing import unpack_bits

CONVENTIONS = ("v1", "v1-borrow", "v2")
OVERRIDE_VARIABLE = "QUANTDOCK_ZERO_POINTS"
_OVERRIDE_HINT = f"--zero-points or {OVERRIDE_VARIABLE} overrides it"
_SAMPLED_LAYERS, _SAMPLED_OUTPUTS = 8, 256

Layer = tuple[StoredLayer, Geometry]


@dataclass(frozen=True)
class ZeroPoints:
    convention: str  # one of CONVENTIONS, or "exact" for formats that leave no doubt
    evidence: str
    all_ones: int = 0  # stored fields on which the v1 dialects disagree


@dataclass(frozen=True)
class _Survey:
    """The all-ones fields of one layer."""

    count: int
    isolated: Tensor  # [count, 2] (group, output) of those that did not smear over their word
    smeared: bool  # a run to the top of a word that is too long to be chance


def find_zero_points(layers: Mapping[str, Layer], spec: Spec, override: str | None) -> ZeroPoints:
    if override is not None and override not in CONVENTIONS:
        raise QuantdockError(
            f"zero points {override!r} are unknown: choose {', '.join(CONVENTIONS)}"
        )
    surveys = {name: _survey(*layer) for name, layer in layers.items()}
    found = ZeroPoints(override, "set by the user") if override else _label_or_test(layers, spec)
    found = replace(found, all_ones=sum(survey.count for survey in surveys.values()))
    if found.convention == "v1" and not override:
        if spec.by_gptqmodel:
            found = replace(found, convention="v1-borrow", evidence="written by GPTQModel")
        elif _zeros_wrapped(layers, surveys):
            evidence = f"{found.evidence}; all-ones fields sit on groups whose zero point is 0"
            found = replace(found, convention="v1-borrow", evidence=evidence)
    _warn_of_damage(found, surveys)
    return found


def _label_or_test(layers: Mapping[str, Layer], spec: Spec) -> ZeroPoints:
    detected, finding = _mean_test(list(layers.values()))
    if spec.zero_points:
        if detected not in (None, spec.zero_points):
            _warn(
                "THE OUTPUT IS PROBABLY WRONG: the config labels the zero points "
                f"{spec.zero_points}, but the tensors clearly say {detected} ({finding}). "
                f"Following the label; {_OVERRIDE_HINT}"
            )
        return ZeroPoints(spec.zero_points, "labelled in the config")
    if detected is None:
        return ZeroPoints("v1", f"assumed: the test is inconclusive, {finding}")
    if detected == "v2" and spec.label == "gptq":
        _warn(
            "the config says gptq with no checkpoint_format, which other readers take for v1, "
            f"but the tensors clearly say v2 ({finding}). Reading them as v2; {_OVERRIDE_HINT}"
        )
    return ZeroPoints(detected, f"detected: {finding}")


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


def _mean_test(layers: list[Layer]) -> tuple[str | None, str]:
    """Weights average about zero, so codes average the stored field (v2) or one more (v1)."""
    # At 8 bits a step is so fine that a layer's true mean can be worth one.
    layers = [(layer, geometry) for layer, geometry in layers if geometry.bits < 8]
    offsets, variances = [], []
    for layer, geometry in layers[:: len(layers) // _SAMPLED_LAYERS + 1]:
        outputs = torch.arange(geometry.out_features, device="cpu")
        outputs = outputs[:: len(outputs) // _SAMPLED_OUTPUTS + 1]
        mean, variance = _group_codes(layer, geometry, outputs)
        fields = gptq.stored_zeros(layer, geometry)[:, outputs]
        intact = fields != (1 << geometry.bits) - 1
        offsets.append((mean - fields)[intact])
        variances.append(variance[intact])
    if sum(map(len, offsets)) < 16:
        return None, "too few groups below 8 bits"
    offset = torch.cat(offsets)
    # The median over layers, so that one odd layer cannot decide.
    centre = statistics.median(float(each.mean()) for each in offsets if len(each))
    if offset.var() > torch.cat(variances).mean() / 4:
        return None, "the codes do not centre on the zero points"
    finding = f"codes average {centre:+.2f} from the stored zero points"
    if offset.std() / len(offset) ** 0.5 < 0.125:
        for convention, ideal in ("v1", 1), ("v2", 0):
            if abs(centre - ideal) < 0.3:
                return convention, finding
    return None, finding


def _survey(layer: StoredLayer, geometry: Geometry) -> _Survey:
    bits, word = geometry.bits, 8 * layer.headers["qzeros"].dtype.itemsize
    ones = gptq.stored_zeros(layer, geometry) == (1 << bits) - 1
    if not ones.any():
        return _Survey(0, ones[:0].nonzero(), False)
    # A negative value sets every higher bit of its word, so the next field is all ones as well.
    starts = torch.arange(geometry.out_features - 1, device="cpu") * bits
    next_in_word = starts // word == (starts + 2 * bits - 1) // word
    isolated = (ones[:, :-1] & ~ones[:, 1:] & next_in_word).nonzero()
    word_bits = unpack_bits(layer.load("qzeros"), 1).view(-1, word)
    longest = int(word_bits.flip(1).cummin(1).values.sum(1).max()) // bits
    by_chance = len(word_bits) * float(ones.float().mean()) ** longest
    return _Survey(int(ones.sum()), isolated, by_chance < 1e-3)


def _zeros_wrapped(layers: Mapping[str, Layer], surveys: Mapping[str, _Survey]) -> bool:
    """Stock AutoGPTQ leaves a lone all-ones field only for the highest zero point, never for 0."""
    heights = []
    for name in [name for name, survey in surveys.items() if len(survey.isolated)][
        :_SAMPLED_LAYERS
    ]:
        layer, geometry = layers[name]
        groups, outputs = surveys[name].isolated[:_SAMPLED_OUTPUTS].unbind(1)
        means = _group_codes(layer, geometry, outputs)[0][groups].diagonal()
        heights.append(means / ((1 << geometry.bits) - 1))
    return bool(heights) and float(torch.cat(heights).mean()) < 0.3


def _warn_of_damage(found: ZeroPoints, surveys: Mapping[str, _Survey]) -> None:
    if found.convention == "v1" and found.all_ones:
        first = next(name for name, survey in surveys.items() if survey.count)
        _warn(
            f"{found.all_ones} stored zero points, first in {first}, are all ones. AutoGPTQ "
            "writes that when a zero point of 0 destroys its neighbours, so some weights are "
            "probably lost: check the model with `quantdock eval`. If GPTQModel wrote the file, "
            "read its zero points as v1-borrow"
        )
    smeared = [name for name, survey in surveys.items() if survey.smeared]
    if found.convention == "v2" and smeared:
        _warn(
            f"{len(smeared)} layers, first {smeared[0]}, have runs of all-ones zero points. The "
            "packer writes that when a negative zero point destroys its neighbours, so some "
            "weights are probably lost: check the model with `quantdock eval`"
        )


def _warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=2)
