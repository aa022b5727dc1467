"""Rewriting a checkpoint in another format, one layer at a time."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantdock.checkpoint.config.dialects import TITLES, compressed_tensors
from quantdock.checkpoint.config.names import has_token_rows, is_embedding, usual_name
from quantdock.checkpoint.config.reading import quantization_configs
from quantdock.checkpoint.config.scheme import Scheme
from quantdock.checkpoint.config.spec import TRELLIS_VERSION, Spec
from quantdock.checkpoint.formats import COMPRESSED_TENSORS, FORMATS, TARGETS, quantization_config
from quantdock.checkpoint.formats.compressed_tensors import scheme_of
from quantdock.checkpoint.read.overview import Sizes
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.store.damage import as_bytes
from quantdock.checkpoint.store.leftovers import may_sit_on_a_packed_layer, some
from quantdock.checkpoint.write.card import Origin, model_card
from quantdock.checkpoint.write.one_scheme import common_scheme, written_bits
from quantdock.checkpoint.write.privacy import REMOVED, without_paths
from quantdock.checkpoint.write.writer import SHARD_BYTES, CheckpointWriter
from quantdock.errors import QuantdockError
from quantdock.weight.sharding import in_smaller_groups

Progress = Callable[[Sequence[str], str], Iterable[str]]

_DTYPE_KEYS = "dtype", "torch_dtype"  # Transformers renamed it in 4.56
_MIXED = (
    "no one scheme holds it and the other layers, and stock Transformers would misread a mixture; "
    "pass --mixed-widths to export it for vLLM"
)


class DenseExperts(NamedTuple):
    """One dense tensor that holds a matrix of every expert."""

    name: str
    shape: tuple[int, ...]
    views: Mapping[str, Callable[[Tensor], Tensor]]  # where in it each layer or tensor goes


def convert(
    source: Checkpoint,
    target: str,
    output: str | Path,
    *,
    dtype: torch.dtype | None = None,
    instead_of_float16: torch.dtype = torch.float16,
    mixed_widths: bool = False,
    overwrite: bool = False,
    verify: bool = False,
    progress: Progress = lambda names, _: names,
    shard_bytes: int = SHARD_BYTES,
    hub_name: str | None = None,
    repo_id: str | None = None,
    stacks: Sequence[DenseExperts] = (),
) -> None:
    """``target`` is "dense", which takes the dtypes and ``stacks``, or a key of ``TARGETS``.

    With no ``dtype``, layers are decoded to the model's own and other tensors keep theirs.
    """
    if source.files.is_translated and target != "dense":
        raise QuantdockError(f"GGUF's blocks cannot become {target}: use `--to dense`")
    if source.spec is None and not source.files.is_translated:
        raise QuantdockError(f"{source.folder} is not quantized: use `quantdock quantize`")
    _refuse_unaccounted(source)
    spec, source = source.spec or Spec("gguf"), _check_against_model(source)
    runs_in = dtype or own_dtype(source)
    runs_in = instead_of_float16 if runs_in == torch.float16 else runs_in

    def dense(names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        return dense_tensors(source, names, dtype or runs_in, stacks, casts_all=dtype is not None)

    with CheckpointWriter(output, overwrite, source.folder, shard_bytes=shard_bytes) as writer:
        writer.require_room(_fewest_bytes(source, target, dtype or runs_in))
        names = progress([*source.layers, *source.dense_names], "Converting")
        if target == "dense":
            for name, tensor in dense(names):
                writer.add(name, tensor)
            untied = {"tie_word_embeddings": False} if source.has_packed_head else {}
            writer.write_config(_with_dtype(source.config, runs_in) | untied, None)
        else:
            _write_packed(source, writer, names, target, mixed_widths)
        writer.finish()
        written = Checkpoint(writer.folder, zero_points="auto")
        _check_against_model(written)
        if verify:
            names = progress([*source.layers, *source.dense_names], "Verifying")
            if target == "dense":
                for name, tensor in dense(names):
                    _verify(name, tensor, written.tensor(name))
            else:
                for name in names:
                    _verify(name, _decoded(source, name), _decoded(written, name))
        title = TITLES.get(spec.label, FORMATS[spec.format].title)
        origin = Origin(source.folder, hub_name, recorded_meta(source) or {}, title)
        writer.write_card(model_card(written, origin, repo_id))


def _check_against_model(checkpoint: Checkpoint) -> Checkpoint:
    if "model_type" not in checkpoint.config:  # Transformers takes seconds to import
        return checkpoint
    from quantdock.checkpoint.read.architecture import check_against_model

    return check_against_model(checkpoint)


def own_dtype(source: Checkpoint) -> torch.dtype:
    """The config's, or else that of the model's other matrices."""
    configs = source.config, source.config.get("text_config") or {}
    stated = [str(config.get(key)).lower() for config in configs for key in _DTYPE_KEYS]
    headers = (source.files.headers[name] for name in source.dense_names)
    found = [getattr(torch, name.removeprefix("torch."), None) for name in stated]
    found += [header.dtype for header in headers if len(header.shape) == 2]
    floats = torch.float16, torch.bfloat16, torch.float32
    return next((dtype for dtype in found if dtype in floats), torch.float16)


def _fewest_bytes(source: Checkpoint, target: str, dtype: torch.dtype) -> int:
    sizes, headers = Sizes.of(source), source.files.headers
    if target == "dense":
        others = (headers[name] for name in source.dense_names)
        narrowed = (each.nbytes // max(1, each.dtype.itemsize // dtype.itemsize) for each in others)
        return sizes.packed_weights * dtype.itemsize + sum(narrowed)
    layers = source.layers.values()
    return sizes.dense_bytes + sum(i.in_features * i.out_features * i.bits // 8 for i in layers)


def recorded_meta(source: Checkpoint) -> dict[str, Any] | None:
    """How the model was made, if its config says."""
    found = [config.get("meta") for config in quantization_configs(source.folder).values()]
    return next((meta for meta in reversed(found) if isinstance(meta, dict)), None)


def _refuse_unaccounted(source: Checkpoint) -> None:
    """A tensor is copied as it is only where it means the same in the output."""
    for name in source.dense_names:
        owner, _, suffix = name.rpartition(".")
        layers = (".".join(name.split(".")[:end]) for end in range(name.count(".") + 1))
        layer = next((each for each in layers if each and each in source.layers), None)
        if layer is not None and not (owner == layer and may_sit_on_a_packed_layer(suffix)):
            raise QuantdockError(
                f"{source.folder}: {name} belongs to the packed layer {layer}, but is no part of "
                "its format: remove it if it is a leftover"
            )


def dense_tensor(source: Checkpoint, name: str, dtype: torch.dtype) -> tuple[str, Tensor]:
    """A packed layer or any other tensor as the dense model has it, with its name there."""
    if is_packed := name in source.layers:
        tensor = source.dequantized(name, dtype)
        # Packers store an embedding as the linear layer that takes one-hot tokens.
        is_conv1d = source.config.get("model_type") == "gpt2" and ".c_" in name
        tensor = tensor.T.contiguous() if is_embedding(name) or is_conv1d else tensor
        name = f"{usual_name(name)}.weight" if name else "weight"
    else:
        tensor = source.tensor(name)
    if not tensor.is_floating_point():
        return name, tensor
    cast = tensor.to(dtype)
    if cast.isinf().any() and (is_packed or (cast.isinf() & tensor.isfinite()).any()):
        raise QuantdockError(f"{source.folder}: {name} overflows {dtype}: use bfloat16 or float32")
    return name, cast


def dense_tensors(
    source: Checkpoint,
    names: Iterable[str],
    dtype: torch.dtype,
    stacks: Sequence[DenseExperts],
    casts_all: bool = True,
) -> Iterator[tuple[str, Tensor]]:
    """Each stack comes in place of the first of its layers."""
    firsts = {next(iter(stack.views)): stack for stack in stacks}
    stacked = {layer for stack in stacks for layer in stack.views}
    for name in names:
        if stack := firsts.get(name):
            whole = torch.empty(stack.shape, dtype=dtype, device="cpu")
            for layer, view in stack.views.items():
                matrix = dense_tensor(source, layer, dtype)[1]
                if matrix.shape != view(whole).shape:
                    raise QuantdockError(
                        f"{source.folder}: the shape of {layer} contradicts config.json"
                    )
                view(whole).copy_(matrix)
            yield stack.name, whole
        elif name in stacked:
            continue
        elif casts_all or name in source.layers or name in source.scaled:
            yield dense_tensor(source, name, dtype)
        else:
            yield name, source.tensor(name)  # such as a router's bias, in float32


def _with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Also in the configs of its parts, which Transformers follows."""
    keys = [key for key in _DTYPE_KEYS if key in config] or ["torch_dtype"]
    parts = {
        key: _with_dtype(part, dtype)
        for key, part in config.items()
        if isinstance(part, dict) and any(map(part.get, _DTYPE_KEYS))
    }
    return config | parts | dict.fromkeys(keys, str(dtype).removeprefix("torch."))


