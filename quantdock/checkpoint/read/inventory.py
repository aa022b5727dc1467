"""Sorting a checkpoint's tensors, by their names and shapes, into packed layers and the rest."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from quantdock.checkpoint.config.names import TOKEN_ROWS, is_embedding
from quantdock.checkpoint.config.reading import parse_spec
from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.formats import FORMATS, fp8
from quantdock.checkpoint.read import dense
from quantdock.checkpoint.read.recognition import (
    Layer,
    packed_layers,
    tensor_name,
    with_format_of_tensors,
)
from quantdock.checkpoint.store import leftovers, stacks
from quantdock.checkpoint.store.tensors import Header, Origin, TensorFiles
from quantdock.errors import QuantdockError, UnsupportedFormat, naming, warn
from quantdock.weight import AFFINE


class LayerInfo(NamedTuple):
    bits: int  # as held, which is more than stored_bits where the kernels lack that width
    group_size: int  # at most in_features
    out_features: int
    in_features: int
    nbytes: int
    tensor_names: tuple[str, ...]
    stored_bits: float
    decoding: int  # AFFINE for any integers, EXL3_3INST for any EXL3, FP8, NVFP4 or MXFP4


class Inventory:
    """It rewrites ``files.headers``, to hold each tensor as the model will get it."""

    def __init__(
        self, folder: Path, config: Mapping[str, Any], files: TensorFiles, labelled: Spec | None
    ) -> None:
        self.folder, self.config, self.files = folder, config, files
        files.headers = stacks.unstacked(files.headers)
        self.layers: dict[str, LayerInfo] = {}
        self.stored: dict[str, Layer] = {}
        # Why an engine's own loader would misread these tensors, or fail on them.
        self.irregularities = [f"the index overrules {name}" for name in files.overruled[:1]]
        # Quantized tensors that reach the model dense, and padded dense ones, each with its scale's
        # name or its own. Only ``Checkpoint.tensor`` gives the values of these.
        self.scaled: dict[str, str] = {}
        self._accounted = set(filter(leftovers.is_folded, files.headers))
        if (spec := with_format_of_tensors(labelled, files.headers)) is None:
            dense.refuse_unlabelled_codes(self._unaccounted())
        self.spec = spec and self._find_layers(self._with_settings_in_tensors(spec))
        self._drop_let_biases()
        self.dense_names = list(self._unaccounted())

    def _find_layers(self, spec: Spec) -> Spec:
        format = FORMATS[spec.format]
        format.check_model(self.config)
        for name in filter(leftovers.is_activation_scale, self.files.headers):
            self._accept_activation_scale(name)
        for name, layer in packed_layers(self._unaccounted(), spec, self.files.load):
            self._add_layer(name, layer, spec)
        if not self.layers:
            raise UnsupportedFormat("only its embeddings are quantized")
        self._find_scaled_tensors(spec)
        others = {n: header for n, header in self._unaccounted().items() if n not in self.scaled}
        packed = {*self.layers, *(name.removesuffix(TOKEN_ROWS) for name in self.layers)}
        dense.refuse_strays(others, packed, format.title)
        self._note_irregularities(spec, others)
        if format.pads_to > 1:
            self._drop_padding(format.pads_to)
        return self._with_settings_of_layers(spec)

    def _unaccounted(self) -> dict[str, Header]:
        return {n: header for n, header in self.files.headers.items() if n not in self._accounted}

    def _with_settings_in_tensors(self, spec: Spec) -> Spec:
        for name, key in leftovers.SETTINGS.items():
            if name not in self.files.headers:
                continue
            stored = {"quant_method": "gptq", key: self.files.load(name).squeeze().tolist()}
            value = getattr(parse_spec(stored, f"the tensor {name}"), key)
            if key != "sym" and getattr(spec, key) not in (None, value):
                raise QuantdockError(
                    f"the config says {key} is {getattr(spec, key)}, but the tensor {name} says "
                    f"{value}: correct or remove the wrong one"
                )
            spec = replace(spec, **{key: value})
            self._accounted.add(name)
            self.irregularities.append(f"the tensor {name} is a setting")
        return spec

    def _accept_activation_scale(self, name: str) -> None:
        if (self.files.load(name) != 1).any():
            raise QuantdockError(
                f"{name} rescales an activation function, as AutoAWQ does for Falcon, MPT, BLOOM "
                "and GPT-NeoX; that is not supported: use a GPTQ version of the model"
            )
        self._accounted.add(name)

    def _add_layer(self, name: str, layer: Layer, spec: Spec) -> None:
        format, stored, geometry = layer
        names = tuple(tensor_name(name, suffix) for suffix in stored.headers)
        name += TOKEN_ROWS * format.has_token_rows(stored.headers)
        self.stored[name] = layer
        headers, weight = self.files.headers, tensor_name(name, "weight")
        self._accounted.update(names)
        if spec.schemes or format.has_floats:
            self._accounted.update(tensor_name(name, s) for s in leftovers.ACTIVATION_SUFFIXES)
        if is_embedding(name) and format.keeps_token_rows:  # it reaches the model dense
            if weight not in names and weight in headers:
                raise QuantdockError(f"{weight} stands beside the same layer packed: remove one")
            self.scaled[weight] = next(each for each in names if "scale" in each[len(name) :])
            origin = None if weight in names else Origin(names[0])
            headers[weight] = Header(
                geometry[2:], torch.float32, headers[names[0]].path, True, origin
            )
            self._accounted.discard(weight)
            return
        nbytes = sum(header.nbytes for header in stored.headers.values())
        self.layers[name] = LayerInfo(
            format.held_bits(geometry.bits),
            *geometry[1:],
            nbytes,
            names,
            format.width(stored, geometry),
            format.decoding,
        )
        # Some packers save an empty weight, or a g_idx that says nothing in a format without one.
        if weight in headers and not headers[weight].nbytes:
            self._accounted.add(weight)
        if (index := tensor_name(name, "g_idx")) in headers and index not in names:
            regular = [k // geometry.group_size for k in range(geometry.in_features)]
            self._accounted.update([index] * (self.files.load(index).tolist() in ([], regular)))

    def _find_scaled_tensors(self, spec: Spec) -> None:
        for name, header in self._unaccounted().items():
            if header.dtype in fp8.TYPES and name not in self._accounted:
                self.scaled[name] = scale = fp8.scale_of(name, self.files.headers)
                with naming(scale):
                    fp8.blocks(header, self.files.headers[scale], spec.fp8_block)
                # Inputs stay in the model's dtype, so they need no scale.
                self._accounted |= {scale, f"{name.rpartition('.')[0]}.input_scale"}

    def _note_irregularities(self, spec: Spec, others: Mapping[str, Header]) -> None:
        strays = [n for n, each in self.stored.items() if each.stored.scheme != spec.scheme_of(n)]
        if not spec.schemes:
            floats = [f"{n}.weight" for n, each in self.stored.items() if each.format.has_floats]
            self.irregularities += [f"{name} is in FP8" for name in [*floats, *self.scaled][:1]]
            owners = (name.removesuffix(".weight") for name in others if name.endswith(".weight"))
            strays += [name for name in owners if None in spec.stated_schemes(name)[1:]]
        if spec.label != "fp8":  # whose config does not say whether scales are by channel
            self.irregularities += [f"{name} does not follow the config's rule" for name in strays]
        if unlisted := [name for name, header in self.files.headers.items() if not header.listed]:
            warn(
                f"{self.folder}: the index omits {leftovers.some(unlisted)}: using what the shards "
                "hold, where the model has a place for it"
            )

    def _drop_padding(self, multiple: int) -> None:
        from quantdock.checkpoint.read.layouts.padding import unpadded_shapes  # slow to import

        stored = {name: (each.out_features, each.in_features) for name, each in self.layers.items()}
        headers = self.files.headers
        for tensor, header in self._unaccounted().items():  # those left in 16 bits are padded too
            name, _, suffix = tensor.rpartition(".")
            if suffix == "weight" and len(header.shape) == 2 and not is_embedding(name):
                stored[name] = header.shape[0], header.shape[1]
        for name, (outputs, inputs) in unpadded_shapes(self.folder, stored, multiple).items():
            shapes: dict[str, tuple[int, ...]] = {f"{name}.bias": (outputs,)}
            if info := self.layers.get(name):
                self.layers[name] = info._replace(out_features=outputs, in_features=inputs)
            else:
                shapes[f"{name}.weight"] = outputs, inputs
            for tensor, shape in shapes.items():
                if (
                    tensor in headers
                    and headers[tensor].shape == stored[name][: len(shape)] != shape
                ):
                    self.scaled[tensor] = tensor
                    headers[tensor] = replace(headers[tensor], shape=shape)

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

    def _drop_let_biases(self) -> None:
        """OmniQuant's LET gives a Llama without biases ones that are all zero."""
        config, names = self.config, self.files.headers
        has_biases = config.get("attention_bias") or config.get("mlp_bias")
        is_smoothed = any(name.endswith(".qkt_smooth_scale") for name in names)
        if config.get("model_type") == "llama" and is_smoothed and not has_biases:
            biases = (name for name in names if name.endswith(".bias"))
            self._accounted.update(name for name in biases if not self.files.load(name).any())
