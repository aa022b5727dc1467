"""What a shard does when it starts: decide who loads the model, plan, load, check and report."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from quantdock.checkpoint.config.names import has_token_rows, is_expert
from quantdock.checkpoint.read.architecture import check_against_model
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.errors import QuantdockError
from quantdock.hosting.plan import Choices
from quantdock.hosting.plan.float16 import check_cast_to_float16
from quantdock.layers.experts import StackedWeight
from quantdock.layers.linear import KernelWeight
from tgi_layers import defaults, features
from tgi_layers.features import FEATURES
from tgi_layers.loading.accounting import check_unread
from tgi_layers.loading.replacements import Loading, NativeLoading
from tgi_layers.methods import ANY_FORMAT, method_from_environment
from tgi_layers.models import DENSE_ONLY_MODEL_TYPES, OWN_MODEL_TYPES, is_read_directly
from tgi_layers.routing import Launch, open_packed, reason_to_load
from tgi_layers.server import tgi_module
from tgi_layers.shard import folders, planning
from tgi_layers.shard.log import logger, logging_to_tgi

GetModel = Callable[..., Any]
PatchedFor = Callable[[Loading | NativeLoading], AbstractContextManager[None]]


@dataclass(frozen=True)
class _Command:
    """What ``serve`` knows and ``get_model`` needs."""

    model_id: str
    revision: str | None
    quantize: str | None
    withheld_dtype: str | None  # ``serve`` would refuse it beside this method
    attention: Choices


_command: ContextVar[_Command | None] = ContextVar("command", default=None)


@contextmanager
def serving(
    model_id: str, revision: str | None, quantize: str | None, withheld_dtype: str | None
) -> Iterator[None]:
    """Choose the attention, and keep the command line until TGI loads the model."""
    folder = folders.config_folder(model_id, revision)
    discarded = defaults.is_discarded(folders.model_config(folder), folder / "config.json")
    config = folders.served_model(model_id, revision)[2]
    attention = planning.settle_attention(config, discarded, planning.current_device(), os.environ)
    token = _command.set(_Command(model_id, revision, quantize, withheld_dtype, attention))
    try:
        yield
    finally:
        _command.reset(token)


def _launch(quantize: str | None, has_flash: bool) -> Launch:
    command, device = _command.get(), planning.current_device()
    return Launch(
        quantize=method_from_environment() or quantize,
        dtype=command.withheld_dtype if command else None,
        shards=planning.shard_count(),
        has_marlin=device.oldest is not None and not device.lacks_bfloat16,
        has_flash=has_flash,
    )


def _routed(folder: Path, launch: Launch) -> tuple[Checkpoint | None, str | None]:
    """A packed checkpoint with its class's layers, and why we load it, if we do."""
    if (checkpoint := open_packed(folder, launch.quantize)) is None:
        return None, None
    if checkpoint.config.get("model_type") in OWN_MODEL_TYPES:  # `load_model` checks the others
        checkpoint = check_against_model(checkpoint)
    return checkpoint, reason_to_load(checkpoint, launch)


def refuse_what_tgi_cannot_serve() -> None:
    """For a TGI whose ``get_model`` we cannot patch, and which would load every model itself."""
    if method_from_environment():
        FEATURES.require(features.LOADING)
    if (command := _command.get()) is None:
        return
    model_id, revision, _ = folders.served_model(command.model_id, command.revision)
    launch = _launch(command.quantize, has_flash=True)
    with logging_to_tgi(), folders.whole_folder(model_id, revision) as folder:
        if reason := _routed(folder, launch)[1]:
            raise QuantdockError(f"{FEATURES.refusal(features.LOADING)} (needed for: {reason})")


