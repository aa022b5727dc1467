"""Where a model's weights come from: a packed checkpoint, or a dense one quantized at load."""

import copy
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantdock.checkpoint.config.names import has_token_rows
from quantdock.checkpoint.config.reading import parse_spec, read_spec
from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.read.stream import Assembler
from quantdock.checkpoint.store import params
from quantdock.checkpoint.store.files import locate
from quantdock.checkpoint.store.tensors import TensorFiles
from quantdock.errors import QuantdockError
from vllm_plugin import features
from vllm_plugin.loading.object_storage import ObjectFiles
from vllm_plugin.loading.row_order import as_vllm_expects, check_row_order

Stream = Iterable[tuple[str, Tensor]]

# The files that each --load-format reads.
FILES_OF_FORMAT = {
    "auto": "*",
    "hf": "*",
    "safetensors": "*.safetensors",
    "fastsafetensors": "*.safetensors",
    "instanttensor": "*.safetensors",
    "runai_streamer": "*.safetensors",
    "mistral": params.WEIGHTS,
    "npcache": "*.bin",
    "pt": "*.pt",
}
_MAPPING_FORMATS = ("auto", "hf", "safetensors", "mistral")
_AT_LOAD_DEFAULTS = {"bits": 4, "group_size": 128, "allow_damage": False}


def folder(model: Any, load: Any, *, weights: bool = True) -> Path:
    """The local folder of a ``ModelConfig``. ``load`` is a ``LoadConfig`` or ``EngineArgs``."""
    import vllm.envs

    source, cache = model.model, load and load.download_dir
    if vllm.envs.VLLM_USE_MODELSCOPE:
        from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

        source = maybe_download_from_modelscope(source, model.revision, cache)
    return locate(source, model.revision, weights=weights, cache_dir=cache)


def checkpoint(model: Any, load: Any) -> Checkpoint:
    if "://" not in (model.model_weights or ""):
        location = Path(model.model_weights or folder(model, load))
        pattern = FILES_OF_FORMAT.get(load and load.load_format, "*")
        pattern = params.WEIGHTS if _has_mistrals_config(model, location) else pattern
        files = functools.partial(TensorFiles, pattern=pattern)
        return Checkpoint(location, open_files=files)
    features.require(features.STREAMER)
    # The storage client's threads do not survive a fork, and a forked engine would wait for ever.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    if endpoint := os.environ.get("AWS_ENDPOINT_URL"):  # as vLLM's loader does, only later
        os.environ.setdefault("RUNAI_STREAMER_S3_ENDPOINT", endpoint)
    if not os.path.isdir(model.model):  # a worker on another host
        from vllm.transformers_utils.runai_utils import runai_pull_files

        runai_pull_files(model.model_weights.rstrip("/") + "/", model.model, ["*.json"], None)
    return Checkpoint(model.model, open_files=functools.partial(ObjectFiles, model.model_weights))


def _has_mistrals_config(model: Any, location: Path) -> bool:
    """Its folders hold both layouts, and vLLM builds the model from params.json if it can."""
    is_there = (location / params.FILE).exists() and any(location.glob(params.WEIGHTS))
    return is_there and model.config_format in ("auto", "mistral")


def to_load(model: Any, load: Any) -> Checkpoint:
    check_row_order(source := checkpoint(model, load))
    return as_vllm_expects(source)


def stream(
    source: Checkpoint, model: Any, load: Any, stream_of: Callable[[Any], Stream]
) -> tuple[Stream, Assembler]:
    """``stream_of`` is a loader's, and reads every weight file of the ``ModelConfig`` it gets."""
    files = source.files
    source.describe()
    if files.is_translated:  # the assembler reads each tensor when its name comes
        stored = dict.fromkeys(each.origin.name for each in files.headers.values() if each.origin)
        return ((name, torch.empty(0)) for name in stored), Assembler(source, mapped=True)
    if isinstance(files, ObjectFiles):
        return files.beside(stream_of(model)), Assembler(source, files.uris)

    def of_chosen_files() -> Iterator[tuple[str, Tensor]]:
        with tempfile.TemporaryDirectory() as links:
            for i, path in enumerate(files.paths):
                Path(links, f"{path.stem}-{i}{path.suffix}").symlink_to(path.absolute())
            linked = copy.copy(model)
            vars(linked).update(model=links, model_weights="", revision=None)
            yield from stream_of(linked)

    mapped = (
        load.load_format in _MAPPING_FORMATS
        and load.safetensors_load_strategy != "eager"
        and not load.model_loader_extra_config.get("enable_multithread_load")
        and files.paths[0].suffix == ".safetensors"
    )
    return of_chosen_files(), Assembler(source, files.paths, mapped=mapped)


