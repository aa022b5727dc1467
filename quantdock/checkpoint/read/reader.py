"""A model folder in any format that we read: its packed layers and its other tensors."""

import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.checkpoint.config import dialects as configs
from quantdock.checkpoint.config.names import is_embedding, is_head
from quantdock.checkpoint.config.settings import read_settings
from quantdock.checkpoint.config.spec import (
    Spec,
    UnsupportedFormat,
    read_spec,
)
from quantdock.checkpoint.formats import FORMATS, exl3, fp8, gptq
from quantdock.checkpoint.formats.layer import Format, Geometry, StoredLayer
from quantdock.checkpoint.formats.zero_points import OVERRIDE_VARIABLE, ZeroPoints, find_zero_points
from quantdock.checkpoint.read.recognition import (
    format_of,
    measured,
    schemes_of_stray_fp8,
    under_scheme,
    with_layout_of_tensors,
)
from quantdock.checkpoint.store import leftovers
from quantdock.checkpoint.store.files import locate, read_config
from quantdock.checkpoint.store.tensors import Header, TensorFiles
from quantdock.errors import CheckpointWarning, QuantdockError
from quantdock.weight import AFFINE, EXL3_HASHES, FLOAT_NAMES, Weight, held_bits
from quantdock.weight.sharding import cut_inputs, cut_outputs

_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint32)


class LayerInfo(NamedTuple):
    bits: int  # as held, which is more than stored_bits where the kernels lack that width
    group_size: int  # at most in_features
    out_features: int
    in_features: int
    nbytes: int
    tensor_names: tuple[str, ...]
    stored_bits: int
    decoding: int  # AFFINE for any integers, EXL3_3INST for any EXL3, FP8, NVFP4 or MXFP4


class _Layer(NamedTuple):
    layout: Format
    stored: StoredLayer
    geometry: Geometry