def load(get_model: GetModel, arguments: dict[str, Any], patched_for: PatchedFor) -> Any:
    """Call TGI's ``get_model`` with the planned dtype, and our loader if the model needs it."""
    model_id, revision, config = folders.served_model(arguments["model_id"], arguments["revision"])
    launch = _launch(arguments["quantize"], tgi_module("models").FLASH_ATTENTION)
    command, device = _command.get(), planning.current_device()
    with logging_to_tgi(), folders.whole_folder(model_id, revision) as folder:
        checkpoint, reason = _routed(folder, launch)
        if launch.dtype and not reason:
            raise QuantdockError(f"TGI takes no --dtype with --quantize {launch.quantize}: drop it")
        choices = replace(
            command.attention if command else Choices(backend=os.environ.get("ATTENTION")),
            dtype=launch.dtype or arguments["dtype"],
        )
        decided, dtype = planning.make_plan(config, device, launch, choices, bool(reason))
        arguments = {**arguments, "dtype": dtype}
        if checkpoint is None:
            model = get_model(**arguments)
        elif reason:
            logger.info("quantdock: loading %s (%s)", checkpoint.describe(), reason)
            model = _load_ourselves(get_model, arguments, checkpoint, patched_for)
        else:
            model = _watch_tgi_load(get_model, arguments, checkpoint, patched_for)
        if decided and decided.dtype == "float16" and (reason or device.lacks_bfloat16):
            check_cast_to_float16(model.model)
        if decided and decided.guard:
            planning.apply_overflow_guard(model.model)
    return model


def _watch_tgi_load(
    get_model: GetModel, arguments: dict[str, Any], checkpoint: Checkpoint, patched_for: PatchedFor
) -> Any:
    logger.info("quantdock: TGI reads this model itself; --quantize quantdock uses our kernels")
    checkpoint.check_dense_values()
    checkpoint.check_scales()
    with patched_for(loading := NativeLoading()):
        FEATURES.require(features.ACCOUNTING)
        model = get_model(**arguments)
    if model.rank == 0:
        check_unread(checkpoint, loading.read)
    return model


def _load_ourselves(
    get_model: GetModel, arguments: dict[str, Any], checkpoint: Checkpoint, patched_for: PatchedFor
) -> Any:
    loading, models = Loading(checkpoint), tgi_module("models")
    has_flash = models.FLASH_ATTENTION and loading.model_type not in DENSE_ONLY_MODEL_TYPES
    with patched_for(loading), mock.patch.object(models, "FLASH_ATTENTION", has_flash):
        for feature in _needed_features(checkpoint):
            FEATURES.require(feature)
        model = get_model(**{**arguments, "quantize": ANY_FORMAT})  # TGI has no branch for it
    if not (loading.through_loader or loading.through_transformers):
        raise QuantdockError(
            f"TGI built this {loading.model_type} without its packed weights: serve it with vLLM"
        )
    if loading.through_loader and model.rank == 0:
        check_unread(checkpoint, loading.loader.source.read)
    modules = list(model.model.modules())
    if arguments["lora_adapter_ids"]:
        _check_lora(modules, loading.model_type)
    kernels = sorted({m.kernel for m in modules if isinstance(m, KernelWeight | StackedWeight)})
    logger.info("quantdock: kernel %s", ", ".join(kernels))
    return model


def _needed_features(checkpoint: Checkpoint) -> Iterator[str]:
    """Those that can be told before the model is built. The others are asked for on the way."""
    yield features.LOADING
    if not defaults.is_plain(checkpoint.config, checkpoint.folder / "config.json"):
        yield features.LENIENT_CONFIG
    has_flash = tgi_module("models").FLASH_ATTENTION
    if not (has_flash and checkpoint.config.get("model_type") in OWN_MODEL_TYPES):
        yield features.TRANSFORMERS_MODELS
        return
    if checkpoint.has_packed_head or any(map(has_token_rows, checkpoint.layers)):
        yield features.PACKED_HEADS
    if any(map(is_read_directly, checkpoint.layers)):
        yield features.PACKED_ROUTERS
    if any(map(is_expert, checkpoint.layers)):
        yield features.PACKED_EXPERTS


def _check_lora(modules: list[Any], model_type: str | None) -> None:
    """TGI would fail with an AttributeError or, at the first request, a NameError."""
    if not any(hasattr(module, "base_layer") for module in modules):
        raise QuantdockError(f"TGI has no LoRA for {model_type}: drop --lora-adapters, or use vLLM")
    lora = tgi_module("layers.lora")
    if getattr(lora, "SYSTEM", None) == "ipex" and not hasattr(lora, "sgmv_shrink"):
        raise QuantdockError("TGI's LoRA needs IPEX 2.8 here: drop --lora-adapters, or upgrade it")
