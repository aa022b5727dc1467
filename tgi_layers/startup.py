"""What a shard does when it starts: decide who loads the model, plan, load, check and report."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import try_to_load_from_cache

from quantdock import plan
from quantdock.checkpoint.files import locate, read_config
from quantdock.errors import CheckpointWarning, QuantdockError
from quantdock.layers.experts import StackedWeight
from quantdock.layers.linear import KernelWeight
from quantdock.plan import Choices, Device, Model, Plan
from tgi_layers import defaults, patches, planning
from tgi_layers.claim import DENSE_ONLY_FAMILIES, Claim, Request, claim

logger = logging.getLogger("quantdock")


def _config_folder(model_id: str, revision: str | None) -> Path:
    try:
        return locate(model_id, revision, weights=False)
    except QuantdockError:
        # TGI starts from a read-only cache that lacks some of the files that we would fetch.
        with suppress(ValueError):
            cached = try_to_load_from_cache(model_id, "config.json", revision=revision)
            if isinstance(cached, str):
                return Path(cached).parent
        raise


def _served_model(model_id: str, revision: str | None) -> tuple[str, str | None, dict[str, Any]]:
    """A speculator's folder names the model that it drafts for."""
    config = read_config(_config_folder(model_id, revision))
    if "medusa_num_heads" in config or config.get("model_type") == "mlp_speculator":
        return _served_model(config["base_model_name_or_path"], "main")
    return model_id, revision, config


def settle_attention(model_id: str, revision: str | None) -> Choices:
    folder = _config_folder(model_id, revision)
    discarded = defaults.is_discarded(read_config(folder), folder / "config.json")
    config = _served_model(model_id, revision)[2]
    return planning.settle_attention(config, discarded, planning.current_device(), os.environ)


def load(
    get_model: Callable[..., Any],
    arguments: dict[str, Any],
    withheld_dtype: str | None,
    attention: Choices | None,
) -> Any:
    """Call TGI's ``get_model``. It refuses some dtypes too early, so ``serve`` withholds them."""
    models = patches.tgi_module("models")
    with _logging_to_tgi(), TemporaryDirectory() as scratch:
        model_id, revision, config = _served_model(arguments["model_id"], arguments["revision"])
        device, family = planning.current_device(), config.get("model_type")
        own_families = [entry.value["type"] for entry in models.ModelType]
        request = Request(
            quantize=arguments["quantize"],
            dtype=withheld_dtype,
            shards=planning.shard_count(),
            has_marlin=device.oldest is not None and not device.lacks_bfloat16,
            has_own_model=models.FLASH_ATTENTION and family in own_families,
        )
        claimed = claim(_whole_folder(model_id, revision, Path(scratch)), request)
        if withheld_dtype and not claimed:
            raise QuantdockError(
                f"TGI takes no --dtype with --quantize {request.quantize}: drop it"
            )

        choices = replace(
            attention or Choices(backend=models.ATTENTION),
            dtype=withheld_dtype or arguments["dtype"],
        )
        decided, dtype = make_plan(
            config, device, request, choices, bool(claimed), models.FLASH_ATTENTION
        )
        arguments = {**arguments, "dtype": dtype}
        model = _load_ours(get_model, arguments, claimed) if claimed else get_model(**arguments)
        if decided and decided.dtype == "float16" and (claimed or device.lacks_bfloat16):
            planning.check_fits_float16(model.model)
        if decided and decided.guard:
            planning.guard_residual(model.model)
    return model


def _whole_folder(model_id: str, revision: str | None, scratch: Path) -> Path:
    """WEIGHTS_CACHE_OVERRIDE keeps a hub model's weights apart from its configs."""
    folder = _config_folder(model_id, revision)
    override = os.environ.get("WEIGHTS_CACHE_OVERRIDE")
    if not override or os.path.isdir(model_id):
        return folder
    files = [*folder.glob("*.json"), *folder.glob("*.py"), *Path(override).glob("*.safetensors")]
    for file in files:
        (scratch / file.name).symlink_to(file.absolute())
    return scratch


def make_plan(
    config: dict[str, Any],
    device: Device,
    request: Request,
    choices: Choices,
    ours: bool,
    has_flash: bool,
) -> tuple[Plan | None, str | None]:
    """The plan, and the dtype for TGI: None where its own choice stands."""
    if not plan.enabled():
        return None, choices.dtype
    stated = config.get("quantization_config")
    method = request.quantize or (stated.get("quant_method") if isinstance(stated, dict) else None)
    engine = planning.engine(config, device, ours=ours, method=method, has_flash=has_flash)
    if not has_flash:
        choices = replace(choices, backend=None)
    model = Model.from_config(config)
    decided = plan.make_plan(model, device, engine, choices)
    stands = not ours and decided.dtype == (choices.dtype or engine.default_dtype)
    if not stands or decided.guard or model.soft_cap:
        logger.info("quantdock: %s", "; ".join(decided.lines()))
    for warning in decided.warnings:
        logger.warning("quantdock: %s", warning)
    return decided, choices.dtype if stands else decided.dtype


def _load_ours(get_model: Callable[..., Any], arguments: dict[str, Any], claimed: Claim) -> Any:
    checkpoint = claimed.checkpoint
    family = checkpoint.config.get("model_type")
    logger.info("quantdock: loading %s (%s)", checkpoint.describe(), claimed.reason)
    with patches.loading(checkpoint, without_own_models=family in DENSE_ONLY_FAMILIES) as loading:
        model = get_model(**{**arguments, "quantize": patches.LOADER_NAME})
    if not loading.used:
        raise QuantdockError(f"TGI built this {family} without its packed weights: use vLLM")
    source = loading.loader.source
    if source.was_read and model.rank == 0:
        source.check_nothing_is_lost()
    modules = list(model.model.modules())
    if arguments["lora_adapter_ids"]:
        _check_lora(modules, family)
    kernels = sorted({m.kernel for m in modules if isinstance(m, KernelWeight | StackedWeight)})
    logger.info("quantdock: kernel %s", ", ".join(kernels))
    return model


def _check_lora(modules: list[Any], family: str | None) -> None:
    """TGI would fail with an AttributeError or, at the first request, a NameError."""
    if not any(hasattr(module, "base_layer") for module in modules):
        raise QuantdockError(f"TGI has no LoRA for {family}: drop --lora-adapters, or use vLLM")
    lora = patches.tgi_module("layers.lora")
    if getattr(lora, "SYSTEM", None) == "ipex" and not hasattr(lora, "sgmv_shrink"):
        raise QuantdockError("TGI's LoRA needs IPEX 2.8 here: drop --lora-adapters, or upgrade it")


class _TgiHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # TGI's filter drops records from any other package.
        log = import_module("loguru").logger.patch(lambda entry: entry.update(name=patches.PACKAGE))
        if os.environ.get("RANK", "0") == "0":
            log.log(record.levelname, record.getMessage())


@contextmanager
def _logging_to_tgi() -> Iterator[None]:
    """The launcher shows only what reaches TGI's own logger."""
    handler, level, propagates = _TgiHandler(), logger.level, logger.propagate
    logger.propagate = False
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    show = warnings.showwarning

    def show_in_log(message: Any, category: type[Warning], *rest: Any, **named: Any) -> None:
        if issubclass(category, CheckpointWarning):
            logger.warning("quantdock: %s", message)
        else:
            show(message, category, *rest, **named)

    warnings.showwarning = show_in_log
    try:
        yield
    finally:
        warnings.showwarning = show
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates
