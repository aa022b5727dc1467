"""A model folder in any format that we read: its packed layers and its other tensors."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from quantdock.checkpoint.config.dialects import TITLES
from quantdock.checkpoint.config.names import is_expert, is_head, is_token_matrix
from quantdock.checkpoint.config.reading import read_spec
from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.formats import FORMATS, fp8, gptq
from quantdock.checkpoint.formats.gptq.zero_points import (
    OVERRIDE_VARIABLE,
    ZeroPoints,
    find_zero_points,
)
from quantdock.checkpoint.read import dense
from quantdock.checkpoint.read.inventory import Inventory, LayerInfo
from quantdock.checkpoint.store import damage, leftovers
from quantdock.checkpoint.store.files import locate, read_config
from quantdock.checkpoint.store.tensors import BLOCKS, TensorFiles
from quantdock.errors import QuantdockError, naming, warn
from quantdock.weight import FLOAT_NAMES, FP8, Weight
from quantdock.weight.exl3 import MIXED
from quantdock.weight.packing import round_up
from quantdock.weight.sharding import cut_inputs, cut_outputs

_DECODED_AT_ONCE = 1 << 22  # weights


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
            found = Inventory(self.folder, self.config, self.files, labelled)
        self.spec, self.layers, self._stored = found.spec, found.layers, found.stored
        self.dense_names, self.scaled = found.dense_names, found.scaled
        self.irregularities = found.irregularities
        self._override = (zero_points or os.environ.get(OVERRIDE_VARIABLE, "")).strip().lower()
        self._has_warned = False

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
            return fp8.dequantize(tensor, scales, self.spec.fp8_block if self.spec else None)

    def shape(self, name: str) -> tuple[int, ...]:
        """Of a tensor, or of a packed layer's matrix."""
        layer = self.layers.get(name)
        return (layer.out_features, layer.in_features) if layer else self.files.headers[name].shape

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
        return sorted(set(map(self.group_size_of, self.layers.values())))

    def group_size_of(self, layer: LayerInfo) -> int:
        """As a config states it: -1 is a whole row that the usual size does not cover."""
        if layer.group_size < layer.in_features:
            return layer.group_size
        usual = (self.spec and self.spec.group_size) or -1
        return usual if usual >= layer.in_features else -1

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

    def _read(self, name: str, device: torch.device | str, tensors: Mapping[str, Tensor]) -> Weight:
        assert self.spec is not None
        if self.spec.changes and not self._has_warned:  # not before: a host may only be looking
            self._has_warned = True
            warn(f"{self.folder}: {self.spec.changes}")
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