def _write_packed(
    source: Checkpoint,
    writer: CheckpointWriter,
    names: Iterable[str],
    target: str,
    mixed_widths: bool,
) -> None:
    refused: dict[str, list[str]] = defaultdict(list)
    if not target.startswith(("gptq", COMPRESSED_TENSORS)) and (mixed := _mixed_settings(source)):
        refused["its width or group size differs from the other layers'"] = list(mixed)
    if target == COMPRESSED_TENSORS and (tables := list(filter(is_embedding, source.layers))):
        refused["its groups run along the vocabulary"] = tables
    if target == COMPRESSED_TENSORS and (tables := list(filter(has_token_rows, source.layers))):
        refused["stock engines cannot read a packed embedding from it"] = tables
    is_uniform = target == COMPRESSED_TENSORS and not mixed_widths
    common = common_scheme(source) if is_uniform and not refused else None
    schemes = {}
    for name in names:
        if name not in source.layers:
            if not refused:
                writer.add(name, source.tensor(name))
            continue
        weight = source.weight(name).widened(written_bits(source.layers[name].bits))
        if common:  # wider codes keep their distance from the zero point
            weight = in_smaller_groups(weight.widened(common.bits), common.group_size)
        for reason in TARGETS[target].refusals(weight):
            refused[reason].append(name)
        if not refused:
            schemes[name] = common or scheme_of(weight)
            if is_uniform and schemes[name] != next(iter(schemes.values())):
                refused[_MIXED].append(name)
            writer.add_layer(name, target, weight, common)
    if refused:
        reasons = "; ".join(f"{some(layers)}: {reason}" for reason, layers in refused.items())
        raise QuantdockError(
            f"{source.folder} cannot become {target} without changing weights. {reasons}"
        )
    writer.write_config(source.config, packed_config(source, target, schemes))