def spec(model: Any, load: Any) -> Spec | None:
    """What the configs alone say, ``--hf-overrides`` included."""
    if settings := model.model_arch_config.quantization_config:
        return parse_spec(settings)
    return read_spec(folder(model, load, weights=False))


def at_load_spec(additional_config: Any, *, is_random: bool = False) -> Spec:
    """RotorQuant's settings from ``--additional-config '{"rotorquant": {...}}'``."""
    given = additional_config.get("rotorquant", {}) if isinstance(additional_config, dict) else {}
    where = "--additional-config: rotorquant"
    if not isinstance(given, Mapping) or not set(given) <= set(_AT_LOAD_DEFAULTS):
        raise QuantdockError(
            f"{where} is {given!r}; it takes only bits, group_size and allow_damage"
        )
    settings = {**_AT_LOAD_DEFAULTS, **given, "rotation": "butterfly", "version": 1}
    allows_damage = settings.pop("allow_damage") is True or is_random
    result = parse_spec({"quant_method": "rotorquant", **settings}, where)
    size = result.group_size or 0
    if size < 32 or size.bit_count() != 1:
        raise QuantdockError(f"{where}: group_size is {size}; it must be a power of two from 32")
    if (result.bits or 4) < 4 and not allows_damage:
        raise QuantdockError(
            f"{where}: rounding to {result.bits} bits without calibration can destroy a model, and "
            "a server cannot measure that: use 4 bits, run `quantdock quantize`, or add "
            '"allow_damage": true'
        )
    return result


def check_load_format(name: str) -> None:
    if name not in (*FILES_OF_FORMAT, "dummy"):
        raise QuantdockError(
            f"--load-format {name} does not read a checkpoint's own tensors, so it cannot load "
            f"packed weights: use one of {', '.join(FILES_OF_FORMAT)}"
        )
    if name == "runai_streamer":
        features.require(features.STREAMER)


def check_options(args: Any, method: str) -> None:
    """These refuse before any worker starts, where a message is not buried under tracebacks."""
    check_load_format(args.load_format)
    is_random, flag = args.load_format == "dummy", f"--quantization {method}"
    if args.offload_group_size:
        raise QuantdockError(f"{flag} cannot prefetch offloaded weights: use --cpu-offload-gb")
    if method == "rotorquant":
        at_load_spec(args.additional_config, is_random=is_random)
    overrides = args.hf_overrides
    if not is_random and isinstance(overrides, Mapping) and "quantization_config" in overrides:
        raise QuantdockError(
            f"{flag} goes by the checkpoint's own files, so --hf-overrides cannot set its "
            "quantization_config: use QUANTDOCK_ZERO_POINTS or --additional-config, or leave it out"
        )


def check_contents(source: Checkpoint, model: Any) -> None:
    source.describe()  # reads every g_idx and the zero points
    check_row_order(source)
    if not (needs_our_loader(source) or model.quantization == "rotorquant"):
        raise QuantdockError(
            f"{model.model} is not quantized, so --quantization {model.quantization} cannot serve "
            "it: run `quantdock quantize` first, or use --quantization rotorquant to quantize it "
            "while it loads"
        )


def needs_our_loader(source: Checkpoint) -> bool:
    """It has packed layers, a quantizer's leftover tensors, or files that vLLM cannot read."""
    has_leftovers = len(source.dense_names) < len(source.files.headers)
    return bool(source.layers) or has_leftovers or source.files.is_translated


def head_of(source: Checkpoint) -> str:
    """``packed`` where either it or the embedding is, so that the two cannot be tied."""
    is_dense = any(name.endswith("lm_head.weight") for name in source.dense_names)
    if source.has_packed_head or (is_dense and any(map(has_token_rows, source.layers))):
        return "packed"
    return "dense" if is_dense else "absent"
