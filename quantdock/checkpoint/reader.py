"""A model folder in any format that we read: its packed layers and its other tensors."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from quantdock.checkpoint.files import locate, read_config
from quantdock.checkpoint.formats import FORMATS, gptq
from quantdock.checkpoint.formats.layer import Geometry, StoredLayer
from quantdock.checkpoint.formats.zero_points import OVERRIDE_VARIABLE, ZeroPoints, find_zero_points
from quantdock.checkpoint.spec import Spec, UnsupportedFormat, is_head, read_spec
from quantdock.checkpoint.tensors import Header, TensorFiles
from quantdock.errors import QuantdockError
from quantdock.weight import Weight

# OmniQuant has already folded these into the weights.
_LEFTOVER = re.compile(r".*(_smooth_(scale|shift)|\.weight_quantizer\.\w+)")
_ACTIVATION_SCALES = re.compile(r".*\.(act|gelu_impl|act_fn)\.scales")


class LayerInfo(NamedTuple):
    bits: int
    group_size: int  # at most in_features
    out_features: int
    in_features: int
    nbytes: int
    tensor_names: tuple[str, ...]


class Checkpoint:
    """Opening reads configs and headers and checks every shape; tensors are read on demand."""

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
        self.spec = _with_layout_of_tensors(labelled, self.files.headers)
        self._override = (zero_points or os.environ.get(OVERRIDE_VARIABLE, "")).strip().lower()
        self._stored: dict[str, tuple[StoredLayer, Geometry]] = {}
        self.layers: dict[str, LayerInfo] = {}
        if self.spec is not None:
            self._find_layers(self.spec)
            self.spec = self._with_settings_of_layers(self.spec)
        packed = {name for layer in self.layers.values() for name in layer.tensor_names}
        self.dense_names = [
            n for n in self.files.headers if n not in packed and not self._is_leftover(n)
        ]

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
        stored, geometry = self._stored[name]
        variant = self.spec.rotation or self.zero_points.convention

        def load(suffix: str) -> Tensor:
            given = (tensors or {}).get(f"{name}.{suffix}")
            return (stored.load(suffix) if given is None else given).to(device)

        layer = replace(stored, load=load, variant=variant)
        with self._naming(name):
            return FORMATS[self.spec.format].read(layer, geometry)

    def tensor(self, name: str) -> Tensor:
        return self.files.load(name)

    def drop_unplaced(self, names: Iterable[str]) -> None:
        """Vouch for tensors that the model has no place for. Packers add biases of zeros."""
        for name in names:
            if not name.endswith(".bias"):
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
        if self.spec is None or self.spec.format != "gptq":
            return ZeroPoints("exact", "fixed by the format")
        self.has_act_order  # noqa: B018 - checks each g_idx under its layer's name
        return find_zero_points(
            self._stored, self.spec, None if self._override in ("", "auto") else self._override
        )

    @cached_property
    def has_act_order(self) -> bool:
        found = False
        for name, stored in self._stored.items():
            with self._naming(name):
                found |= "g_idx" in stored[0].headers and gptq.is_act_order(*stored)
        return found

    @property
    def has_packed_head(self) -> bool:
        return any(map(is_head, self.layers))

    def describe(self) -> str:
        if self.spec is None:
            return "dense"
        widths = "/".join(map(str, sorted({layer.bits for layer in self.layers.values()})))
        facts = [f"{FORMATS[self.spec.format].title} {widths}-bit", f"group {self.spec.group_size}"]
        if self.spec.rotation:
            facts.append(f"{self.spec.rotation} rotation")
        else:
            facts += ["act-order"] * self.has_act_order
            facts.append(f"zero points {self.zero_points.convention} ({self.zero_points.evidence})")
        return ", ".join(facts)

    @contextmanager
    def _naming(self, layer: str) -> Iterator[None]:
        try:
            yield
        except QuantdockError as error:
            raise QuantdockError(f"{self.folder}: layer {layer}: {error}") from error

    def _find_layers(self, spec: Spec) -> None:
        layout = FORMATS[spec.format]
        found: dict[str, dict[str, Header]] = {}
        for tensor, header in self.files.headers.items():
            if _ACTIVATION_SCALES.fullmatch(tensor):
                self._refuse_activation_scales(tensor)
                continue
            name, _, suffix = tensor.rpartition(".")
            if suffix in layout.required + layout.optional and not _LEFTOVER.fullmatch(tensor):
                found.setdefault(name, {})[suffix] = header
        if not any(layout.required[0] in headers for headers in found.values()):
            raise QuantdockError(
                f"{self.folder}: the config says {layout.title}, but no tensor is named "
                f"*.{layout.required[0]}"
            )
        for name in sorted(found, key=_natural_order):
            with self._naming(name):
                self._add_layer(name, found[name], spec)

    def _add_layer(self, name: str, headers: dict[str, Header], spec: Spec) -> None:
        layout, prefix = FORMATS[spec.format], f"{name}." if name else ""
        if missing := [suffix for suffix in layout.required if suffix not in headers]:
            raise QuantdockError(f"the tensor {prefix}{missing[0]} is missing")
        bits, group_size = spec.stated_settings(name) or (None, None)
        stored = StoredLayer(
            headers, lambda s: self.files.load(prefix + s), bits, group_size, spec.rotation or ""
        )
        geometry = layout.measure(stored)
        if bits not in (None, geometry.bits):
            raise QuantdockError(
                f"the config says {bits} bits, but the tensors' shapes say {geometry.bits}"
            )
        grouped = geometry.group_size < geometry.in_features
        if spec.desc_act and spec.format == "gptq" and grouped and not gptq.has_group_index(stored):
            raise QuantdockError(f"the config says desc_act, but {prefix}g_idx is missing")
        bias = self.files.headers.get(prefix + "bias")
        if bias and bias.shape != (geometry.out_features,):
            raise QuantdockError(
                f"bias has shape {list(bias.shape)}; expected [{geometry.out_features}]"
            )
        self._stored[name] = stored, geometry
        nbytes = sum(header.nbytes for header in headers.values())
        self.layers[name] = LayerInfo(
            *geometry, nbytes, tuple(prefix + suffix for suffix in headers)
        )

    def _refuse_activation_scales(self, name: str) -> None:
        if (self.tensor(name) != 1).any():
            raise QuantdockError(
                f"{self.folder}: {name} rescales an activation function, as AutoAWQ does for "
                "Falcon, MPT, BLOOM and GPT-NeoX; that is not supported: use a GPTQ version of "
                "the model"
            )

    def _with_settings_of_layers(self, spec: Spec) -> Spec:
        layers = self.layers.values()
        sizes = Counter(
            layer.group_size for layer in layers if layer.group_size < layer.in_features
        )
        return replace(
            spec,
            bits=spec.bits or Counter(layer.bits for layer in layers).most_common(1)[0][0],
            group_size=spec.group_size or (sizes.most_common(1)[0][0] if sizes else -1),
        )

    def _is_leftover(self, name: str) -> bool:
        if _LEFTOVER.fullmatch(name) or (self.layers and _ACTIVATION_SCALES.fullmatch(name)):
            return True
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


def holds_packed_layers(folder: Path) -> bool:
    """Whether a folder is ours to load. Someone else's model is never an error here."""
    try:
        if read_spec(folder) is not None:
            return True
    except UnsupportedFormat:
        return False
    try:
        return _with_layout_of_tensors(None, TensorFiles(folder).headers) is not None
    except QuantdockError:
        return False


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(8), name)


def _with_layout_of_tensors(spec: Spec | None, headers: dict[str, Header]) -> Spec | None:
    """Where no config names a method, the first packed layer's tensors do."""
    if spec is not None and (spec.label or spec.format != "gptq"):
        return spec
    for tensor, header in headers.items():
        suffix = tensor.rpartition(".")[2]
        prefix = tensor.removesuffix(suffix)
        if suffix == "B" and header.dtype == torch.int32 and prefix + "s" in headers:
            return replace(spec or Spec(""), format="marlin", sym=True)
        if suffix == "codes" and prefix + "codebook" in headers:
            raise QuantdockError(
                f"{header.path} holds RotorQuant layers, but no config says so: restore config.json"
            )
        if suffix in ("qweight", "qzeros"):
            codes, scales = headers.get(prefix + "qweight"), headers.get(prefix + "scales")
            is_gemm = codes and scales and tuple(8 * n for n in codes.shape[1:]) == scales.shape[1:]
            return replace(spec or Spec(""), format="awq_gemm" if is_gemm else "gptq")
    return spec