def _mixed_settings(source: Checkpoint) -> dict[str, dict[str, int]]:
    """The layers that the checkpoint's own bits and group size do not describe."""
    assert source.spec is not None and source.spec.bits is not None
    usual = {"bits": written_bits(source.spec.bits), "group_size": source.spec.group_size}
    settings = {
        name: {"bits": written_bits(layer.bits), "group_size": source.group_size_of(layer)}
        for name, layer in source.layers.items()
    }
    return {name: each for name, each in settings.items() if each != usual}


def packed_config(source: Checkpoint, target: str, schemes: Mapping[str, Scheme]) -> dict[str, Any]:
    """The quantization config that describes ``source``'s layers once written as ``target``."""
    spec = source.spec
    assert spec is not None and spec.bits is not None and spec.group_size is not None
    extra: dict[str, Any] = {}
    if source.has_packed_head:
        extra["lm_head"] = True
    matrices = [n for n in source.dense_names if len(source.files.headers[n].shape) == 2]
    skipped = [n.removesuffix(".weight") for n in matrices if n.endswith(".weight")]
    if target == COMPRESSED_TENSORS:
        return compressed_tensors.write(schemes, skipped)
    skipped = [name for name in skipped if re.search(r"\.\d+\.", name)]  # inside the blocks
    dynamic: dict[str, Any] = {f"-:{re.escape(name)}$": {} for name in skipped}
    dynamic |= {f"+:{re.escape(name)}$": each for name, each in _mixed_settings(source).items()}
    if target == "awq":
        extra["modules_to_not_convert"] = skipped or None
    elif dynamic:
        extra["dynamic"] = dynamic
    if target == "rotorquant":
        extra["rotation"] = spec.rotation
        if without_paths(spec.model_id) not in (None, REMOVED):
            extra["model_id"] = spec.model_id
        if spec.has_trellis:
            extra["version"] = TRELLIS_VERSION
    if (meta := recorded_meta(source)) is not None:
        extra["meta"] = without_paths(meta)
    size = -1 if target == "marlin" and spec.group_size != 128 else spec.group_size
    symmetric = not any(scheme.has_zeros for scheme in schemes.values())
    return quantization_config(
        target, written_bits(spec.bits), size, sym=symmetric, desc_act=source.has_act_order, **extra
    )


def _decoded(checkpoint: Checkpoint, name: str) -> Tensor:
    is_packed = name in checkpoint.layers
    return checkpoint.dequantized(name) if is_packed else checkpoint.tensor(name)


def _verify(name: str, expected: Tensor, found: Tensor) -> None:
    # As bytes, so that NaN equals NaN.
    if expected.shape != found.shape or not torch.equal(as_bytes(expected), as_bytes(found)):
        raise QuantdockError(
            f"verification failed: {name} read back differently, so nothing was written"
        )
