"""Any supported folder as a Transformers model, without ever building the dense one."""

import copy
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from quantdock.checkpoint.read.architecture import check_against_model
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.read.renaming import Naming
from quantdock.checkpoint.read.skeleton import model_config
from quantdock.checkpoint.store.files import locate, read_json
from quantdock.checkpoint.store.leftovers import is_recomputed, some
from quantdock.errors import QuantdockError, warn
from quantdock.modeling import float16, parallel
from quantdock.modeling.adapters import find_adapter
from quantdock.modeling.quantizer import Load, LoadConfig

# Transformers renamed the argument in 4.56.
DTYPE = (
    "dtype"
    if tuple(map(int, transformers.__version__.split(".")[:2])) >= (4, 56)
    else "torch_dtype"
)
_UNSTATED = "auto" if int(transformers.__version__.split(".")[0]) >= 5 else None  # its default

HUB_OPTIONS = ("revision", "subfolder", "cache_dir", "token", "local_files_only", "force_download")

# Taken before quantdock.hf can replace it.
stock_from_pretrained = PreTrainedModel.from_pretrained.__func__


def load_model(
    path: str | Path,
    *,
    dtype: torch.dtype | str | None = None,
    device_map: Any = None,
    revision: str | None = None,
    zero_points: str | None = None,
    dequantize: bool = False,
    trust_remote_code: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """Load a packed or dense model, labelled or not. ``options`` go to ``from_pretrained``.

    ``dtype`` is the config's unless given. With ``dequantize`` the layers are plain dense ones.
    """
    hub = hub_options(options | {"revision": revision})
    adapter, base = find_adapter(path, hub)
    if base != path:
        hub.pop("revision", None)  # the adapter's
    checkpoint = Checkpoint(locate(base, **hub), zero_points=zero_points)
    options = {name: value for name, value in options.items() if name not in HUB_OPTIONS}
    model_class, config = _class_and_config(checkpoint, trust_remote_code)
    options = {
        DTYPE: dtype or options.pop("torch_dtype", "auto"),
        "device_map": device_map,
    } | options
    model = load_checkpoint(model_class, checkpoint, config, dequantize=dequantize, **options)[0]
    if adapter and not getattr(model, "peft_config", None):  # Transformers finds some itself
        adapter.attach(model, options.get("adapter_name", "default"))
    return model


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those that say where a model is. False counts: ``token=False`` withholds the user's."""
    return {name: options[name] for name in HUB_OPTIONS if options.get(name) not in (None, "")}


def load_checkpoint(
    model_class: type[PreTrainedModel],
    checkpoint: Checkpoint,
    config: PretrainedConfig,
    *arguments: Any,
    dequantize: bool = False,
    **options: Any,
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """The model, and Transformers' report on what it loaded."""
    config, source, load = copy.deepcopy(config), None, Load(checkpoint, dequantize)
    is_dense = not (checkpoint.layers or checkpoint.scaled or checkpoint.files.is_translated)
    if is_dense and check_against_model(checkpoint) is checkpoint:
        checkpoint.check_dense_values()
        source = checkpoint.folder
    else:
        parallel.check_request(options)
        # Transformers gets the dense tensors from us: it cannot find AutoGPTQ's files by name.
        load.read_dense()
        options["state_dict"] = load.dense
        for holder in config, config.get_text_config():
            vars(holder).pop("quantization_config", None)
        options["quantization_config"] = LoadConfig(load)
        if checkpoint.has_packed_head:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    if options.get("generation_config") is None:
        options["generation_config"] = _generation_config(checkpoint.folder, config)
    # Mismatches are refused below, by name.
    options |= {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
    for key in {"dtype", "torch_dtype"} & options.keys() or [DTYPE]:
        if options.get(key, _UNSTATED) == "auto":
            options[key] = float16.default_dtype(config)
    try:
        model, report = stock_from_pretrained(model_class, source, *arguments, **options)
    except QuantdockError:
        raise
    except Exception:
        check_against_model(checkpoint)  # names the line, if the config is at fault
        raise
    model.name_or_path = model.config.name_or_path = str(checkpoint.folder)
    _refuse_gaps(model, load.checkpoint, report)
    float16.protect(model, checkpoint.folder)
    return model, report


def _generation_config(folder: Path, config: PretrainedConfig) -> GenerationConfig:
    path = folder / "generation_config.json"
    return (
        GenerationConfig.from_dict(read_json(path))
        if path.exists()
        else GenerationConfig.from_model_config(config)
    )


def _class_and_config(
    checkpoint: Checkpoint, trust_remote_code: bool
) -> tuple[type[PreTrainedModel], PretrainedConfig]:
    folder, config = checkpoint.folder, model_config(checkpoint.folder, trust_remote_code)
    remote = (checkpoint.config.get("auto_map") or {}).get("AutoModelForCausalLM")
    if remote and trust_remote_code:
        return get_class_from_dynamic_module(remote, folder), config
    named = getattr(transformers, (config.architectures or [""])[0], None)
    if named is not None and named.can_generate():
        return named, config
    if type(config) not in AutoModelForCausalLM._model_mapping:
        raise QuantdockError(f"{folder}: {config.model_type} is not a causal language model")
    return AutoModelForCausalLM._model_mapping[type(config)], config


def _refuse_gaps(model: PreTrainedModel, checkpoint: Checkpoint, report: dict[str, Any]) -> None:
    """Transformers only warns when it fills a tensor at random or ignores one."""
    folder = checkpoint.folder
    for entry in report["mismatched_keys"]:
        name = entry if isinstance(entry, str) else entry[0]
        raise QuantdockError(f"{folder}: the shape of {name} contradicts config.json")
    missing = report["missing_keys"]
    if not model.can_generate() and model.base_model is not model:  # a new head starts random
        missing = [name for name in missing if name.startswith(f"{model.base_model_prefix}.")]
    if missing:
        raise QuantdockError(f"{folder}: the files are missing the tensor {some(missing)}")
    if checkpoint.layers:
        _account_for(sorted(report["unexpected_keys"]), model, checkpoint)
    else:
        checkpoint.drop_unplaced(_unplaced_biases(report["unexpected_keys"], model, checkpoint))


def _unplaced_biases(
    names: Iterable[str], model: PreTrainedModel, checkpoint: Checkpoint
) -> list[str]:
    modules = dict(model.named_modules())
    held = (name for name in names if name in checkpoint.files.headers)
    return sorted(n for n in held if n.endswith(".bias") and n.removesuffix(".bias") in modules)


def _account_for(unexpected: list[str], model: PreTrainedModel, checkpoint: Checkpoint) -> None:
    """A stray tensor inside the model is an error; a whole part that the class lacks is not."""
    modules, module_name = dict(model.named_modules()), Naming(model).layer
    stored = {module_name(name): name for name in checkpoint.dense_names} if unexpected else {}
    parts = []
    for key in unexpected:
        name = stored.get(key, key)
        owner = key.rpartition(".")[0]
        blocks = re.split(r"\.\d+\.", key)[0]  # or the key itself, outside any list of blocks
        if name.removesuffix(".weight") in checkpoint.layers:
            name = name.removesuffix(".weight")
        if (owner and owner in modules) or blocks in modules:
            checkpoint.drop_unplaced([name])
        elif not is_recomputed(name):
            parts.append(name)
    if parts and type(model).__name__ in (checkpoint.config.get("architectures") or ()):
        warn(
            f"{checkpoint.folder}: {type(model).__name__} has no place for {some(parts)}, and runs "
            "without it"
        )