class Checkpoint:
    """Opening reads configs and headers and checks every shape; tensors are read on demand.

    Each tensor is part of one of ``layers``, is among ``dense_names``, is known to be harmless, or
    is refused. A host that has no place for a dense one hands it to ``drop_unplaced``.
    """

    def __init__(
        self,
        source: str | Path,
        revision: str | None = None,
        zero_points: str | None = None,
        *,
        open_files: Callable[..., TensorFiles] = TensorFiles,
    ) -> None:
        self.folder = locate(source, revision)
        self.config = read_config(self.folder)
        labelled = read_spec(self.folder)
        self.files = open_files(self.folder, packed=labelled is not None)
        self.spec = with_layout_of_tensors(labelled, self.files.headers)
        self._override = (zero_points or os.environ.get(OVERRIDE_VARIABLE, "")).strip().lower()
        self._stored: dict[str, _Layer] = {}
        self.layers: dict[str, LayerInfo] = {}
        # Why an engine's own loader would misread these tensors, or fail on them.
        self.irregularities = [f"the index overrules {n}" for n in self.files.overruled[:1]]
        # Quantized tensors that reach the model dense, and padded biases, each with its scale's
        # name. Only ``tensor`` gives the values of these.
        self.scaled: dict[str, str] = {}
        self._accounted = set(filter(leftovers.is_folded, self.files.headers))
        self._has_warned = False
        if self.spec is not None:
            self.spec = self._with_settings_in_tensors(self.spec)
            self._find_layers(self.spec)
            self.spec = self._with_settings_of_layers(self.spec)
        self._find_scaled_tensors()
        self.dense_names = [
            n for n in self.files.headers if n not in self._accounted and not self._is_let_bias(n)
        ]
        if self.spec is not None:
            self._check_dense_tensors(self.spec)
        if self.spec is not None and self.spec.format == "exl3":
            exl3.refuse_rescaled_experts(self.config, self.folder)
            self._drop_padding()

    def weight(
        self,
        name: str,
        device: torch.device | str = "cpu",
        tensors: Mapping[str, Tensor] | None = None,
    ) -> Weight:
        """Decoded on ``device``, which is much faster on a GPU.

        ``tensors`` are those of the layer's that someone else has read already.
        """
        if self.spec is None or name not in self.layers:
            known = (
                f"packed layers are named like {next(iter(self.layers))}"
                if self.layers
                else "the model is dense"
            )
            raise QuantdockError(f"{self.folder} has no packed layer {name!r}; {known}")
        return self._read(name, device, tensors or {})

    def tensor(self, name: str) -> Tensor:
        """As stored, except that those in ``scaled`` come decoded, in float32."""
        if (scale := self.scaled.get(name)) is None:
            return self.files.load(name)
        if (layer := name.removesuffix(".bias")) in self.layers:
            return self.files.load(name)[: self.layers[layer].out_features]
        if (table := name.removesuffix(".weight")) in self._stored:
            return self._read(table, "cpu", {}).dequantize()
        with self._naming(scale):
            return fp8.dequantize(self.files.load(name), self.files.load(scale), self._blocks(name))

    def drop_unplaced(self, names: Iterable[str]) -> None:
        """Vouch for tensors that the model has no place for. Packers add biases of zeros."""
        for name in names:
            header = self.files.headers.get(name)
            is_bias = header is not None and name.endswith(".bias") and len(header.shape) == 1
            if (leftovers.is_recomputed(name) and not is_bias) or (header and not header.listed):
                continue
            if not is_bias:
                raise QuantdockError(
                    f"{self.folder}: the model in config.json has no place for {name}"
                )
            if self.tensor(name).any():
                raise QuantdockError(
                    f"{self.folder}: {name} is not zero, but the model in config.json has no such "
                    "bias; enable it there (attention_bias, mlp_bias) if the architecture allows"
                )

    @cached_property
    def zero_points(self) -> ZeroPoints:
        layers = {n: each[1:] for n, each in self._stored.items() if each.layout is gptq.FORMAT}
        if self.spec is None or not layers:
            return ZeroPoints("exact", "fixed by the format")
        self.has_act_order  # noqa: B018 - checks each g_idx under its layer's name
        return find_zero_points(
            layers, self.spec, None if self._override in ("", "auto") else self._override
        )

    @cached_property
    def has_act_order(self) -> bool:
        found = False
        for name, (layout, stored, geometry) in self._stored.items():
            with self._naming(f"layer {name}"):
                index = layout.group_index(stored, geometry)
            regular = torch.arange(geometry.in_features, device="cpu") // geometry.group_size
            found |= index is not None and not torch.equal(index.cpu(), regular)
        return found

    @property
    def has_packed_head(self) -> bool:
        return any(map(is_head, self.layers))

    def describe(self) -> str:
        if self.spec is None:
            return "dense"
        layers, spec = self.layers.values(), self.spec
        if spec.format == "exl3":
            return f"EXL3 {'/'.join(map(str, sorted({layer.bits for layer in layers})))}-bit"
        stored = sorted({layer.stored_bits for layer in layers if layer.decoding == AFFINE})
        kinds = [f"{'/'.join(map(str, stored))}-bit"] * bool(stored)
        kinds += sorted({FLOAT_NAMES[each.decoding] for each in layers if each.decoding != AFFINE})
        title = configs.TITLES.get(spec.label, FORMATS[spec.format].title)
        facts = [title if kinds == [title] else f"{title} {' and '.join(kinds)}"]
        facts.append(f"group {spec.group_size}")
        facts += [
            f"{bits}-bit held as {held_bits(bits)}-bit" for bits in stored if held_bits(bits) > bits
        ]
        if self.spec.rotation:
            facts += [f"{self.spec.rotation} rotation", *["trellis codes"] * spec.has_trellis]
        else:
            facts += ["act-order"] * self.has_act_order
        if not spec.rotation and spec.format not in ("compressed_tensors", "fp8"):
            facts.append(f"zero points {self.zero_points.convention} ({self.zero_points.evidence})")
        return ", ".join(facts)

    def _read(self, name: str, device: torch.device | str, tensors: Mapping[str, Tensor]) -> Weight:
        assert self.spec is not None
        if self.spec.changes and not self._has_warned:  # not before: a host may only be looking
            self._has_warned = True
            self._warn(self.spec.changes)
        layout, stored, geometry = self._stored[name]

        def load(suffix: str) -> Tensor:
            given = tensors.get(f"{name}.{suffix}")
            return (stored.load(suffix) if given is None else given).to(device)

        variant = self.spec.rotation or self.zero_points.convention
        with self._naming(f"layer {name}"):
            weight = layout.read(replace(stored, load=load, variant=variant), geometry).widened()
        info = self.layers.get(name, geometry)
        if info.out_features < weight.out_features:
            weight = cut_outputs(weight, 0, info.out_features)
        return cut_inputs(weight, 0, info.in_features)

    def _drop_padding(self) -> None:
        from quantdock.checkpoint.read.padding import unpadded_shapes  # imports Transformers

        stored = {name: (each.out_features, each.in_features) for name, each in self.layers.items()}
        headers = self.files.headers
        for name, (outputs, inputs) in unpadded_shapes(self.folder, stored).items():
            self.layers[name] = self.layers[name]._replace(out_features=outputs, in_features=inputs)
            if outputs < stored[name][0] and (bias := f"{name}.bias") in headers:
                self.scaled[bias] = f"{name}.trellis"
                headers[bias] = replace(headers[bias], shape=(outputs,))

    @contextmanager
    def _naming(self, place: str) -> Iterator[None]:
        try:
            yield
        except QuantdockError as error:
            raise type(error)(f"{self.folder}: {place}: {error}") from error

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self.folder}: {message}", CheckpointWarning, stacklevel=3)

    def _blocks(self, name: str) -> tuple[int, ...]:
        headers, stated = self.files.headers, self.spec.fp8_block if self.spec else None
        return fp8.blocks(headers[name], headers[self.scaled[name]], stated)

    def _find_scaled_tensors(self) -> None:
        headers, unscaled = self.files.headers, []
        for name in (name for name, header in headers.items() if header.dtype in fp8.TYPES):
            if name in self._accounted:
                continue
            scales = fp8.scale_names(name, headers)
            if len(scales) > 1:
                raise QuantdockError(
                    f"{self.folder}: {name} has two scales, {' and '.join(scales)}"
                )
            if not scales:
                unscaled.append(name)
                continue
            self.scaled[name] = scales[0]
            with self._naming(scales[0]):
                self._blocks(name)
            # Inputs stay in the model's dtype, so they need no scale.
            self._accounted |= {scales[0], f"{name.rpartition('.')[0]}.input_scale"}
        if self.spec is None or not self.spec.schemes:
            packed = [f"{n}.weight" for n, i in self.layers.items() if i.decoding in FLOAT_NAMES]
            self.irregularities += [f"{name} is in FP8" for name in [*packed, *self.scaled][:1]]
        if unscaled and self.spec is not None:
            self._warn(
                f"{leftovers.some(unscaled)} in FP8 came with no weight_scale_inv or "
                "weight_scale: taking the stored values as they are"
            )

    def _with_settings_in_tensors(self, spec: Spec) -> Spec:
        for name, key in leftovers.SETTINGS.items():
            if name not in self.files.headers:
                continue
            stored = self.tensor(name).squeeze().tolist()
            value = getattr(read_settings({key: stored}, f"{self.folder}: the tensor {name}"), key)
            if key != "sym" and getattr(spec, key) not in (None, value):
                raise QuantdockError(
                    f"{self.folder}: the config says {key} is {getattr(spec, key)}, but the tensor "
                    f"{name} says {value}: correct or remove the wrong one"
                )
            spec = replace(spec, **{key: value})
            self._accounted.add(name)
            self.irregularities.append(f"the tensor {name} is a setting")
        return spec

    def _find_layers(self, spec: Spec) -> None:
        own, owners = FORMATS[spec.format], defaultdict[str, dict[str, Header]](dict)
        for tensor, header in self.files.headers.items():
            if leftovers.is_activation_scale(tensor):
                self._refuse_activation_scales(tensor)
            elif tensor not in self._accounted:
                name, _, suffix = tensor.rpartition(".")
                owners[name][suffix] = header
        found = {n: layout for n, held in owners.items() if (layout := format_of(held, spec))}
        if not any(layout.required[0] in owners[name] for name, layout in found.items()):
            raise QuantdockError(
                f"{self.folder}: the config says {own.title}, but no tensor is named "
                f"*.{own.required[0] if own.recognises is None else 'weight_scale'}"
            )
        for name in sorted(found, key=_natural_order):
            headers = {s: h for s, h in owners[name].items() if s in found[name].suffixes}
            with self._naming(f"layer {name}"):
                self._add_layer(name, found[name], headers, spec)
        if not self.layers:
            raise UnsupportedFormat(f"{self.folder}: only its embeddings are quantized")

    def _add_layer(self, name: str, layout: Format, headers: dict[str, Header], spec: Spec) -> None:
        prefix = f"{name}." if name else ""
        if missing := [suffix for suffix in layout.required if suffix not in headers]:
            raise QuantdockError(f"the tensor {prefix}{missing[0]} is missing")
        unstated = StoredLayer(
            headers, lambda s: self.files.load(prefix + s), None, None, spec.rotation or ""
        )
        if layout.decoding in EXL3_HASHES:
            stored = replace(unstated, variant=spec.codebooks.get(name, spec.codebooks[""]))
            geometry = layout.measure(stored)
        elif spec.schemes or layout.decoding != AFFINE:
            schemes = spec.possible_schemes(name) or schemes_of_stray_fp8(spec)
            stored, geometry = measured(layout, [under_scheme(unstated, each) for each in schemes])
            if stored.scheme != schemes[0] and spec.label != "fp8" and spec.schemes:
                self.irregularities.append(f"{name} does not follow the config's scheme for it")
        else:
            possible = spec.possible_settings(name)
            stated = [each or (None, None) for each in sorted(possible, key=lambda s: s is None)]
            stored, geometry = measured(
                layout, [replace(unstated, bits=bits, group_size=size) for bits, size in stated]
            )
            if (stored.bits, stored.group_size) != possible[0]:
                self.irregularities.append(f"{name} does not follow the first dynamic rule for it")
        layout.check(stored)
        grouped = geometry.group_size < geometry.in_features
        if (
            spec.desc_act
            and "g_idx" in layout.optional
            and grouped
            and not gptq.has_group_index(stored)
        ):
            raise QuantdockError(f"the config says desc_act, but {prefix}g_idx is missing")
        bias = self.files.headers.get(prefix + "bias")
        if bias and bias.shape != (geometry.out_features,):
            raise QuantdockError(
                f"bias has shape {list(bias.shape)}; expected [{geometry.out_features}]"
            )
        self._stored[name] = _Layer(layout, stored, geometry)
        names = tuple(prefix + suffix for suffix in headers)
        self._accounted.update(names)
        if stored.scheme is not None:
            self._accounted.update(prefix + suffix for suffix in leftovers.ACTIVATION_SUFFIXES)
        if is_embedding(name) and "qweight" not in headers and stored.scheme is not None:
            self._add_table(name, names, geometry)
            return
        nbytes = sum(header.nbytes for header in headers.values())
        bits = geometry.bits if layout.decoding in EXL3_HASHES else held_bits(geometry.bits)
        self.layers[name] = LayerInfo(
            bits, *geometry[1:], nbytes, names, geometry.bits, layout.decoding
        )
        if self._is_idle_group_index(prefix + "g_idx", geometry):
            self._accounted.add(prefix + "g_idx")
        if (dense := self.files.headers.get(prefix + "weight")) and not dense.nbytes:
            self._accounted.add(prefix + "weight")

    def _add_table(self, layer: str, tensors: tuple[str, ...], geometry: Geometry) -> None:
        """An embedding with a row for each token reaches the model as its dense weight."""
        name, headers = f"{layer}.weight", self.files.headers
        if name not in tensors and name in headers:
            raise QuantdockError(f"{name} stands beside the same layer packed: remove one")
        self.scaled[name] = next(tensor for tensor in tensors if "scale" in tensor[len(layer) :])
        headers[name] = Header(geometry[2:], torch.float32, headers[tensors[0]].path)
        self._accounted.discard(name)

    def _is_idle_group_index(self, name: str, geometry: Geometry) -> bool:
        """In a format that has none, but from a packer that saves one."""
        if name in self._accounted or name not in self.files.headers:
            return False
        index = self.tensor(name).tolist()
        return index in ([], [k // geometry.group_size for k in range(geometry.in_features)])

    def _check_dense_tensors(self, spec: Spec) -> None:
        headers = self.files.headers
        for name in self.dense_names:
            layer, _, suffix = name.rpartition(".")
            if layer in self.layers and suffix == "weight":
                raise QuantdockError(
                    f"{self.folder}: {name} stands beside the same layer packed, and no index "
                    "says which is right: remove one"
                )
            is_integer_matrix = len(headers[name].shape) > 1 and headers[name].dtype in _INTEGERS
            if (
                (layer in self.layers and not leftovers.may_sit_on_a_packed_layer(suffix))
                or leftovers.is_of_another_method(name)
                or (suffix == "weight" and is_integer_matrix)
            ):
                raise QuantdockError(
                    f"{self.folder}: the tensor {name} ({headers[name].dtype}) is no part of a "
                    f"{FORMATS[spec.format].title} layer or of a dense one, and may change the "
                    "weights: remove it if it is a leftover"
                )
            if (
                suffix == "weight"
                and not spec.schemes
                and None in spec.possible_settings(layer)[1:]
            ):
                self.irregularities.append(f"{layer} does not follow the first dynamic rule for it")
        if unlisted := [name for name, header in headers.items() if not header.listed]:
            self._warn(
                f"the index omits {leftovers.some(unlisted)}: using what the shards hold, where "
                "the model has a place for it"
            )

    def _refuse_activation_scales(self, name: str) -> None:
        if (self.tensor(name) != 1).any():
            raise QuantdockError(
                f"{self.folder}: {name} rescales an activation function, as AutoAWQ does for "
                "Falcon, MPT, BLOOM and GPT-NeoX; that is not supported: use a GPTQ version of "
                "the model"
            )
        self._accounted.add(name)

    def _with_settings_of_layers(self, spec: Spec) -> Spec:
        layers = [each for each in self.layers.values() if spec.schemes or each.decoding == AFFINE]
        layers = layers or list(self.layers.values())
        sizes = Counter(
            layer.group_size for layer in layers if layer.group_size < layer.in_features
        )
        return replace(
            spec,
            bits=spec.bits or Counter(layer.bits for layer in layers).most_common(1)[0][0],
            group_size=spec.group_size or (sizes.most_common(1)[0][0] if sizes else -1),
        )

    def _is_let_bias(self, name: str) -> bool:
        return self._has_let_biases and name.endswith(".bias") and not self.tensor(name).any()

    @cached_property
    def _has_let_biases(self) -> bool:
        """OmniQuant's LET gives a Llama without biases ones that are all zero."""
        config = self.config
        return (
            config.get("model_type") == "llama"
            and not (config.get("attention_bias") or config.get("mlp_bias"))
            and any(name.endswith(".qkt_smooth_scale") for name in self.files.headers)
        )


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(8), name)
