"""A model folder in any format that we read: its packed layers and its other tensors."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.checkpoint.config.dialects import TITLES
from quantdock.checkpoint.config.names import (
    TOKEN_ROWS,
    is_embedding,
    is_expert,
    is_head,
    is_token_matrix,
)
from quantdock.checkpoint.config.reading import parse_spec, read_spec
from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.formats import FORMATS, fp8, gptq
from quantdock.checkpoint.formats.gptq.zero_points import (
    OVERRIDE_VARIABLE,
    ZeroPoints,
    find_zero_points,
)
from quantdock.checkpoint.read import dense
from quantdock.checkpoint.read.recognition import (
    Layer,
    packed_layers,
    tensor_name,
    with_format_of_tensors,
)
from quantdock.checkpoint.store import damage, leftovers, stacks
from quantdock.checkpoint.store.files import locate, read_config
from quantdock.checkpoint.store.tensors import BLOCKS, Header, Origin, TensorFiles
from quantdock.errors import (
    CheckpointWarning,
    QuantdockError,
    UnsupportedFormat,
    naming,
)
from quantdock.weight import AFFINE, FLOAT_NAMES, FP8, Weight
from quantdock.weight.exl3 import MIXED
from quantdock.weight.packing import round_up
from quantdock.weight.sharding import cut_inputs, cut_outputs

_DECODED_AT_ONCE = 1 << 22  # weights


class LayerInfo(NamedTuple):
    bits: int  # as held, which is more than stored_bits where the kernels lack that width
    group_size: int  # at most in_features
    out_features: int
    in_features: int
    nbytes: int
    tensor_names: tuple[str, ...]
    stored_bits: float
    decoding: int  # AFFINE for any integers, EXL3_3INST for any EXL3, FP8, NVFP4 or MXFP4


def _open_gguf(folder: Path, spec: Spec) -> tuple[TensorFiles, Spec | None]:
    """One of only floats is a dense model."""
    from quantdock.checkpoint.store.gguf.tensors import GgufFiles  # slow to import

    files = GgufFiles(folder)
    return files, spec if any(name.endswith(BLOCKS) for name in files.headers) else None


class Checkpoint:
    """Opening checks configs, shapes and types. Values are read, and checked, on demand.

    Each tensor is part of one of ``layers``, is among ``dense_names``, is known to be harmless, or
    is refused. A host that has no place for one hands it to ``drop_unplaced``.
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
        if labelled and labelled.format == "gguf":
            self.files, labelled = _open_gguf(self.folder, labelled)
        else:
            self.files = open_files(self.folder, packed=labelled is not None)
        dense.refuse_unfinished_files(self.files)
        with naming(self.folder):
            self.files.headers = stacks.unstacked(self.files.headers)
        self.spec = with_format_of_tensors(labelled, self.files.headers)
        self.layers: dict[str, LayerInfo] = {}
        # Why an engine's own loader would misread these tensors, or fail on them.
        self.irregularities = [f"the index overrules {n}" for n in self.files.overruled[:1]]
        # Quantized tensors that reach the model dense, and padded dense ones, each with its scale's
        # name or its own. Only ``tensor`` gives the values of these.
        self.scaled: dict[str, str] = {}
        self._override = (zero_points or os.environ.get(OVERRIDE_VARIABLE, "")).strip().lower()
        self._stored: dict[str, Layer] = {}
        self._accounted = set(filter(leftovers.is_folded, self.files.headers))
        self._has_warned = False
        if self.spec is None:
            dense.refuse_unlabelled_codes(self.folder, self._unaccounted())
        else:
            self._open_packed(self.spec)
        self.dense_names = [name for name in self._unaccounted() if not self._is_let_bias(name)]

    def weight(
        self,
        name: str,
        device: torch.device | str = "cpu",
        tensors: Mapping[str, Tensor] | None = None,
    ) -> Weight:
        """Decoded on ``device``, which is much faster on a GPU.

        ``tensors`` are those of the layer's that someone else has read already.
        """
        weight, *others = self.weights(name, device, tensors)
        if others:
            raise QuantdockError(
                f"{self.folder}: {name} is stored in parts that are packed differently, so it "
                "cannot be one packed layer here: vLLM, load_model and `convert --to dense` take it"
            )
        return weight

    def weights(
        self,
        name: str,
        device: torch.device | str = "cpu",
        tensors: Mapping[str, Tensor] | None = None,
    ) -> list[Weight]:
        """Side by side. Only a layer that was joined from parts can have several."""
        if name not in self.layers:
            known = (
                f"packed layers are named like {next(iter(self.layers))}"
                if self.layers
                else "the model is dense"
            )
            raise QuantdockError(f"{self.folder} has no packed layer {name!r}; {known}")
        weight, info = self._read(name, device, tensors or {}), self.layers[name]
        if info.out_features < weight.out_features:
            weight = cut_outputs(weight, 0, info.out_features)
        return [cut_inputs(weight, 0, info.in_features)]

    def dequantized(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """A packed layer, some rows at a time: decoding takes several times their size."""
        weights, info, start = self.weights(name), self.layers[name], 0
        matrix = torch.empty(info.out_features, info.in_features, dtype=dtype, device="cpu")
        step = round_up(_DECODED_AT_ONCE // info.in_features + 1, MIXED)
        for weight in weights:
            for row in range(0, weight.out_features, step):
                rows = cut_outputs(weight, row, min(row + step, weight.out_features)).dequantize()
                matrix[start : start + len(rows)] = rows
                start += len(rows)
        return matrix

    def tensor(self, name: str) -> Tensor:
        """As stored, except that those in ``scaled`` come decoded, in float32."""
        layer, scale = name.rpartition(".")[0], self.scaled.get(name)
        if scale and layer in self._stored and layer not in self.layers:
            return self._read(layer, "cpu", {}).dequantize()
        tensor = self.checked(name, self.files.load(name))
        if scale is None:
            return tensor
        if scale == name:
            return tensor[tuple(map(slice, self.files.headers[name].shape))].contiguous()
        with naming(f"{self.folder}: {scale}"):
            fp8.refuse_interleaved(name, self.config)
            scales = self.files.load(scale)
            damage.check_scales("it", scales, may_be_dead=is_expert(name) and tensor.ndim == 2)
            return fp8.dequantize(tensor, scales, self._blocks(name))

    def checked(self, name: str, tensor: Tensor) -> Tensor:
        """The same tensor, whoever has read it, unless its values show damage."""
        with naming(self.folder):
            dense.check_values(name, tensor)
        return tensor

    def check_dense_values(self) -> None:
        for name in self.dense_names:
            self.tensor(name)

    def check_scales(self) -> None:
        """Of every packed layer, for an engine that decodes them itself."""
        for name, (format, stored, _) in self._stored.items():
            with naming(f"{self.folder}: layer {name}"):
                format.check_scales(stored, may_be_dead=is_expert(name))

    def drop_unplaced(self, names: Iterable[str]) -> None:
        """Vouch for tensors or packed layers that the model has no place for."""
        for name in names:
            header = self.files.headers.get(name)
            is_bias = header is not None and name.endswith(".bias") and len(header.shape) == 1
            if (leftovers.is_recomputed(name) and not is_bias) or (header and not header.listed):
                continue
            if is_head(name.removesuffix(".weight")):
                if not self._is_the_embedding(name):
                    raise QuantdockError(
                        f"{self.folder}: {name} differs from the embedding, which this engine's "
                        "model uses as its head: run it in Transformers, or quantize a model whose "
                        "head is tied"
                    )
            elif not is_bias:
                raise QuantdockError(
                    f"{self.folder}: the model in config.json has no place for {name}"
                )
            elif self.tensor(name).any():  # packers add biases of zeros
                raise QuantdockError(
                    f"{self.folder}: {name} is not zero, but the model in config.json has no such "
                    "bias; enable it there (attention_bias, mlp_bias) if the architecture allows"
                )

    @cached_property
    def zero_points(self) -> ZeroPoints:
        layers = {n: each[1:] for n, each in self._stored.items() if each.format is gptq.FORMAT}
        if self.spec is None or not layers:
            return ZeroPoints("exact", "fixed by the format")
        self.has_act_order  # noqa: B018 - checks each g_idx under its layer's name
        override = None if self._override in ("", "auto") else self._override
        with naming(self.folder):
            return find_zero_points(layers, self.spec, override)

    @cached_property
    def has_act_order(self) -> bool:
        found = False
        for name, (format, stored, geometry) in self._stored.items():
            with naming(f"{self.folder}: layer {name}"):
                index = format.group_index(stored, geometry)
            regular = torch.arange(geometry.in_features, device="cpu") // geometry.group_size
            found |= index is not None and not torch.equal(index.cpu(), regular)
        return found

    @property
    def has_packed_head(self) -> bool:
        return any(map(is_head, self.layers))

    @property
    def group_sizes(self) -> list[int]:
        """All that its layers have. -1 is a whole row that the usual size does not cover."""
        usual = (self.spec and self.spec.group_size) or -1
        sizes = {(i.group_size, i.in_features) for i in self.layers.values()}
        return sorted(
            {size if size < row else usual if usual >= row else -1 for size, row in sizes}
        )

    def describe(self) -> str:
        if (spec := self.spec) is None:
            return "dense"
        format, layers = FORMATS[spec.format], self.layers.values()
        widths = sorted({(i.stored_bits, i.bits) for i in layers if i.decoding not in FLOAT_NAMES})
        kinds = [f"{'/'.join(str(stored) for stored, _ in widths)}-bit"] * bool(widths)
        kinds += sorted({FLOAT_NAMES[i.decoding] for i in layers if i.decoding in FLOAT_NAMES})
        if format.type_name:
            kinds = [", ".join(sorted({format.type_name(e.stored) for e in self._stored.values()}))]
        title = TITLES.get(spec.label, format.title)
        facts = [title if kinds == [title] else f"{title} {' and '.join(kinds)}"]
        facts += [f"group {'/'.join(map(str, self.group_sizes))}"] * format.has_groups
        facts += [f"{stored}-bit held as {held}-bit" for stored, held in widths if held > stored]
        facts += [f"{spec.rotation} rotation"] * bool(spec.rotation)
        facts += ["trellis codes"] * spec.has_trellis + ["act-order"] * self.has_act_order
        if format.describes_zero_points:
            facts.append(f"zero points {self.zero_points.convention} ({self.zero_points.evidence})")
        return ", ".join(facts)

    def _open_packed(self, spec: Spec) -> None:
        format = FORMATS[spec.format]
        self.spec = spec = self._with_settings_in_tensors(spec)
        with naming(self.folder):
            format.check_model(self.config)
            for name in filter(leftovers.is_activation_scale, self.files.headers):
                self._accept_activation_scale(name)
            for name, layer in packed_layers(self._unaccounted(), spec, self.files.load):
                self._add_layer(name, layer, spec)
            if not self.layers:
                raise UnsupportedFormat("only its embeddings are quantized")
            self._find_scaled_tensors()
        others = {n: header for n, header in self._unaccounted().items() if n not in self.scaled}
        packed = {*self.layers, *(name.removesuffix(TOKEN_ROWS) for name in self.layers)}
        dense.refuse_strays(self.folder, others, packed, format.title)
        self._note_irregularities(spec, others)
        if format.pads_to > 1:
            self._drop_padding(format.pads_to)
        self.spec = self._with_settings_of_layers(spec)

    def _read(self, name: str, device: torch.device | str, tensors: Mapping[str, Tensor]) -> Weight:
        assert self.spec is not None
        if self.spec.changes and not self._has_warned:  # not before: a host may only be looking
            self._has_warned = True
            self._warn(self.spec.changes)
        format, stored, geometry = self._stored[name]
        if format.decoding == FP8:
            fp8.refuse_interleaved(name, self.config)
        own = (each for each in tensors if each in self.layers[name].tensor_names)
        held, by_suffix = {}, {each.rpartition(".")[2]: tensors[each] for each in own}
        for suffix in stored.headers:
            given = by_suffix.get(suffix)
            held[suffix] = (stored.load(suffix) if given is None else given).to(device)
        variant = self.spec.rotation or self.zero_points.convention
        stored = replace(stored, load=held.__getitem__, variant=variant)
        with naming(f"{self.folder}: layer {name}"):
            weight = format.read_checked(stored, geometry, may_be_dead=is_expert(name))
        weight = weight.widened(format.held_bits(weight.bits))
        return replace(weight, rounds_inputs=True) if self.spec.rounds_inputs(name) else weight

    def _unaccounted(self) -> dict[str, Header]:
        return {n: header for n, header in self.files.headers.items() if n not in self._accounted}

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self.folder}: {message}", CheckpointWarning, stacklevel=3)

    def _with_settings_in_tensors(self, spec: Spec) -> Spec:
        for name, key in leftovers.SETTINGS.items():
            if name not in self.files.headers:
                continue
            stored = {"quant_method": "gptq", key: self.tensor(name).squeeze().tolist()}
            value = getattr(parse_spec(stored, f"{self.folder}: the tensor {name}"), key)
            if key != "sym" and getattr(spec, key) not in (None, value):
                raise QuantdockError(
                    f"{self.folder}: the config says {key} is {getattr(spec, key)}, but the tensor "
                    f"{name} says {value}: correct or remove the wrong one"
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
        self._stored[name] = layer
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

    def _find_scaled_tensors(self) -> None:
        for name, header in self._unaccounted().items():
            if header.dtype in fp8.TYPES and name not in self._accounted:
                self.scaled[name] = scale = fp8.scale_of(name, self.files.headers)
                with naming(scale):
                    self._blocks(name)
                # Inputs stay in the model's dtype, so they need no scale.
                self._accounted |= {scale, f"{name.rpartition('.')[0]}.input_scale"}

    def _blocks(self, name: str) -> tuple[int, ...]:
        assert self.spec is not None
        headers = self.files.headers
        return fp8.blocks(headers[name], headers[self.scaled[name]], self.spec.fp8_block)

    def _note_irregularities(self, spec: Spec, others: Mapping[str, Header]) -> None:
        strays = [n for n, each in self._stored.items() if each.stored.scheme != spec.scheme_of(n)]
        if not spec.schemes:
            floats = [f"{n}.weight" for n, each in self._stored.items() if each.format.has_floats]
            self.irregularities += [f"{name} is in FP8" for name in [*floats, *self.scaled][:1]]
            owners = (name.removesuffix(".weight") for name in others if name.endswith(".weight"))
            strays += [name for name in owners if None in spec.stated_schemes(name)[1:]]
        if spec.label != "fp8":  # whose config does not say whether scales are by channel
            self.irregularities += [f"{name} does not follow the config's rule" for name in strays]
        if unlisted := [name for name, header in self.files.headers.items() if not header.listed]:
            self._warn(
                f"the index omits {leftovers.some(unlisted)}: using what the shards hold, where "
                "the model has a place for it"
            )

    def _drop_padding(self, multiple: int) -> None:
        from quantdock.checkpoint.read.padding import unpadded_shapes  # imports Transformers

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

    def _is_the_embedding(self, head: str) -> bool:
        """A packed head may differ by its own rounding. ExLlamaV3 packs a copy of a tied one."""
        layer = head.removesuffix(".weight")
        names = (n.removesuffix(".weight") for n in self.dense_names if n.endswith(".weight"))
        found = [name for name in names if is_token_matrix(name) and not is_head(name)]
        if not found:
            return False
        table = self.tensor(f"{found[0]}.weight")
        if layer not in self.layers:
            copy = self.tensor(f"{layer}.weight")  # in either type, whichever was the cast one
            return copy.to(table.dtype).equal(table) or table.to(copy.dtype).equal(copy)
        return dense.is_rounding_of(self.weight(layer), table)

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
